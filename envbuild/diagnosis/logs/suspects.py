"""Work out which GPU package in a log is at fault."""

import re
from collections.abc import Sequence

from envbuild.diagnosis.logs.logged_stack import (
    LoggedStack,
    find_broken_rules,
    find_package_problems,
)
from envbuild.diagnosis.logs.package_facts import find_packages_in_error
from envbuild.diagnosis.logs.ranking import CauseDecision
from envbuild.diagnosis.logs.signatures import load_package_profiles
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix

# A framework reports these on behalf of the package that called it.
_CAUSES_OF_THE_CALLER = (
    Cause.OUT_OF_MEMORY,
    Cause.ILLEGAL_MEMORY_ACCESS,
    Cause.TOOLCHAIN,
    Cause.NOT_ENVIRONMENT,
)


def list_suspect_packages(
    decision: CauseDecision, logged: LoggedStack, packages_that_ran: Sequence[str], matrix: Matrix
) -> list[str]:
    """Return the GPU packages that may be at fault, the most likely first.

    First come the packages whose files are in the error, then the one whose message it is. Next are
    those whose release breaks a rule with this cause, and last the others that ran. If the
    framework itself is at fault, only a package that pins the framework's release is a suspect.
    """
    if decision.cause is Cause.NONE:
        return []
    signature = decision.signature
    profiles = load_package_profiles()
    accused = find_packages_in_error(decision.evidence[0]) if decision.evidence else []
    if signature.package:
        # The siblings of a package print the same messages.
        siblings = profiles[signature.package].siblings
        printers = [name for name in packages_that_ran if name in siblings] or [signature.package]
        accused = [*printers, *accused]

    # With no traceback, a package that is only listed may still be what failed.
    for name in packages_that_ran or logged.packages:
        problems = find_package_problems(name, logged, matrix)
        if name in profiles and any(problem.cause is decision.cause for problem in problems):
            accused.append(name)

    others = list(packages_that_ran)
    if not accused and _is_framework_at_fault(decision, logged, matrix):
        others = [name for name in others if logged.framework in profiles[name].pins]
    return list(dict.fromkeys([*accused, *others]))


def _is_framework_at_fault(decision: CauseDecision, logged: LoggedStack, matrix: Matrix) -> bool:
    if decision.cause in _CAUSES_OF_THE_CALLER or logged.framework is None:
        return False
    if decision.signature.framework:
        return True
    if any(problem.cause is decision.cause for problem in find_broken_rules(logged, matrix)):
        return True
    own_file = rf"-packages[\\/]{{1,2}}{matrix.frameworks[logged.framework].module}[\\/]"
    return any(re.search(own_file, line) for line in decision.evidence[:1])
