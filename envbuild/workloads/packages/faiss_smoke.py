"""Search for nearest neighbours with Faiss."""

from ..tolerances import float32_tolerance
from .shared_steps import report_result

MYPY = False
if MYPY:
    from typing import Any, Dict


_NEIGHBOURS = 4
# By default Faiss reserves up to 1.5 GB of the GPU's memory.
_SCRATCH_BYTES = 64 * 1024 * 1024


def describe():
    # type: () -> Dict[str, Any]
    """Report whether Faiss was built without CUDA."""
    import faiss

    return {"cpu_only": not hasattr(faiss, "StandardGpuResources")}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the distances that an exact index finds."""
    import faiss
    import numpy

    from ..reference import check_close, random_array

    points, queries = random_array(47, 512, 32), random_array(48, 64, 32)
    if device == "gpu":
        resources = faiss.StandardGpuResources()
        resources.setTempMemory(_SCRATCH_BYTES)
        index = faiss.GpuIndexFlatL2(resources, points.shape[1])
    else:
        index = faiss.IndexFlatL2(points.shape[1])
    index.add(points)
    distances, _ = index.search(queries, _NEIGHBOURS)

    differences = queries.astype("float64")[:, None] - points
    expected = numpy.sort((differences * differences).sum(2))[:, :_NEIGHBOURS]
    error = check_close("the result", distances, expected, float32_tolerance(device))
    return report_result(device, hasattr(index, "getDevice"), "nearest neighbours", error)
