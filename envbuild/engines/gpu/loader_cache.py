"""Add the driver's libraries to the dynamic loader's cache, as the NVIDIA Container Toolkit does.

``LD_LIBRARY_PATH`` alone is not enough. Triton 2.1 looks for libcuda only in the output of
``ldconfig -p``, and a script that replaces the variable would lose the driver.
"""

from dataclasses import replace

from envbuild.engines.container_job import ContainerJob
from envbuild.engines.containers import ContainerStartError
from envbuild.engines.engine import Engine
from envbuild.engines.gpu.gpu_request import GpuRequest

_CACHE_FILE = "/etc/ld.so.cache"
_CONFIG_FILE = "/etc/ld.so.conf.d/00-envbuild-driver.conf"
_MAX_CACHE_SIZE = 2**24
_TIMEOUT_SECONDS = 60


def add_loader_cache(engine: Engine, image_id: str, request: GpuRequest) -> GpuRequest:
    """Return a direct request that also gives its container a cache with the driver in it.

    The image's own ``ldconfig`` writes the cache, in a temporary container, since the real one may
    not run as root. If the image has no ``ldconfig`` that works, return the request unchanged.
    """
    folders = [folder for folder in (request.compat_folder, request.library_folder) if folder]
    job = ContainerJob(
        image_id,
        ["/sbin/ldconfig", "-X", *folders],
        _TIMEOUT_SECONDS,
        user="0:0",
        gpus=replace(request, devices={}),
        confined=True,
    )
    try:
        cache = engine.run_for_file(job, _CACHE_FILE, _MAX_CACHE_SIZE)
    except ContainerStartError:
        return request
    if cache is None:
        return request
    # This file keeps the driver in the cache when ldconfig runs again, as it does under apt.
    config = "".join(f"{folder}\n" for folder in folders)
    return replace(request, copied_files={_CACHE_FILE: cache, _CONFIG_FILE: config.encode()})
