"""A package's releases between two, as far as a lock could have them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from packaging.version import Version

from envbuild.indexes.python_index import File
from envbuild.indexes.settings import Sources
from envbuild.locking.create_lock import glibc_for
from envbuild.locking.solvers.query import Query
from envbuild.locking.solvers.resolvelib_solver import Provider, runs_on
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.update.requested_changes import is_fitted
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version, within
from envbuild.model.lock import Lock
from envbuild.model.request import parse_requirement
from envbuild.util.errors import BadInputError


class Release(NamedTuple):
    version: Version
    obstacle: str | None
    """Why it plainly cannot be installed in the lock's Python."""


def releases_between(
    name: str, lock: Lock, low: Version, high: Version, sources: Sources
) -> list[Release]:
    """Oldest first, with both ends. Only an end may be a pre-release, or yanked."""
    name = parse_requirement(name).name
    framework = GLOBAL.framework_named(name)
    if framework and is_fitted(name, lock):
        found = _builds(framework, name, lock.stack.python, sources)
    elif name in ("python", "cuda"):
        known = GLOBAL.pythons if name == "python" else GLOBAL.toolkits
        found = [Release(version(release), None) for release in known]
    else:
        found = _listed(name, lock, (low, high), sources)
    return sorted(release for release in found if low <= release.version <= high)


def _builds(framework: Framework, name: str, python: str, sources: Sources) -> list[Release]:
    """``cupy-cuda12x`` means some of a framework's builds, and ``tensorflow-gpu`` all."""
    releases: dict[Version, list[Build]] = defaultdict(list)
    for build in framework.builds:
        if name in (framework.name, *framework.aliases, build.package):
            releases[version(build.version)].append(build)

    def obstacle(builds: Sequence[Build]) -> str | None:
        fitting = [build for build in builds if within(python, build.python)]
        if not fitting:
            return f"no wheel for Python {python}"
        offered = sources.vendor_allowed or any(build.index == "default" for build in fitting)
        return None if offered else "only on its vendor's index"

    return [Release(release, obstacle(builds)) for release, builds in releases.items()]


def _listed(name: str, lock: Lock, ends: Sequence[Version], sources: Sources) -> list[Release]:
    python, solver = lock.stack.python, Solver(sources, glibc_for(lock), None)
    releases: dict[Version, list[File]] = defaultdict(list)
    for file in solver.index.files(name):
        releases[file.version].append(file)
    held = {version(wheel.version) for wheel in lock.distributions if wheel.name == name}
    if not releases and not held:
        raise BadInputError(
            f"No package source has {name}.",
            "Check its spelling, or name its index with --extra-index-url.",
        )
    usable = {file.version for file in Provider(solver.legacy, Query([], [], python)).usable(name)}

    def obstacle(release: Version) -> str | None:
        if release in usable or release in held:
            return None
        limits = [file.requires_python for file in releases[release]]
        if not any(runs_on(limit, python) for limit in limits):
            return f"needs Python {limits[0]}"
        return f"no wheel for Python {python}"

    def is_ordinary(release: Version) -> bool:
        yanked = [file.yanked for file in releases[release]]
        return not release.is_prerelease and not (yanked and all(yanked))

    every = {*releases, *held}
    return [Release(v, obstacle(v)) for v in every if v in ends or is_ordinary(v)]
