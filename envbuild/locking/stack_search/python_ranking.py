"""Rank the Python versions on which a request can be solved."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from packaging.version import Version

from envbuild.compatibility.candidates import Candidate
from envbuild.locking.solvers.catalog import supports_python
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFiles
from envbuild.matrix.versions import parse_version

# An sdist usually builds on the Pythons that are released up to about a year after it.
_SDIST_GRACE_PERIOD = datetime.timedelta(days=400)
# This Python still has nearly everything that old build scripts use.
_OLDEST_PYTHON_FOR_SDISTS = "3.10"


class PythonTrial(NamedTuple):
    """The result of solving a request on one Python version, to compare it with other versions.

    The frameworks were not pinned, only limited to releases that are not too new for the target.
    """

    python: str
    candidate: Candidate
    """The best stack for the framework releases in the solution."""
    files: ChosenFiles


class _ReleaseRank(NamedTuple):
    """Orders versions so that every final release is above every pre-release."""

    is_final: bool
    version: Version


def rank_trials(
    trials: Sequence[PythonTrial], requested: Sequence[str], resolver: DependencyResolver
) -> list[PythonTrial]:
    """Sort the solutions for different Python versions, best first.

    A solution is better if it builds fewer sdists, and then if it has newer releases of the
    packages in ``requested``. Those are the user's packages, and the earlier ones count for more.
    """
    newest_releases = _newest_releases(trials)

    def score(trial: PythonTrial) -> tuple[object, ...]:
        python = parse_version(trial.python)
        on_older_pythons = _newest_releases(t for t in trials if parse_version(t.python) < python)
        python_for_sources = parse_version(newest_python_for_sources(trial, resolver))
        minors_too_new_for_sources = max(python.minor - python_for_sources.minor, 0)
        return (
            -_count_avoidable_builds(trial, trials, resolver),
            # If an older Python got a later release, then this Python probably lacks wheels for
            # that release.
            -_count_outdated(trial, on_older_pythons, requested),
            [_release_rank(trial, name) for name in requested],
            not trial.candidate.python_warnings(trial.python),
            framework_versions(trial.candidate),
            -_count_unsupported_packages(trial, resolver),
            -minors_too_new_for_sources,
            -_count_outdated(trial, newest_releases, trial.files),
            python,
        )

    return sorted(trials, key=score, reverse=True)


def has_drawbacks(trial: PythonTrial, resolver: DependencyResolver) -> bool:
    """Return whether an older Python with the same releases could rank above this trial."""
    return bool(
        sdists_needing_other_python(trial, resolver)
        or trial.candidate.python_warnings(trial.python)
        or _count_unsupported_packages(trial, resolver)
        or parse_version(newest_python_for_sources(trial, resolver)) < parse_version(trial.python)
    )


def framework_versions(candidate: Candidate) -> list[Version]:
    """Return the versions of a stack's frameworks, in the order of the request."""
    return [parse_version(build.version) for _, build in candidate.parts]


def sdists_needing_other_python(trial: PythonTrial, resolver: DependencyResolver) -> list[str]:
    """Return the packages that ``trial`` builds from an sdist, but that suit another Python better.

    Either the release has a wheel for another Python, or it does not support the trial's Python.
    """
    catalog = resolver.catalog
    names = []
    for name, sdist in resolver.find_sdists(trial.files).items():
        if catalog.wheels_of_release(name, sdist.version):
            needs_other_python = bool(catalog.pythons_with_wheel(name, sdist.version))
        else:
            description = resolver.sdist_reader.read_sdist(sdist).description
            needs_other_python = not supports_python(description.requires_python, trial.python)
        if needs_other_python:
            names.append(name)
    return names


def newest_python_for_sources(trial: PythonTrial, resolver: DependencyResolver) -> str:
    """Estimate the newest Python on which the trial's source packages can be built.

    The estimate uses the date of the oldest package, because source packages seldom declare an
    upper bound on Python.
    """
    _, sources = resolver.split_off_stubs(trial.files)
    dates = [sdist.uploaded for sdist in resolver.find_sdists(trial.files).values()]
    dates += [source.date for source in sources.values()]
    oldest_date = min(filter(None, dates), default=None)
    if oldest_date is None:
        return trial.python
    cutoff = oldest_date + _SDIST_GRACE_PERIOD
    pythons = [row.python for row in resolver.matrix.python_rows.values() if row.released <= cutoff]
    return max([_OLDEST_PYTHON_FOR_SDISTS, *pythons], key=parse_version)


def find_outdated_packages(
    python: str, files: ChosenFiles, trials: Sequence[PythonTrial], requested: Sequence[str]
) -> list[str]:
    """List the requested packages for which a newer Python would get a newer stable release.

    Each item has the form ``name 1.0 (not 2.0)``.
    """
    on_newer_pythons = _newest_releases(
        t for t in trials if parse_version(t.python) > parse_version(python)
    )
    descriptions = []
    for name in requested:
        newest = on_newer_pythons.get(name)
        if name not in files or newest is None or not newest.is_final:
            continue
        if newest.version > parse_version(files[name].version):
            descriptions.append(f"{name} {files[name].version} (not {newest.version})")
    return descriptions


def _count_avoidable_builds(
    trial: PythonTrial, trials: Sequence[PythonTrial], resolver: DependencyResolver
) -> int:
    """Count the trial's sdists that another Python would handle better.

    An sdist counts if it does not support the trial's Python, or if another trial has a wheel of
    the same or a later release.
    """
    count = 0
    for name in sdists_needing_other_python(trial, resolver):
        release = parse_version(trial.files[name].version)
        files = [other.files[name] for other in trials if name in other.files]
        is_wheel_elsewhere = any(
            not f.is_source and parse_version(f.version) >= release for f in files
        )
        if is_wheel_elsewhere or not resolver.catalog.wheels_of_release(name, release):
            count += 1
    return count


def _count_unsupported_packages(trial: PythonTrial, resolver: DependencyResolver) -> int:
    """Count the packages whose ``Requires-Python`` excludes the trial's Python.

    uv can choose such packages because it ignores upper bounds on Python.
    """
    files, _ = resolver.split_off_stubs(trial.files)
    count = 0
    for name, file in files.items():
        listed = resolver.catalog.find_listed_file(name, file)
        if listed and not supports_python(listed.requires_python, trial.python):
            count += 1
    return count


def _release_rank(trial: PythonTrial, name: str) -> _ReleaseRank:
    file = trial.files.get(name)
    release = parse_version(file.version if file else "0")
    return _ReleaseRank(not release.is_prerelease, release)


def _newest_releases(trials: Iterable[PythonTrial]) -> dict[str, _ReleaseRank]:
    newest: dict[str, _ReleaseRank] = {}
    for trial in trials:
        for name in trial.files:
            rank = _release_rank(trial, name)
            newest[name] = max(rank, newest.get(name, rank))
    return newest


def _count_outdated(
    trial: PythonTrial, newest: Mapping[str, _ReleaseRank], names: Iterable[str]
) -> int:
    comparable = [name for name in names if name in trial.files and name in newest]
    return sum(_release_rank(trial, name) < newest[name] for name in comparable)
