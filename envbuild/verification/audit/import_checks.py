"""Check that the frameworks and packages import, and that their compiled extensions load."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs
from packaging.requirements import InvalidRequirement, Requirement

from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import version_series
from envbuild.model.certificate import Check, failed_check, passed_check, warning_check
from envbuild.verification.audit.details import join_first_few
from envbuild.verification.audit.device_code import read_binaries
from envbuild.verification.framework_info import FrameworkInfo, ImportReport, versions_agree
from envbuild.verification.inspected_stack import InspectedStack
from envbuild.verification.observations import Observations, find_cause


class _ExtensionFile(Struct):
    file: str
    loads: bool
    lacks: str | None = None
    """A symbol that the extension needs from the framework, but that the framework lacks."""


class _ExtensionPackage(Struct):
    name: str
    wants: list[str]
    """The versions of the framework that the package says it requires, such as ``torch==2.7.1``."""
    files: list[_ExtensionFile]


class _ExtensionsReport(Struct):
    packages: list[_ExtensionPackage]


def check_framework_import(
    info: FrameworkInfo, inspected: InspectedStack, observations: Observations
) -> Check:
    """Check that a framework imports, is a CUDA build, and is the release that the lock names."""
    name = f"import {info.framework.module}"
    result = observations[f"{info.name} import"]
    if result.status != "passed":
        return result.to_failed_check(name)
    report = result.parse_facts(ImportReport)
    label = f"{info.name} {report.version}"
    if report.cpu_only:
        return failed_check(name, Cause.CPU_ONLY_BUILD, f"{label} was built without CUDA")
    if report.numpy_error:
        numpy = f"NumPy {inspected.versions.get('numpy', '')}".strip()
        return failed_check(
            name, Cause.NUMPY_ABI, f"{label} cannot use {numpy}: {report.numpy_error}"
        )
    if inspected.lock:
        if not versions_agree(report.version, info.version):
            detail = f"{label} was imported, and the lock has {info.version}"
            return failed_check(name, Cause.UNKNOWN, detail)
        # A build may run on a later CUDA than it was built for, if its matrix row says so.
        allowed_cudas = (info.cuda, info.build.cuda[0] if info.build else None)
        built_for = version_series(report.cuda) if report.cuda else None
        # conda's builds have no row, and run on any CUDA of their major release that conda allows.
        is_same_major = str(built_for).split(".")[0] == str(info.cuda).split(".")[0]
        if built_for and built_for not in allowed_cudas and (info.build or not is_same_major):
            detail = f"{label} was built for CUDA {report.cuda}, and the lock has {info.cuda}"
            return failed_check(name, Cause.LIBRARY_CONFLICT, detail)
    if report.numpy_complained:
        detail = f"{label} imports a module that was compiled for another NumPy"
        return warning_check(name, detail, Cause.NUMPY_ABI)
    detail = label
    if report.cuda:
        detail += f", built for CUDA {report.cuda}"
    if report.stubbed:
        detail += ", with a stub for the driver"
    return passed_check(name, detail)


def check_package_import(
    package: str, inspected: InspectedStack, observations: Observations, *, has_driver: bool
) -> Check:
    """Check that a requested package, or a dependency with GPU code, imports."""
    name = f"import {package}"
    result = observations[name]
    # With no driver at all, CUDA's runtime says that the driver is too old.
    blames_driver = find_cause(result.detail) in (Cause.DRIVER_UNAVAILABLE, Cause.DRIVER_TOO_OLD)
    needs_driver = result.status == "skipped" or blames_driver
    if needs_driver and not has_driver:
        return warning_check(name, result.detail, Cause.DRIVER_UNAVAILABLE)
    if result.status == "passed":
        if result.facts.get("unloadable"):
            detail = join_first_few(result.facts["unloadable"])
            return warning_check(name, detail, Cause.LIBRARY_MISSING)
        detail = ", ".join(result.facts["modules"])
        if not detail and result.facts.get("programs"):
            detail = f"the libraries of {join_first_few(result.facts['programs'])} are found"
        if result.facts.get("stubbed"):
            detail += ", with a stub for the driver"
        return passed_check(name, detail or "installed; it has no module")
    failure = result.to_failed_check(name)
    if package in inspected.requested or _is_fault_of_gpu_stack(failure, inspected.matrix):
        return failure
    # This is only a dependency. The user's program may never import it, or may import only a part
    # of it that works.
    return structs.replace(failure, status="warning")


def _is_fault_of_gpu_stack(failure: Check, matrix: Matrix) -> bool:
    """Return whether an import failed because of CUDA, a framework or NumPy."""
    if failure.cause is Cause.LIBRARY_MISSING:
        libraries = re.findall(r"lib[\w.-]+", failure.detail)
        return any(matrix.find_library_role(library) for library in libraries)
    return failure.cause not in (Cause.UNKNOWN, Cause.DRIVER_UNAVAILABLE)


def check_extensions(
    info: FrameworkInfo, requested: Sequence[str], observations: Observations
) -> Iterator[Check]:
    """Yield a check for each package that has a compiled extension for this framework."""
    result = observations[f"{info.name} extensions"]
    if result.status != "passed":
        yield result.to_failed_check(f"{info.name} extensions")
        return
    with_gpu_code = {binary.package for binary in read_binaries(observations["binaries"])}
    label = f"{info.name} {info.version}"
    for package in result.parse_facts(_ExtensionsReport).packages:
        name = f"{package.name} extensions"
        broken = [file for file in package.files if file.lacks]
        working = [file.file for file in package.files if file.loads]
        unmet = [text for text in package.wants if not _allows_release(text, info.version)]
        if broken:
            detail = f"{broken[0].file} calls {broken[0].lacks}, which {label} lacks"
            if unmet:
                detail += f"; it requires {unmet[0]}"
            is_important = package.name in requested or package.name in with_gpu_code
            # A package may ship one extension for each release of the framework.
            has_working_build = bool(working) and not unmet
            if is_important and not has_working_build:
                yield failed_check(name, Cause.EXTENSION_ABI, detail)
            else:
                yield warning_check(name, detail, Cause.EXTENSION_ABI)
        elif unmet:
            yield warning_check(
                name, f"it requires {unmet[0]}, and this is {label}", Cause.EXTENSION_ABI
            )
        elif working:
            yield passed_check(name, f"{join_first_few(working)} load with {label}")


def _allows_release(text: str, release: str) -> bool:
    """Return whether the requirement ``text``, such as ``torch==2.7.1``, allows ``release``.

    Return True if that cannot be decided.
    """
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return True
    # Two cases cannot be decided here. A marker depends on the image's Python, and a local version
    # such as +cu126 is missing from ``release``.
    if requirement.marker or "+" in text:
        return True
    return requirement.specifier.contains(release)
