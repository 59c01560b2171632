"""Check a forward-compatibility driver (NVIDIA's cuda-compat package) in an image."""

import posixpath
from collections.abc import Iterator

from msgspec import Struct, field

from envbuild.compatibility import rules
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.certificate import Check, check_from_verdict, warning_check
from envbuild.model.target import Target
from envbuild.model.verdict import FITS, combine_verdicts
from envbuild.nvidia import drivers, forward_compatibility
from envbuild.nvidia.drivers import find_branch_for_cuda
from envbuild.verification.observations import Observations

_CHECK_NAME = "forward compatibility"


class _CompatDrivers(Struct):
    """The versions of the forward-compatibility drivers that the probe found."""

    compat: tuple[str, ...] = ()
    """The drivers in /usr/local/cuda/compat, or in the dynamic loader's cache.

    The NVIDIA Container Toolkit looks in that folder.
    """
    compat_by_entrypoint: tuple[str, ...] = ()
    """The drivers in /usr/local/cuda/compat/lib.real, as in NVIDIA's framework images.

    The entry point of such an image enables the driver only on a machine where it works.
    """
    compat_folders: dict[str, str] = field(default_factory=dict)
    """For each folder of LD_LIBRARY_PATH that has such a driver, the driver's version."""


def find_compat_series(
    observations: Observations, matrix: Matrix, *, uses_toolkit: bool
) -> str | None:
    """Return the newest CUDA series of the forward-compatibility drivers that would load."""
    found = observations["driver files"].parse_facts(_CompatDrivers)
    driver_versions = list(found.compat_folders.values())
    if uses_toolkit:
        driver_versions += [*found.compat, *found.compat_by_entrypoint]
    cuda_series = []
    for driver in driver_versions:
        branch = drivers.find_driver_branch(driver, matrix)
        if branch and branch.max_cuda in matrix.compat_drivers:
            cuda_series.append(branch.max_cuda)
    return max(cuda_series, key=parse_version, default=None)


def check_compat_driver(
    locked_series: str | None,
    target: Target,
    observations: Observations,
    matrix: Matrix,
    *,
    library_path: str,
    uses_toolkit: bool,
) -> Iterator[Check]:
    """Check that the image's forward-compatibility driver works wherever it would be loaded.

    On some target machines, that libcuda would be loaded instead of the host's. Yield nothing if
    the image has no such driver. ``locked_series`` is the CUDA series of the lock's
    forward-compatibility driver, if it has one.
    """
    found = observations["driver files"].parse_facts(_CompatDrivers)
    driver = _find_on_library_path(found, library_path, target)
    always_loaded = driver is not None
    if driver is None and uses_toolkit:
        if found.compat:
            driver = max(found.compat, key=parse_version)
        else:
            driver = find_branch_for_cuda(locked_series, matrix)
    if driver is None:
        return
    verdict = combine_verdicts(
        rules.judge_compat_driver(driver, machine, always_loaded=always_loaded, matrix=matrix)
        for machine in target.machines
    )
    if verdict == FITS and _may_include_older_geforce(target, matrix):
        detail = (
            f"the image has NVIDIA's forward-compatibility driver {driver}, so on a GeForce it "
            f"needs driver {parse_version(driver).major} or newer"
        )
        yield warning_check(_CHECK_NAME, detail)
    else:
        yield check_from_verdict(
            _CHECK_NAME, verdict, f"the image's driver {driver} harms no target"
        )


def _find_on_library_path(found: _CompatDrivers, library_path: str, target: Target) -> str | None:
    """Return the version of the first forward-compatibility driver on ``library_path``.

    Return None if there is no such driver, or if the folder of the host's driver comes before it.
    """
    # The NVIDIA Container Toolkit mounts the host's libcuda in one of these.
    triplet = target.image_platform.multiarch_triplet
    host_driver_folders = (f"/usr/lib/{triplet}", f"/lib/{triplet}", "/usr/lib64")
    for entry in library_path.split(":"):
        folder = posixpath.normpath(entry)
        if folder in host_driver_folders:
            return None
        if folder in found.compat_folders:
            return found.compat_folders[folder]
    return None


def _may_include_older_geforce(target: Target, matrix: Matrix) -> bool:
    """Return whether the target could include a GeForce GPU with an old driver.

    That is so if the target is empty, or if one of its machines has no driver version and is not
    known to have a data-centre GPU.
    """
    if not target.machines:
        return True
    return any(
        machine.driver is None and not forward_compatibility.is_data_centre_gpu(machine, matrix)
        for machine in target.machines
    )
