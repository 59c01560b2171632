"""Mount this machine's driver into a container, without the NVIDIA Container Toolkit."""

import re
from collections.abc import Sequence

from envbuild.engines.engine import Engine
from envbuild.engines.gpu.gpu_request import GpuRequest
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.target import Machine
from envbuild.nvidia.forward_compatibility import runs_with_compat_driver, with_compat_driver
from envbuild.nvidia.host.driver_files import find_driver_files
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.nvidia.host.local_machine import local_gpus
from envbuild.nvidia.host.visible_gpus import GpuDevice
from envbuild.util.errors import UnavailableError

_COMPAT_FOLDER = "/usr/local/cuda/compat"


def make_direct_request(
    engine: Engine,
    image_id: str,
    selection: GpuSelection,
    gpus: Sequence[GpuDevice],
    matrix: Matrix,
) -> GpuRequest:
    """Return a ``GpuRequest`` that mounts the host's driver files and GPU devices in a container.

    ``gpus`` are the devices to mount, and an empty list means all. ``selection`` is the user's
    choice of GPUs, which decides whether the image's forward-compatibility driver can be used.
    Raise ``UnavailableError`` if a part of the driver is missing.
    """
    if engine.is_remote:
        raise UnavailableError("The engine is on another machine, whose driver is out of reach.")
    driver = find_driver_files(gpus)
    compat_folder = None
    if driver.release and _can_use_compat_driver(
        engine, image_id, driver.release, selection, matrix
    ):
        compat_folder = _COMPAT_FOLDER
    return GpuRequest(
        "direct",
        devices=driver.devices,
        files=driver.files,
        library_folder=driver.library_folder,
        compat_folder=compat_folder,
    )


def _can_use_compat_driver(
    engine: Engine, image_id: str, host_release: str, selection: GpuSelection, matrix: Matrix
) -> bool:
    """Return whether to use the image's forward-compatibility driver instead of the host's driver.

    The image's driver must work on every selected GPU, and be from a newer branch than
    ``host_release``, the version of the host's driver.
    """
    libcuda_file = engine.link_target(image_id, f"{_COMPAT_FOLDER}/libcuda.so.1") or ""
    match = re.search(r"libcuda\.so\.([0-9]{3})\.[.0-9]+$", libcuda_file)
    if not match:
        return False
    compat_branch = int(match[1])
    if compat_branch <= parse_version(host_release).major:
        return False
    cuda = next((row.max_cuda for row in matrix.drivers if row.branch == compat_branch), None)
    gpus = local_gpus(selection, matrix)
    if cuda is None or not gpus:
        return False
    machines = [Machine(gpu.card.name, gpu.card.compute_capability, host_release) for gpu in gpus]
    machines = list(with_compat_driver(machines, cuda))
    return all(runs_with_compat_driver(machine, cuda, matrix) for machine in machines)
