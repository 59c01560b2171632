"""Refuse requirements for hardware that is not NVIDIA's, such as a ROCm build of PyTorch.

Without this check, such a request would silently get a CUDA image.
"""

from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.matrix.schema import OtherHardware, matches_patterns
from envbuild.matrix.tables import Matrix
from envbuild.model.direct_requirement import UNNAMED_PREFIX
from envbuild.util.errors import BadInputError

NEVER_MARKER = 'sys_platform=="never"'
"""An environment marker that is never true.

An ``--override`` of a package with this marker removes that package from the image.
"""

_NVIDIA_ONLY = "which is other hardware: envbuild builds images only for NVIDIA GPUs (CUDA)."


def refuse_other_hardware(requirement: Requirement, *, is_framework: bool, matrix: Matrix) -> None:
    """Raise ``BadInputError`` if a requirement is for hardware that is not NVIDIA's.

    The package name, an extra (``jax[tpu]``) or a local version (``+rocm6.2``) can show this.
    ``is_framework`` says whether the package belongs to a GPU framework. Some extras, such as
    ``metal``, count only in that case.
    """
    name = "a source package" if requirement.name.startswith(UNNAMED_PREFIX) else requirement.name
    for row in matrix.other_hardware:
        if matches_patterns(requirement.name, row.packages):
            hint = f"For CUDA, remove it, or add {_flag_to_remove(name)}"
            raise _other_hardware_error(name, row, hint)
        extras = f"{row.extras} {row.framework_extras}" if is_framework else row.extras
        for extra in sorted(requirement.extras):
            if matches_patterns(canonicalize_name(extra), extras):
                hint = f"For CUDA, leave out [{extra}]."
                raise _other_hardware_error(f"{name}[{extra}]", row, hint)
        for label in _local_version_labels(requirement):
            if matches_patterns(label, row.builds):
                hint = f"For CUDA, leave out +{label}, or replace the pin with --override."
                raise _other_hardware_error(f"The +{label} build of {name}", row, hint)


def refuse_other_hardware_packages(names: Iterable[str], matrix: Matrix) -> None:
    """Raise ``BadInputError`` if a package that the solver chose is for non-NVIDIA hardware."""
    for name in sorted(names):
        for row in matrix.other_hardware:
            if matches_patterns(name, row.packages):
                hint = f"To do without it, add {_flag_to_remove(name)}"
                raise _other_hardware_error(f"A requirement depends on {name}, and that", row, hint)


def _local_version_labels(requirement: Requirement) -> list[str]:
    """Return the local version labels (the text after ``+``) in a requirement or its wheel's name.

    A label's later dot-separated parts are listed too: ``1+cpu.xpu`` gives ``cpu.xpu`` and ``xpu``.
    """
    versions = [clause.version for clause in requirement.specifier if clause.operator != "!="]
    if requirement.url:
        file_name = unquote(urlsplit(requirement.url).path).rpartition("/")[2]
        if file_name.endswith(".whl"):
            versions += file_name.split("-")[1:2]
    labels = []
    for version in versions:
        local = version.lower().partition("+")[2]
        if local:
            labels += [local, *local.split(".")[1:]]
    return labels


def _flag_to_remove(name: str) -> str:
    return f"--override '{name};{NEVER_MARKER}'"


def _other_hardware_error(subject: str, row: OtherHardware, hint: str) -> BadInputError:
    return BadInputError(f"{subject} is for {row.hardware}, {_NVIDIA_ONLY}", hint)
