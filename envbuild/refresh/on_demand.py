"""Learning a release at the moment that a request asks for it."""

import re

from envbuild.compatibility.broken_rules import beyond_matrix
from envbuild.compatibility.requested_frameworks import wants_of
from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import GLOBAL, Matrix, read_overlay
from envbuild.model.request import Request
from envbuild.model.stack import Stack, parts_of
from envbuild.refresh.learn import learn
from envbuild.refresh.overlay import save
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress


def refresh_for_request(
    request: Request, sources: Sources, progress: Progress, matrix: Matrix = GLOBAL
) -> Matrix:
    """Return the matrix, refreshed if the request needs a newer release than it lists.

    If the index cannot be reached, the matrix is returned unchanged and the resolver refuses.
    """
    if not (wants := list(filter(beyond_matrix, wants_of(request)))):
        return matrix
    named = " and ".join(map(str, wants))
    progress.note(f"The matrix has no {named}, so the index is asked.")
    base = Matrix(matrix.folder)
    frameworks = [base.frameworks[want.framework.name] for want in wants]
    try:
        learnt = learn(frameworks, base, PackageIndexes(sources), progress)
    except UnavailableError as error:
        progress.note(error.message)
        return matrix
    save(learnt.rows, progress)
    for note in learnt.notes:
        progress.note(note)
    for want in wants_of(request):
        if any(want.framework.name == framework.name for framework in frameworks):
            found = not beyond_matrix(want)
            progress.note(f"Learnt {want} from its wheel." if found else f"Found no {want} to use.")
    return Matrix(matrix.folder, read_overlay())


def derived_row_warnings(stack: Stack, matrix: Matrix = GLOBAL) -> list[str]:
    """A warning for each framework whose row was learnt on this machine."""
    notes = []
    for framework, build in parts_of(stack):
        if matrix.is_learnt(framework.name, build):
            doubts = re.search(r"unverified \((.*)\)", build.source)
            notes.append(
                f"{framework.name} {build.version} is newer than envbuild's matrix, so its row "
                "was derived from its wheel."
                + (f" The wheel does not confirm these: {doubts[1]}." if doubts else "")
            )
    return notes


catch_up = refresh_for_request  # ALIAS
derived_notes = derived_row_warnings  # ALIAS
