"""Which driver a .sif file runs with."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from envbuild.image import run_sif
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import GpuSelection


@pytest.mark.parametrize(
    ("machine", "compat", "path"),
    [
        (Machine("A100", "8.0", "470.57.02"), "12.2", "/usr/local/cuda/compat:/own"),
        (Machine("A100", "8.0", "470.57.02"), None, None),
        (Machine("A100", "8.0", "580.65.06"), "12.2", None),
        (Machine("GeForce RTX 3090", "8.6", "470.57.02"), "12.2", None),
    ],
)
def test_a_files_own_driver_goes_first_only_where_it_helps(
    sample_lock, monkeypatch, machine, compat, path
):
    monkeypatch.setattr(run_sif, "local_machines", lambda selection, **_: [machine])
    text = structs.replace(sample_lock, cuda_compat=compat).dumps().decode()
    file = SimpleNamespace(ref="", read_text=lambda _: text, variables={"LD_LIBRARY_PATH": "/own"})
    assert (
        run_sif.make_sif_gpu_request(file, GpuSelection(), load_matrix()).variables.get(
            "LD_LIBRARY_PATH"
        )
        == path
    )
