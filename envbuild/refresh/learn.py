"""All that an index offers beyond a matrix."""

import datetime
from collections.abc import Sequence
from typing import NamedTuple

from envbuild.indexes.python_index import PackageIndexes
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import Additions, Matrix, Overlay, paired, rank
from envbuild.refresh.companions import pairings
from envbuild.refresh.cudnn import new_cudnn
from envbuild.refresh.new_releases import fresh, maintained, releases
from envbuild.refresh.rows import Survey
from envbuild.refresh.wheel_members import NoRowError, Wheels
from envbuild.refresh.wheel_readers import READERS
from envbuild.util.errors import BadInputError, did_you_mean, quoted
from envbuild.util.progress import SILENT, Progress


class Learnt(NamedTuple):
    rows: Overlay
    """It has an entry, if only an empty one, for each framework that the index offers."""
    notes: list[str]
    downloaded: int
    """Bytes received, the index's listings included."""
    wheel_size: int
    """Bytes in the wheels that were read from."""


def frameworks_named(names: Sequence[str], matrix: Matrix) -> list[Framework]:
    """The frameworks to refresh: these, or all whose wheels can be read."""
    readable = [name for name in READERS if name in matrix.frameworks]
    found = {}
    for name in names or readable:
        framework = matrix.framework_named(name.lower().replace("_", "-"))
        if not framework:
            raise BadInputError(f"Unknown framework {quoted(name)}.", did_you_mean(name, readable))
        if framework.name not in readable:
            raise BadInputError(
                f"New releases of {framework.name} cannot be learnt from wheels.",
                f"Those of {', '.join(readable)} can.",
            )
        found[framework.name] = framework
    return list(found.values())


def learn(
    frameworks: Sequence[Framework],
    matrix: Matrix,
    index: PackageIndexes,
    progress: Progress = SILENT,
) -> Learnt:
    """Rows for the frameworks' new releases, and for cuDNN's. It writes nothing."""
    wheels, found, notes = Wheels(index), {}, []
    for framework in frameworks:
        progress.step(f"Looking for new releases of {framework.name}")
        if any(releases(index, package) for package in _lines(framework)):
            survey = Survey(matrix, wheels, _default_builds(framework))
            found[framework.name] = _additions(framework, survey, progress)
            notes += survey.notes
        else:
            notes.append(f"The index has no wheels of {framework.name}.")
    progress.step("Looking for new releases of cuDNN")
    rows = Overlay(1, found, tuple(new_cudnn(matrix, wheels)))
    return Learnt(rows, list(dict.fromkeys(notes)), index.web.received, sum(wheels.sizes.values()))


def _default_builds(framework: Framework) -> list[Build]:
    return [build for build in framework.builds if build.index == "default"]


def _lines(framework: Framework) -> dict[str, dict[str, datetime.date]]:
    return maintained((b.package, b.version, b.released) for b in _default_builds(framework))


def _additions(framework: Framework, survey: Survey, progress: Progress) -> Additions:
    known = list(survey.builds)
    for package, dated in _lines(framework).items():
        for release in fresh(releases(survey.wheels.index, package), dated):
            progress.detail(str(release))
            try:
                survey.builds += list(READERS[framework.name](release, survey))
            except NoRowError as error:
                survey.notes.append(f"{release} is left out: {error}.")
    new = sorted(survey.builds[len(known) :], key=rank, reverse=True)
    pairs = list(pairings(survey, known, new)) if framework.name == "torch" else []
    amended = (pair for pair in pairs if all(pair.version != build.version for build in new))
    return Additions(tuple(paired(build, pairs) for build in new), tuple(amended))
