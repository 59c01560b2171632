"""What the package sources can tell of a matrix before it is planned."""

from contextlib import suppress

from msgspec import structs

from envbuild.certification.plan.axes import Axes
from envbuild.compatibility.broken_rules import beyond_matrix
from envbuild.compatibility.requested_frameworks import owner, wants_of
from envbuild.indexes.python_index import Index
from envbuild.indexes.settings import Sources
from envbuild.locking.lock_cache import with_direct_wheels
from envbuild.model.request import Request
from envbuild.refresh.on_demand import catch_up
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress


def look_up(axes: Axes, request: Request, sources: Sources, progress: Progress) -> None:
    """Refuse an axis that is no package, and learn the releases that are newer than envbuild."""
    rows = list(axes.rows(request))
    index = Index(with_direct_wheels(sources, rows[0].request))
    for axis in axes.axes:
        # A rerun needs no network, and a first run will say what is wrong with it.
        with suppress(UnavailableError):
            if axis.is_package and not owner(axis.name) and not index.files(axis.name):
                raise BadInputError(
                    f"matrix.{axis.name}: no package source has a package of that name.",
                    "An axis is python, cuda, cudnn, or a package's name.",
                )
    wants = {
        want.framework.name: want
        for r in rows
        for want in wants_of(r.request)
        if beyond_matrix(want)
    }
    if newer := tuple(str(item) for want in wants.values() for item in want.requirements):
        catch_up(structs.replace(request, requirements=newer), sources, progress)
