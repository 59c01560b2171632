"""Notice when packages depend on NVIDIA's wheels of a CUDA that is too new for the target.

Beside a framework, its build decides CUDA. Without one, a package's newest release may have moved
to the next major version, while an older release still runs.
"""

from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.compatibility.plain_names import list_cuda_majors
from envbuild.compatibility.toolkit import judge_toolkit, rank_toolkits
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.locking.toolkit.library_wheels import find_solved_series
from envbuild.matrix.causes import Problem
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.model.target import Target


class TooNewCuda(NamedTuple):
    """A major CUDA version in a solution that the target does not run."""

    major: int
    wheels: list[str]
    """The solution's NVIDIA wheels of that version."""
    problem: Problem


def find_too_new_cuda(solved: SolvedWheels, target: Target, matrix: Matrix) -> TooNewCuda | None:
    """Return the solution's CUDA if it is too new, and the request did not ask for it."""
    request, files = solved.request, solved.choice.files
    series = find_solved_series(files, matrix)
    if solved.choice.candidate.parts or series not in matrix.toolkits or not series:
        return None
    # An extra such as [cu13] may be the user's choice of CUDA, which an old release would ignore.
    has_extras = any(Requirement(text).extras for text in request.requirements)
    if has_extras or list_cuda_majors(request.requirements, matrix) is not None:
        return None
    major = parse_version(series).major
    options = rank_toolkits(Request(cuda_compat=request.cuda_compat), target.machines, matrix)
    problems = judge_toolkit(series, None, target.machines, matrix).problems
    if not problems or not options or any(parse_version(o.cuda).major >= major for o in options):
        return None
    wheels = [row.wheel for row in matrix.cuda_wheels if row.cuda == major and row.wheel in files]
    return TooNewCuda(major, wheels, problems[0])
