"""Make a solver choose the sdists of the packages that are named with ``--no-binary``."""

from packaging.version import Version

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.solvers.catalog import PackageCatalog
from envbuild.locking.solvers.interface import (
    ChosenFile,
    ConflictError,
    Solution,
    Solver,
    SolverQuery,
    reading_indexes,
)
from envbuild.matrix.versions import parse_version
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.util.errors import BadInputError


def solve_without_wheels(query: SolverQuery, solver: Solver, catalog: PackageCatalog) -> Solution:
    """Solve a query, so that each package in ``query.no_binary`` gets an sdist."""
    if not query.no_binary:
        return solver.solve(query)
    by_url = {
        requirement.name
        for requirement in parse_requirements(query.requirements)
        if requirement.url
    }
    sdists = {
        name: _list_sdists(name, query, catalog) for name in query.no_binary if name not in by_url
    }

    # The solver still sees the wheels, so releases that have nothing else are ruled out.
    skipped: list[str] = []
    while True:
        try:
            solution = solver.solve(query.with_constraints(skipped))
        except ConflictError as error:
            if not skipped:
                raise
            names = ", ".join(dict.fromkeys(text.partition("!=")[0] for text in skipped))
            raise ConflictError(
                f"No release of {names} that meets the requirements has an sdist to build.",
                "Leave out --no-binary, or give the URL or path of its source.",
            ) from error
        chosen = {
            n: parse_version(solution.files[n].version) for n in sdists if n in solution.files
        }
        lacking = [name for name, version in chosen.items() if version not in sdists[name]]
        if not lacking:
            break
        for name in lacking:
            listed = {file.version for file in catalog.index.list_files(name)} | {chosen[name]}
            skipped += [f"{name}!={version}" for version in sorted(listed - sdists[name].keys())]

    files = dict(solution.files)
    for name, version in chosen.items():
        files[name] = ChosenFile.from_index_file(sdists[name][version])
    return solution._replace(files=files)


def _list_sdists(
    name: str, query: SolverQuery, catalog: PackageCatalog
) -> dict[Version, IndexFile]:
    """Return a package's sdists by version, or raise if envbuild cannot build that package."""
    if find_owning_framework(name, catalog.matrix):
        raise BadInputError(
            f"{name} cannot be built from source, since the matrix must know its build.",
            f"Leave out --no-binary {name}.",
        )
    if name in query.wheels_only:
        raise BadInputError(
            f"{name} cannot be compiled, because the framework needs it, and source packages are "
            "built after the framework is installed.",
            f"Leave out --no-binary {name}, or build a wheel yourself and give its path.",
        )
    with reading_indexes():
        sdists = catalog.sdists_without_wheel(
            name, query.python, ignore_as_of=name in query.exempt_from_as_of, ignore_wheels=True
        )
    return {sdist.version: sdist for sdist in sdists}
