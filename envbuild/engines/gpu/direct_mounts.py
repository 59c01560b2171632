"""Passing this machine's driver to a container without the NVIDIA Container Toolkit."""

import re
from collections.abc import Sequence

from envbuild.engines.engine import Engine
from envbuild.engines.gpu.gpu_access import GpuRequest
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.target import Machine
from envbuild.nvidia import forward_compatibility
from envbuild.nvidia.host.driver_files import find_driver
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import local_gpus
from envbuild.nvidia.host.visible_gpus import Gpu
from envbuild.util.errors import UnavailableError

_COMPAT = "/usr/local/cuda/compat"


def direct_request(
    engine: Engine, image_id: str, selection: Selection, gpus: Sequence[Gpu]
) -> GpuRequest:
    """For these GPUs, or else for all. Raises UnavailableError with what is missing."""
    if engine.is_remote:
        raise UnavailableError("The engine is on another machine, whose driver is out of reach.")
    driver = find_driver(gpus)
    use_compat = driver.release and _compat_helps(engine, image_id, driver.release, selection)
    return GpuRequest(
        "direct",
        devices=driver.devices,
        files=driver.files,
        library_folder=driver.library_folder,
        compat_folder=_COMPAT if use_compat else None,
    )


def _compat_helps(engine: Engine, image_id: str, release: str, selection: Selection) -> bool:
    """Whether the image has a newer driver of its own that runs on this one and these GPUs."""
    target = engine.link_target(image_id, f"{_COMPAT}/libcuda.so.1") or ""
    found = re.search(r"libcuda\.so\.([0-9]{3})\.[.0-9]+$", target)
    if not found or int(found[1]) <= version(release).major:
        return False
    cuda = next((row.max_cuda for row in GLOBAL.drivers if str(row.branch) == found[1]), None)
    cards = [gpu.card for gpu in local_gpus(selection) or ()]
    if cuda is None or not cards:
        return False
    machines = [Machine(card.name, card.compute_capability, release) for card in cards]
    return all(
        forward_compatibility.serves(machine, cuda)
        for machine in forward_compatibility.given(machines, cuda)
    )
