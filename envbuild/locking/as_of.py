"""Keeping ``--as-of`` from ruling out what a framework of that day requires."""

import datetime

from envbuild.compatibility.candidates import Candidate
from envbuild.indexes.python_index import File, vendor_index
from envbuild.locking.solvers.query import IndexUnreachableError, Query, tag_order
from envbuild.locking.solvers.resolvelib_solver import allows, parsed
from envbuild.locking.solvers.solver import Solver
from envbuild.matrix.versions import version
from envbuild.model.request import applies
from envbuild.projects.metadata.distribution_metadata import metadata_of
from envbuild.util.errors import UnavailableError


def with_later_dependencies(query: Query, candidate: Candidate, solver: Solver) -> Query:
    """Lift the date from each requirement of a framework that no file of that day satisfies.

    The files of Triton 2.0.0 were uploaded again five days after torch 2.0.0, which pins it, and
    PyTorch's own index states no dates at all.
    """
    if solver.as_of is None:
        return query
    try:
        later = _later_dependencies(candidate, query.python, solver.as_of, solver)
    except UnavailableError as error:
        raise IndexUnreachableError(error.message, error.hint) from error
    return query._replace(undated=(*query.undated, *later))


def _later_dependencies(
    candidate: Candidate, python: str, day: datetime.date, solver: Solver
) -> list[str]:
    index = solver.index
    tags = tag_order(python, solver.legacy.glibc_minor).keys()

    def existed(file: File) -> bool:
        is_usable = not file.tags or not tags.isdisjoint(file.tags)
        return is_usable and file.uploaded is not None and file.uploaded <= day

    later = []
    for _, build in candidate.parts:
        if build.index == "vendor" and build.variant:
            root = vendor_index(solver.sources, build.variant)
            listed = index.files_on_index(root, build.package)
            release = version(f"{build.version}+{build.variant}")
        else:
            listed = index.files(build.package) if build.package else []
            release = version(build.version)
        wheels = [f for f in listed if f.version == release and not tags.isdisjoint(f.tags)]
        for item in parsed(metadata_of(wheels[0], index).requires if wheels else ()):
            if applies(item, python, build.extra or ""):
                matching = (file for file in index.files(item.name) if allows(item, file))
                if not any(map(existed, matching)):
                    later.append(item.name)
    return later
