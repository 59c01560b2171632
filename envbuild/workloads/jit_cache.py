"""Give the jobs one cache for the kernels that the driver compiles from PTX.

On a GPU that is newer than a framework's kernels, the driver compiles their PTX at first use.
TensorFlow warns that this can take 30 minutes. Each workload has its own process, so without a
cache that is writable and large enough, each would compile everything again.
"""

import contextlib
import os
import shutil
import tempfile

MYPY = False
if MYPY:
    from typing import Iterator

# The most that the driver allows. Its default is too small for TensorFlow and cuDNN together.
_MAX_CACHE_BYTES = 4 * 2**30


@contextlib.contextmanager
def private_jit_cache():
    # type: () -> Iterator[str]
    """Make the driver use a new, temporary cache in child processes, and yield its folder."""
    folder = tempfile.mkdtemp(prefix="envbuild-jit-")
    os.environ.update(
        CUDA_CACHE_PATH=folder, CUDA_CACHE_MAXSIZE=str(_MAX_CACHE_BYTES), CUDA_CACHE_DISABLE="0"
    )
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
