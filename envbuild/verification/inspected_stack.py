"""What is to be checked: the frameworks and packages that a lock names, or that were found."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from envbuild.compatibility import rules
from envbuild.matrix.causes import Problem
from envbuild.matrix.schema import Framework
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.certificate import Check
from envbuild.model.lock import Lock
from envbuild.model.stack import Stack, parts_of
from envbuild.model.target import Machine
from envbuild.nvidia import forward_compatibility
from envbuild.util.errors import BadInputError
from envbuild.verification.audit.duplicate_libraries import is_nvidias
from envbuild.verification.framework_info import Subject, framework_info_from_lock, packages_of


class Environment(NamedTuple):
    stack: Stack
    subjects: tuple[Subject, ...]
    named: tuple[str, ...]
    """The packages that the user named, less the frameworks. Each must import."""
    problems_on: Callable[[Machine], tuple[Problem, ...]]
    """Why it is not for a machine, as far as is known before the checks."""
    lock: Lock | None = None
    cuda_compat: str | None = None
    findings: tuple[Check, ...] = ()
    """What came to light while finding out what it holds."""
    notes: tuple[str, ...] = ()
    versions: Mapping[str, str] = {}

    @property
    def frameworks(self) -> list[Framework]:
        return [subject.framework for subject in self.subjects]

    def is_in_stack(self, package: str) -> bool:
        """Whether a package is a part of a framework or of CUDA, which have checks of their own."""
        if package in self.named:
            return False
        return is_nvidias(package) or any(packages_of(f, [package]) for f in self.frameworks)


def locked(lock: Lock) -> Environment:
    subjects = tuple(
        framework_info_from_lock(lock, framework) for framework in locked_frameworks(lock)
    )
    own = {name for subject in subjects for name in subject.framework.packages}
    stack = lock.stack

    def problems_on(machine: Machine) -> tuple[Problem, ...]:
        given = forward_compatibility.given([machine], lock.cuda_compat)
        return rules.judge(parts_of(stack), stack.cuda or "", stack.cudnn, given).problems

    # An extension that was compiled here is judged strictly, whoever asked for it.
    compiled = (name for name, recipe in lock.recipes.items() if recipe.cuda == "required")
    named = tuple(name for name in dict.fromkeys([*lock.requested, *compiled]) if name not in own)
    versions = {wheel.name: wheel.version for wheel in lock.distributions}
    versions |= {package.name: package.version for package in lock.toolkit}
    return Environment(
        stack, subjects, named, problems_on, lock, lock.cuda_compat, (), lock.notes, versions
    )


def locked_frameworks(lock: Lock, matrix: Matrix = GLOBAL) -> list[Framework]:
    """The lock's frameworks, which this envbuild must know in order to judge them."""
    known, stack = matrix.frameworks, lock.stack
    unknown = [name for name in stack.frameworks if name not in known]
    if stack.frameworks and stack.cuda not in matrix.toolkits:
        unknown.append(f"CUDA {stack.cuda}")
    if unknown:
        raise BadInputError(
            f"The lock has {unknown[0]}, which is unknown here.", "Upgrade envbuild."
        )
    return [known[name] for name in stack.frameworks]


frameworks_of = locked_frameworks  # ALIAS
