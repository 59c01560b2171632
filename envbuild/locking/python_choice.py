"""Choosing the Python on which the user's packages solve best."""

import datetime
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.compatibility.candidates import Candidate
from envbuild.locking.solvers.query import Found
from envbuild.locking.solvers.resolvelib_solver import runs_on
from envbuild.locking.solvers.solver import Solver
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version

# An sdist that works on the Python of its day mostly works on the next one too.
_GRACE = datetime.timedelta(days=400)
# This one still has nearly all that old build scripts use.
_OLD_ENOUGH = "3.10"


class Trial(NamedTuple):
    """uv's solution on one Python, with no framework newer than the target allows."""

    python: str
    candidate: Candidate
    """The best stack for the releases of the frameworks in the solution."""
    solved: dict[str, Found]


def best_first(trials: Sequence[Trial], named: Sequence[str], solver: Solver) -> list[Trial]:
    """Order the trials by what their Python costs. ``named`` are the user's own packages."""
    every_package = {name for trial in trials for name in trial.solved}
    newest = _newest_versions(trials)

    def rank(trial: Trial) -> tuple[object, ...]:
        on_older = _newest_versions(
            [t for t in trials if version(t.python) < version(trial.python)]
        )
        return (
            -_count_avoidable_builds(trial, trials, solver),
            # Where an older Python gets a later release, uv went back for want of wheels.
            -_count_behind(trial, on_older, named),
            [_version_in(trial, name) for name in named],
            not trial.candidate.python_warnings(trial.python),
            [version(build.version) for _, build in trial.candidate.parts],
            -_count_past_upper_bound(trial, solver),
            -max(version(trial.python).minor - version(python_for_sdists(trial, solver)).minor, 0),
            -_count_behind(trial, newest, list(every_package)),
            version(trial.python),
        )

    return sorted(trials, key=rank, reverse=True)


def needing_other_python(trial: Trial, solver: Solver) -> list[str]:
    """Return the sdists that have a wheel on another Python, or cannot be built on this one."""
    names = []
    for name, sdist in solver.sdists_in(trial.solved).items():
        if solver.sdists.wheels_of(name, sdist.version):
            if solver.sdists.pythons_with_wheel(name, sdist.version):
                names.append(name)
        elif not runs_on(solver.sdists.source(sdist).description.python, trial.python):
            names.append(name)
    return names


def has_later_release_on(
    pythons: Sequence[str], trial: Trial, packages: Sequence[Requirement], solver: Solver
) -> bool:
    """Whether the latest release of one of these packages has wheels only for ``pythons``."""
    for item in packages:
        if item.url or item.name not in trial.solved:
            continue
        listed = {file.version for file in solver.index.files(item.name) if not file.yanked}
        latest = max(item.specifier.filter(listed), default=None)
        if latest and latest > version(trial.solved[item.name].version):
            with_wheel = solver.sdists.pythons_with_wheel(item.name, latest)
            if with_wheel and set(with_wheel) <= set(pythons):
                return True
    return False


def python_for_sdists(trial: Trial, solver: Solver) -> str:
    """Choose a Python for sources by their dates, since they seldom declare an upper bound."""
    days = [sdist.uploaded for sdist in solver.sdists_in(trial.solved).values()]
    for found in trial.solved.values():
        if source := solver.source_of(found.url):
            days.append(source.day)
    oldest = min(filter(None, days), default=None)
    if oldest is None:
        return trial.python
    known = [row.python for row in GLOBAL.python_rows.values() if row.released <= oldest + _GRACE]
    return max([_OLD_ENOUGH, *known], key=version)


def _count_avoidable_builds(trial: Trial, trials: Sequence[Trial], solver: Solver) -> int:
    """Count the sdists that cannot be built on this Python, or that another trial has as wheels.

    A trial that only does without the package, by going back to an old release, is no better.
    """
    count = 0
    for name in needing_other_python(trial, solver):
        release = version(trial.solved[name].version)
        elsewhere = [other.solved[name] for other in trials if name in other.solved]
        has_wheel = any(not f.is_source and version(f.version) >= release for f in elsewhere)
        if has_wheel or not solver.sdists.wheels_of(name, release):
            count += 1
    return count


def later_releases_elsewhere(
    python: str, solved: Mapping[str, Found], trials: Sequence[Trial], named: Sequence[str]
) -> list[str]:
    """Describe each named package that would be at a later release on a newer Python."""
    newest = _newest_versions([t for t in trials if version(t.python) > version(python)])
    behind = []
    for name in named:
        if name in solved and name in newest:
            is_final, release = newest[name]
            if is_final and release > version(solved[name].version):
                behind.append(f"{name} {solved[name].version} (not {release})")
    return behind


def _count_past_upper_bound(trial: Trial, solver: Solver) -> int:
    """uv ignores the upper bound of ``requires-python``. The package's authors meant it."""
    count = 0
    for name, found in trial.solved.items():
        file = None if solver.source_of(found.url) else solver.sdists.file_of(name, found)
        if file and not runs_on(file.requires_python, trial.python):
            count += 1
    return count


def _version_in(trial: Trial, name: str) -> tuple[bool, Version]:
    """A package's version, in a form that puts any final release above any pre-release."""
    found = trial.solved.get(name)
    release = version(found.version if found else "0")
    return not release.is_prerelease, release


def _newest_versions(trials: Sequence[Trial]) -> dict[str, tuple[bool, Version]]:
    newest: dict[str, tuple[bool, Version]] = {}
    for trial in trials:
        for name in trial.solved:
            release = _version_in(trial, name)
            newest[name] = max(release, newest.get(name, release))
    return newest


def _count_behind(
    trial: Trial, newest: Mapping[str, tuple[bool, Version]], names: Sequence[str]
) -> int:
    shared = [name for name in names if name in trial.solved and name in newest]
    return sum(_version_in(trial, name) < newest[name] for name in shared)
