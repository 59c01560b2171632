"""Check a forward-compatibility driver (NVIDIA's cuda-compat package) in an image."""

import posixpath
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from envbuild.compatibility import rules
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.certificate import Check, check_from_verdict, warning_check
from envbuild.model.target import Target
from envbuild.model.verdict import FITS, combine_verdicts
from envbuild.nvidia import drivers, forward_compatibility
from envbuild.nvidia.drivers import find_branch_for_cuda
from envbuild.verification.observations import Observations

_CHECK_NAME = "forward compatibility"
# What the driver uses each compiler library for, by the library's name.
_COMPILER_PURPOSES = {
    "libnvidia-ptxjitcompiler": "PTX",
    "libnvidia-nvvm": "link-time optimisation",
    "libnvidia-nvvm70": "link-time optimisation before CUDA 12",
    "libnvidia-tileiras": "cuTile kernels",
}


class _CompatDrivers(Struct):
    """The versions of the forward-compatibility drivers that the probe found."""

    compat: tuple[str, ...] = ()
    """The drivers in /usr/local/cuda/compat, or in the dynamic loader's cache.

    The NVIDIA Container Toolkit looks in that folder.
    """
    compat_by_entrypoint: tuple[str, ...] = ()
    """The drivers in /usr/local/cuda/compat/lib.real, as in NVIDIA's framework images.

    The entry point script of such an image tests the driver first, and enables it only if it works
    on that machine.
    """
    compat_folders: dict[str, str] = field(default_factory=dict)
    """The version of each forward-compatibility driver on LD_LIBRARY_PATH, by folder."""
    compat_lacks: tuple[str, ...] = ()
    """The compiler libraries that one of these drivers opens, and that the image lacks."""


def find_compat_series(
    observations: Observations, matrix: Matrix, *, uses_toolkit: bool
) -> str | None:
    """Return the newest CUDA series that a forward-compatibility driver in the image supports.

    Only drivers that would really be loaded count: those on LD_LIBRARY_PATH and, if
    ``uses_toolkit`` is True, those in the folders that are enabled when NVIDIA's container runtime
    starts the image. Return None if there is no such driver.
    """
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
    """Check that the image's forward-compatibility driver works on every target that would load it.

    Such a driver is a libcuda that may be loaded instead of the host's. Yield nothing if the image
    has none.

    ``locked_series`` is the CUDA series of the lock's forward-compatibility driver, if it has one.
    ``library_path`` is the image's LD_LIBRARY_PATH. ``uses_toolkit`` says whether the image is
    started through the NVIDIA Container Toolkit, which can enable a driver that is not on that
    path.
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
    if found.compat_lacks:
        yield _warn_of_missing_compilers(found.compat_lacks)


def _warn_of_missing_compilers(libraries: Sequence[str]) -> Check:
    labels = []
    for library in libraries:
        purpose = _COMPILER_PURPOSES.get(library.partition(".")[0])
        labels.append(f"{library} (for {purpose})" if purpose else library)
    detail = (
        f"the image's driver lacks {', '.join(labels)}. Where it replaces the host's driver, code "
        "that needs one of them fails with CUDA error 221"
    )
    return warning_check("driver's compilers", detail, Cause.TOOLCHAIN)


def _find_on_library_path(found: _CompatDrivers, library_path: str, target: Target) -> str | None:
    """Return the version of the first forward-compatibility driver on ``library_path``.

    ``library_path`` is the value of LD_LIBRARY_PATH. Return None if it has no such driver, or if it
    lists the folder of the host's driver first, so that the host's driver is loaded.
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

    It could if the target names no machine. It also could if a machine's driver version is unknown,
    and its GPU is not known to be a data-centre model.
    """
    if not target.machines:
        return True
    return any(
        machine.driver is None and not forward_compatibility.is_data_centre_gpu(machine, matrix)
        for machine in target.machines
    )
