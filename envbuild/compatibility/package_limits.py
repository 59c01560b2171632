"""Apply the limits in ``matrices/packages/``: the needs that binaries do not show."""

from collections.abc import Sequence

from envbuild.compatibility.plain_names import find_distribution_cuda
from envbuild.compatibility.rules import judge_compiler
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.package_schema import PackageLimit
from envbuild.matrix.schema import matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, satisfies_specifier
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Machine
from envbuild.model.verdict import FITS, Verdict, combine_verdicts
from envbuild.nvidia import drivers, forward_compatibility


def judge_limits(
    distribution: str, version: str, machine: Machine, cuda: str | None, matrix: Matrix
) -> Verdict:
    """Check a release against the limits of its package. An unknown package has none.

    ``cuda`` is the CUDA series that the package uses. If it is None, the limits that depend on it
    are skipped.
    """
    package = matrix.package_named(distribution)
    if package is None:
        return FITS
    label = f"{distribution} {version}"
    verdicts = []
    for limit in package.limits:
        if not (limit.covers(version) and _applies(limit, machine, cuda)):
            continue
        broken = _check_gpu(limit, machine) or _check_cuda(limit, machine, cuda, matrix)
        if broken is None:
            continue
        reason = f" {limit.reason}" if limit.reason else ""
        if limit.warning:
            text = f"Only a part of {label} runs on the {machine}.{reason}"
            verdicts.append(Verdict(fault_warnings=(text,)))
        else:
            verdicts.append(Verdict((Problem(broken.cause, f"{label} {broken.message}{reason}"),)))
    loaded_cuda = find_loaded_cuda(distribution, version, matrix)
    if loaded_cuda and not any(verdict.problems for verdict in verdicts):
        needs = PackageLimit(source="", driver_cuda=drivers.nearest_known_cuda(loaded_cuda, matrix))
        broken = _check_cuda(needs, machine, cuda, matrix)
        if broken:
            verdicts.append(Verdict((Problem(broken.cause, f"{label} {broken.message}"),)))
    if cuda and package.kernels == "run-time" and not any(v.problems for v in verdicts):
        verdicts.append(judge_compiler(f"{label} (CUDA {cuda})", cuda, machine, matrix))
    return combine_verdicts(verdicts)


def find_loaded_cuda(distribution: str, version: str, matrix: Matrix) -> str | None:
    """Return the major CUDA version that a release's name, or the libraries that it loads, fix."""
    package = matrix.package_named(distribution)
    if package is None:
        return None
    majors = [row.cuda for row in package.libraries if row.cuda and row.covers(version)]
    return find_distribution_cuda(package, distribution) or next(iter(majors), None)


def select_loaded_binaries(
    distribution: str, version: str, binaries: Sequence[GpuBinary], cuda: str | None, matrix: Matrix
) -> Sequence[GpuBinary] | Problem:
    """Return the binaries that a release loads with this CUDA, or the problem that it has none."""
    package = matrix.package_named(distribution)
    rows = [row for row in package.binaries_per_cuda if row.covers(version)] if package else []
    if not (rows and cuda and binaries):
        return binaries
    wanted = parse_version(cuda)
    choices = [cuda]
    if rows[0].other_minors:
        older = range(wanted.minor - 1, -1, -1)
        choices += [f"{wanted.major}.{minor}" for minor in (*older, *range(wanted.minor + 1, 10))]
    for series in choices:
        pattern = rows[0].files.format(cuda=series.replace(".", ""))
        loaded = [b for b in binaries if matches_patterns(b.file.rpartition("/")[2], pattern)]
        if loaded:
            return loaded
    missing = rows[0].files.format(cuda=cuda.replace(".", "")).replace("*", "")
    message = f"{distribution} {version} has no build for CUDA {cuda}: it lacks {missing}."
    return Problem(Cause.LIBRARY_MISSING, message)


def find_binary_role(
    distribution: str, version: str, file: str, machine: Machine, matrix: Matrix
) -> str | None:
    """Return "essential" or "optional" if the matrix says so of a binary on this GPU, else None."""
    package = matrix.package_named(distribution)
    for row in package.binaries if package else ():
        is_named = matches_patterns(file.rpartition("/")[2], row.files)
        if (
            is_named
            and row.covers(version)
            and _matches(machine.compute_capability, row.capabilities)
        ):
            return row.role
    return None


def _applies(limit: PackageLimit, machine: Machine, cuda: str | None) -> bool:
    return _matches(cuda, limit.cuda) and _matches(machine.compute_capability, limit.capabilities)


def _matches(value: str | None, specifier: str) -> bool:
    """Return whether a condition holds. An unknown value meets only the empty condition."""
    if not specifier:
        return True
    return value is not None and satisfies_specifier(value, specifier)


def _check_gpu(limit: PackageLimit, machine: Machine) -> Problem | None:
    if machine.compute_capability is None:
        return None
    capability = parse_version(machine.compute_capability)
    if limit.min_capability and capability < parse_version(limit.min_capability):
        detail = f": it starts at capability {limit.min_capability}"
    elif limit.max_capability and capability > parse_version(limit.max_capability):
        detail = f": it ends at capability {limit.max_capability}"
    elif limit.unsupported:
        detail = ""
    else:
        return None
    return Problem(Cause.ARCH_UNSUPPORTED, f"does not support the {machine.gpu_label}{detail}.")


def _check_cuda(
    limit: PackageLimit, machine: Machine, cuda: str | None, matrix: Matrix
) -> Problem | None:
    if limit.min_cuda and cuda and parse_version(cuda) < parse_version(limit.min_cuda):
        return Problem(Cause.TOOLCHAIN, f"needs CUDA {limit.min_cuda} or newer, not {cuda}.")
    if limit.max_cuda and cuda and parse_version(cuda) > parse_version(limit.max_cuda):
        return Problem(Cause.TOOLCHAIN, f"needs CUDA {limit.max_cuda} or older, not {cuda}.")
    needed = limit.ptx_cuda or limit.driver_cuda
    if needed is None or forward_compatibility.runs_with_compat_driver(machine, needed, matrix):
        return None
    driver = machine.driver_or_newest(matrix)
    level = drivers.cuda_support_level(driver, needed, matrix)
    if level == "none":
        return Problem(
            Cause.DRIVER_TOO_OLD,
            f"uses CUDA {needed}, and driver {driver} is too old for that: it needs "
            f"{drivers.find_oldest_driver(needed, matrix)} or newer.",
        )
    if level == "minor" and limit.ptx_cuda:
        return Problem(
            Cause.PTX_TOO_NEW,
            f"needs the driver to compile PTX from CUDA {needed}, which driver {driver} cannot: "
            f"that takes {matrix.toolkits[needed].linux} or newer.",
        )
    return None
