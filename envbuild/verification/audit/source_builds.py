"""The checks of what was built from source, whose outcome no hash in the lock can vouch for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import GLOBAL
from envbuild.model.certificate import Check, failed, warning
from envbuild.model.lock import Lock
from envbuild.model.request import applies
from envbuild.util.errors import BadInputError
from envbuild.verification.audit.device_code import Binary


def check_device_code(lock: Lock, binaries: Sequence[Binary]) -> Iterator[Check]:
    """Where a build made kernels, they are judged like any package's. Here it made none."""
    with_kernels = {binary.package for binary in binaries if not binary.role}
    for name, recipe in lock.recipes.items():
        if not recipe.cuda or name in with_kernels:
            continue
        detail = f"{name} has CUDA sources, and was built without any kernel"
        if recipe.cuda == "required":
            advice = (
                "Its script may look for a GPU, or for a variable that --build-env can set. "
                "To accept it as it is: --build-env FORCE_CUDA=0"
            )
            yield failed(f"{name} kernels", Cause.CPU_ONLY_BUILD, f"{detail}. {advice}")
        else:
            yield warning(f"{name} kernels", detail, Cause.CPU_ONLY_BUILD)


def unmet(
    lock: Lock, requires: Mapping[str, Sequence[str]], versions: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """What the built wheels require and is absent; and what is there at another version.

    The lock has what could be read from their sources, and a script can compute more.
    """
    absent, other = [], []
    for name in lock.recipes:
        for item in _active(requires.get(name, ()), lock.stack.python):
            framework, there = GLOBAL.framework_named(item.name), versions.get(item.name)
            if there is None and not (framework and framework.name in lock.stack.frameworks):
                absent.append(f"{name} turns out to need {item}: add '{item}' to the request")
            elif there and not _allows(item, there):
                other.append(f"{name} asks for {item}, and the image has {there}")
    return absent, other


def not_covered(lock: Lock) -> list[str]:
    return [
        f"{name} was built with the network open, so the lock does not cover what it downloaded"
        for name, recipe in lock.recipes.items()
        if recipe.network
    ]


def _active(texts: Sequence[str], python: str) -> Iterator[Requirement]:
    for text in texts:
        with suppress(InvalidRequirement, BadInputError):
            if applies(item := Requirement(text), python):
                item.name, item.marker = canonicalize_name(item.name), None
                yield item


def _allows(item: Requirement, release: str) -> bool:
    with suppress(InvalidVersion):
        return item.specifier.contains(release, prereleases=True)
    return True
