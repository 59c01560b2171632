"""Passing this machine's driver to a container without the NVIDIA Container Toolkit."""

import re
from collections.abc import Sequence

from envbuild.compat import forward
from envbuild.compat.matrix import matrix
from envbuild.compat.target import Machine
from envbuild.compat.versions import version
from envbuild.engine.core import Engine
from envbuild.engine.request import GpuRequest
from envbuild.errors import UnavailableError
from envbuild.host.driver import find_driver
from envbuild.host.identity import Gpu
from envbuild.host.local import local_gpus
from envbuild.host.selection import Selection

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
    cuda = next((row.max_cuda for row in matrix().drivers if str(row.branch) == found[1]), None)
    cards = [gpu.card for gpu in local_gpus(selection) or ()]
    if cuda is None or not cards:
        return False
    machines = [Machine(card.name, card.compute_capability, release) for card in cards]
    return all(forward.serves(machine, cuda) for machine in forward.given(machines, cuda))
