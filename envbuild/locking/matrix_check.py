"""Checking a remembered lock against the compatibility matrix, which may have been corrected."""

from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement

from envbuild.compatibility import rules
from envbuild.compatibility.cuda_providers import supply
from envbuild.locking.create_lock import variables_of
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import satisfies, version, within
from envbuild.model.lock import Lock
from envbuild.model.request import Request, applies
from envbuild.model.stack import Part, parts_of
from envbuild.model.target import Target
from envbuild.nvidia import forward_compatibility


def matrix_objections(lock: Lock, request: Request, target: Target) -> Iterator[str]:
    """Yield a sentence for each way in which the matrix rules out this request's lock.

    That a newer stack would fit too is no objection.
    """
    stack = lock.stack
    installed = {file.name: file.version for file in lock.distributions}
    if stack.python not in GLOBAL.pythons:
        yield f"The matrix no longer has Python {stack.python}."
        return
    parts = []
    for name, release in stack.frameworks.items():
        rows = (part for part in parts_of(stack) if part.framework.name == name)
        part = next((part for part in rows if _is_installed(part, installed)), None)
        if part is None:
            yield f"The matrix no longer has {name} {release} for CUDA {stack.cuda}."
            return
        parts.append(part)
    if stack.cuda is None:
        return
    machines = forward_compatibility.given(target.machines, lock.cuda_compat)
    for problem in rules.judge(parts, stack.cuda, stack.cudnn, machines).problems:
        yield problem.message
    overridden = {Requirement(text).name for text in request.overrides}
    for part in parts:
        for objection in _package_objections(part, lock, installed, overridden):
            yield f"{part.label(stack.cuda)} {objection}."
    libraries = supply(parts, stack.cuda, request, machines)
    if libraries is None or (libraries.origin == "base") != lock.cuda_from_base:
        yield f"The matrix now gives {stack} other CUDA libraries."
    if lock.variables != variables_of(parts, lock.requested):
        yield f"The matrix now gives {stack} other environment variables."


def _is_installed(part: Part, installed: Mapping[str, str]) -> bool:
    """Whether the lock has this build, and not another of the same release."""
    build = part.build
    local = f"+{build.variant}" if build.index == "vendor" else ""
    return not build.package or installed.get(build.package) == build.version + local


def _package_objections(
    part: Part, lock: Lock, installed: Mapping[str, str], overridden: set[str]
) -> Iterator[str]:
    """Yield the end of a sentence for each thing that a build needs and the lock lacks."""
    framework, build = part
    python, cudnn = lock.stack.python, lock.stack.cudnn
    if not within(python, build.python):
        yield f"is not for Python {python}"
    required = [Requirement(text) for text in (*framework.requires, *build.requires)]
    for item in required:
        if applies(item, python) and item.name not in {*installed, *overridden}:
            yield f"needs {item.name}"
    for item in [*required, *map(Requirement, build.caps)]:
        release = installed.get(item.name)
        if release is None or item.name in overridden or not applies(item, python):
            continue
        if not item.specifier.contains(release, prereleases=True):
            yield f"needs {item.name}{item.specifier}, and the lock has {release}"
    for name, releases in build.companions.items():
        published = {version(build.companion_version(name, each)) for each in releases}
        if name in installed and version(installed[name]) not in published:
            yield f"does not go with {name} {installed[name]}"
    conda_names = {package.name for package in lock.conda}
    for spec in build.conda:
        if spec.split()[0] not in conda_names:
            yield f"needs {spec} from conda-forge"
    # Where the base image brings cuDNN, the lock names only its series.
    is_limited = not (framework.cudnn_optional or lock.cuda_from_base)
    if cudnn and build.cudnn_range and is_limited and not satisfies(cudnn, build.cudnn_range):
        yield f"needs cuDNN{build.cudnn_range}, and the lock has {cudnn}"
