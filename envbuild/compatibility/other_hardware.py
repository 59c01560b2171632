"""Refusing a request for hardware that is not NVIDIA's, which would otherwise get a CUDA image."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.matrix.schema import OtherHardware
from envbuild.matrix.tables import GLOBAL
from envbuild.model.direct_requirement import UNNAMED
from envbuild.util.errors import BadInputError

_NVIDIA_ONLY = "which is other hardware: envbuild builds images only for NVIDIA GPUs (CUDA)."


def refuse_other_hardware(requirement: Requirement, *, is_framework: bool) -> None:
    """Raise if a requirement asks for other hardware by its name, an extra or a local version."""
    name = "a source" if requirement.name.startswith(UNNAMED) else requirement.name
    for row in GLOBAL.other_hardware:
        if _matches(requirement.name, row.packages):
            raise _refusal(name, row, f"For CUDA, remove it, or add {_override_to_drop(name)}")
        extras = f"{row.extras} {row.framework_extras}" if is_framework else row.extras
        for extra in sorted(requirement.extras):
            if _matches(canonicalize_name(extra), extras):
                raise _refusal(f"{name}[{extra}]", row, f"For CUDA, leave out [{extra}].")
        for build in _local_versions(requirement):
            if _matches(build, row.builds):
                hint = f"For CUDA, leave out +{build}, or replace the pin with --override."
                raise _refusal(f"The +{build} build of {name}", row, hint)


def refuse_other_hardware_packages(names: Iterable[str]) -> None:
    """Raise if the packages that were solved for include a plugin for other hardware."""
    for name in sorted(names):
        for row in GLOBAL.other_hardware:
            if _matches(name, row.packages):
                hint = f"To do without it, add {_override_to_drop(name)}"
                raise _refusal(f"A requirement depends on {name}, and that", row, hint)


def _local_versions(requirement: Requirement) -> list[str]:
    """Return the words of each local version: ``1.0+cpu.xpu`` has ``cpu.xpu`` and ``xpu``."""
    versions = [clause.version for clause in requirement.specifier if clause.operator != "!="]
    if requirement.url:
        file_name = unquote(urlsplit(requirement.url).path).rpartition("/")[2]
        versions += file_name.split("-")[1:2] if file_name.endswith(".whl") else []
    found = []
    for version in versions:
        if local := version.lower().partition("+")[2]:
            found += [local, *local.split(".")[1:]]
    return found


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _override_to_drop(name: str) -> str:
    return f"""--override '{name};sys_platform=="never"'"""


def _refusal(what: str, row: OtherHardware, hint: str) -> BadInputError:
    return BadInputError(f"{what} is for {row.hardware}, {_NVIDIA_ONLY}", hint)
