"""The check of a forward-compatibility driver (NVIDIA's cuda-compat package) in an image."""

import posixpath
from collections.abc import Iterator

from msgspec import Struct, field

from envbuild.compatibility import rules
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.certificate import Check, from_verdict, warning
from envbuild.model.target import Target
from envbuild.nvidia import drivers, forward_compatibility
from envbuild.verification.observations import Observations

_NAME = "forward compatibility"
# Where the NVIDIA Container Toolkit mounts the host's libcuda.
_HOST_DRIVER_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/lib/x86_64-linux-gnu", "/usr/lib64")


class CompatDrivers(Struct):
    """The versions of the forward-compatibility drivers that the probe found."""

    compat: tuple[str, ...] = ()
    """In the one folder where the NVIDIA Container Toolkit looks, or in the loader's cache."""
    compat_by_entrypoint: tuple[str, ...] = ()
    """In NVIDIA's framework images, whose entry point enables it only where it works."""
    compat_folders: dict[str, str] = field(default_factory=dict)
    """In the folders of LD_LIBRARY_PATH, by folder."""


def find_compat_series(seen: Observations, *, uses_toolkit: bool) -> str | None:
    """The newest CUDA series of the forward-compatibility drivers that something would load."""
    found = seen["driver files"].facts_as(CompatDrivers)
    numbers = list(found.compat_folders.values())
    if uses_toolkit:
        numbers += [*found.compat, *found.compat_by_entrypoint]
    known = []
    for number in numbers:
        branch = drivers.branch_of(number)
        if branch and branch.max_cuda in GLOBAL.forward:
            known.append(branch.max_cuda)
    return max(known, key=version, default=None)


def check_compat_driver(
    locked_series: str | None,
    target: Target,
    seen: Observations,
    *,
    library_path: str,
    uses_toolkit: bool,
) -> Iterator[Check]:
    """Judge the image's own libcuda on each machine where it would replace the host's."""
    found = seen["driver files"].facts_as(CompatDrivers)
    number = _first_on_library_path(found, library_path)
    always_loaded = number is not None
    if number is None and uses_toolkit:
        number = max(found.compat, key=version, default=None) or forward_compatibility.branch_for(
            locked_series
        )
    if number is None:
        return
    verdict = rules.combined(
        rules.judge_compat_driver(number, machine, always_loaded=always_loaded)
        for machine in target.machines
    )
    if verdict == rules.FITS and _may_include_an_older_geforce(target):
        detail = (
            f"the image has NVIDIA's forward-compatibility driver {number}, so on a GeForce it "
            f"needs driver {version(number).major} or newer"
        )
        yield warning(_NAME, detail)
    else:
        yield from_verdict(_NAME, verdict, f"the image's driver {number} harms no target")


def _first_on_library_path(found: CompatDrivers, library_path: str) -> str | None:
    for entry in library_path.split(":"):
        folder = posixpath.normpath(entry)
        if folder in _HOST_DRIVER_FOLDERS:
            return None
        if folder in found.compat_folders:
            return found.compat_folders[folder]
    return None


def _may_include_an_older_geforce(target: Target) -> bool:
    """Whether the target leaves the driver open, for a GPU that may not be a data-centre one."""
    if not target.machines:
        return True
    return any(
        m.driver is None and not forward_compatibility.in_data_centre(m) for m in target.machines
    )
