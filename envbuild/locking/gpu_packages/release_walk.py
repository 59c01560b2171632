"""Find the nearest release of one package that runs on the target, by reading a few wheels."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.indexes.python_index import IndexFile
from envbuild.locking.gpu_packages.package_judge import JudgedPackage, PackageJudge
from envbuild.locking.solvers.catalog import PackageCatalog
from envbuild.locking.solvers.interface import reading_indexes

# Releases are read one by one up to these limits. After that, the steps double.
_MAX_SINGLE_STEPS = 5
_MAX_SINGLE_STEP_BYTES = 100e6


class Walk(NamedTuple):
    """The result of going through a package's releases, away from one that does not run."""

    found: Version | None
    """The first release that runs, if any does."""
    last_rejected: JudgedPackage | None
    """The release before it, if that was read."""


def list_releases(
    name: str, allowed: SpecifierSet, python: str | None, catalog: PackageCatalog
) -> list[IndexFile]:
    """Return a file of each allowed release that an image could install, newest first.

    It is the best wheel for ``python`` if there is one, or else for another Python, or an sdist.
    """
    with reading_indexes():
        files = catalog.index.list_files(name)
    pythons = [each for each in (python, *reversed(catalog.matrix.pythons)) if each]

    def preference(file: IndexFile) -> tuple[int, int]:
        for position, each in enumerate(pythons):
            if catalog.is_wheel_for(file, each):
                return -position, catalog.wheel_rank(file, each)
        return -len(pythons), 0

    usable = [
        file
        for file in files
        if not file.yanked and catalog.is_released_by_as_of(file)
        if not file.tags or any(catalog.is_wheel_for(file, each) for each in pythons)
    ]
    best = {file.version: file for file in sorted(usable, key=preference)}
    return [best[version] for version in sorted(allowed.filter(best), reverse=True)]


def walk_releases(
    name: str, files: Sequence[IndexFile], judge: PackageJudge, report: Callable[[str], None]
) -> Walk:
    """Find the first of ``files`` that has kernels and runs on the target.

    Reading a wheel costs megabytes, so a long list is searched in growing steps and then bisected.
    A package drops or gains a GPU once, so that seldom misses a release.
    """
    files = [file for file in files if file.tags and not judge.judge_by_matrix(name, file).problems]
    judged: dict[int, JudgedPackage] = {}

    def is_rejected(position: int) -> bool:
        report(f"reading the kernels of {name} {files[position].version}")
        judged[position] = judge.judge_files({name: files[position]})[name]
        return bool(judged[position].verdict.problems)

    rejected = -1
    for accepted in _list_positions(files):
        if not is_rejected(accepted):
            break
        rejected = accepted
    else:
        return Walk(None, judged.get(rejected))
    while accepted - rejected > 1:
        middle = (accepted + rejected) // 2
        if is_rejected(middle):
            rejected = middle
        else:
            accepted = middle
    # A release from before the package had GPU code passes every check, but is no substitute.
    found = files[accepted].version if may_have_kernels(judged[accepted]) else None
    return Walk(found, judged.get(rejected))


def may_have_kernels(package: JudgedPackage) -> bool:
    """Return whether a release's wheel has kernels, or has parts that were not read."""
    scan = package.scan
    return scan is not None and bool(scan.binaries or scan.unread)


def _list_positions(files: Sequence[IndexFile]) -> Iterator[int]:
    position = 0
    bytes_read = 0
    while position < len(files) - 1:
        yield position
        # Refusing a wheel can take all of its kernels.
        bytes_read += files[position].size or 0
        is_cheap = position < _MAX_SINGLE_STEPS and bytes_read < _MAX_SINGLE_STEP_BYTES
        position = position + 1 if is_cheap else position * 2 + 1
    if files:
        yield len(files) - 1
