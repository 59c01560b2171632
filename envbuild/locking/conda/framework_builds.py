"""List the conda builds of a request's frameworks that are worth trying, best first."""

import datetime
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from rattler import Version

from envbuild.compatibility.conda_frameworks import find_conda_framework
from envbuild.indexes.conda_solver import CondaRecord
from envbuild.locking.conda.cuda_fit import CUDA_TAG, CudaFit, cuda_of_build
from envbuild.locking.conda.listing import PackageListing, matches_build
from envbuild.matrix.schema import CondaFrameworkPackage, Framework
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version
from envbuild.model.conda_package import CondaPackage
from envbuild.model.conda_spec import CondaSpec

# To satisfy the other packages, conda's solver goes back to any release, however old. A build that
# is this much older than the newest one is used only if no newer wheel can be used either.
_MAX_AGE = datetime.timedelta(days=2 * 365)
_MAX_COMBINATIONS = 24


class FrameworkBuild(NamedTuple):
    """One release of a conda framework, for one CUDA version."""

    framework: Framework
    spec: CondaSpec
    """The user's spec, without its build string if that allows no build that fits."""
    constraint: CondaSpec
    """The constraint that selects this release and CUDA version."""


class FrameworkBuilds:
    """Finds the CUDA builds of frameworks that the channels have and that fit a target."""

    def __init__(
        self,
        listing: PackageListing,
        fit: CudaFit,
        previous: Sequence[CondaPackage],
        matrix: Matrix,
    ) -> None:
        self._listing = listing
        self._fit = fit
        self._previous_files = {package.file for package in previous}
        self._matrix = matrix

    def list_combinations(
        self, specs: dict[str, CondaSpec], series: Sequence[str], wheel_releases: dict[str, str]
    ) -> Iterator[tuple[FrameworkBuild, ...]]:
        """Yield one build for each framework in ``specs``, for one of these CUDA series.

        ``wheel_releases`` are the releases that the frameworks would have as wheels.
        """
        frameworks = {}
        for name in specs:
            framework = find_conda_framework(name, self._matrix)
            assert framework
            frameworks[framework.name] = framework
        choices = []
        for framework in frameworks.values():
            row = self._find_kernels_row(framework)
            if row is None:
                return iter(())
            spec = specs.get(row.name, CondaSpec(row.name))
            wheel = wheel_releases.get(framework.name, "0")
            choices.append(self._list_builds(framework, row, spec, series, wheel))
        return islice(product(*choices), _MAX_COMBINATIONS)

    def cuda_spec_of_companion(self, spec: CondaSpec, *, keep_build: bool) -> CondaSpec:
        """Return a spec for the CUDA builds of a companion package, such as torchvision."""
        row = self._matrix.find_conda_framework_package(spec.name)
        assert row
        records = self._listing.find_records(spec) if keep_build and spec.build else []
        if records and all(matches_build(record.build, row.cuda_builds) for record in records):
            return spec
        return spec.without_build()._replace(build=row.cuda_builds)

    def _find_kernels_row(self, framework: Framework) -> CondaFrameworkPackage | None:
        for row in self._matrix.conda_frameworks:
            if row.role == "kernels" and find_conda_framework(row.name, self._matrix) is framework:
                return row
        return None

    def _list_builds(
        self,
        framework: Framework,
        row: CondaFrameworkPackage,
        spec: CondaSpec,
        series: Sequence[str],
        wheel_release: str,
    ) -> list[FrameworkBuild]:
        builds: dict[tuple[CondaSpec, CondaSpec], FrameworkBuild] = {}
        for allowed in dict.fromkeys([spec, spec.without_build()]):
            records = [
                record
                for record in self._listing.find_records(allowed)
                if matches_build(record.build, row.cuda_builds)
            ]
            for record in self._rank_fitting(framework, records, series, wheel_release):
                tag = CUDA_TAG.search(record.build)
                pattern = f"*{tag[0]}*" if tag else row.cuda_builds
                constraint = CondaSpec(row.name, f"=={record.version}", pattern)
                builds[allowed, constraint] = FrameworkBuild(framework, allowed, constraint)
        return list(builds.values())

    def _rank_fitting(
        self,
        framework: Framework,
        records: list[CondaRecord],
        series: Sequence[str],
        wheel_release: str,
    ) -> list[CondaRecord]:
        """Return the records that fit the target and are not ancient, best first."""
        fits: dict[tuple[str, str | None], bool] = {}
        for record in records:
            key = (record.version, cuda_of_build(record.build))
            if key not in fits:
                fits[key] = self._fits(framework, record, series)
        fitting = [r for r in records if fits[r.version, cuda_of_build(r.build)]]

        def preference(record: CondaRecord) -> tuple[object, ...]:
            cuda = cuda_of_build(record.build)
            return (
                record.file in self._previous_files,
                Version(record.version),
                cuda in self._fit.fully_supported,
                parse_version(cuda or "0"),
            )

        newest = max((record.date for record in fitting if record.date), default=None)
        recent = [
            record
            for record in fitting
            if not (newest and record.date and newest - record.date > _MAX_AGE)
            or Version(record.version) >= Version(wheel_release)
            or record.file in self._previous_files
        ]
        return sorted(recent, key=preference, reverse=True)

    def _fits(self, framework: Framework, record: CondaRecord, series: Sequence[str]) -> bool:
        built_with = cuda_of_build(record.build)
        for cuda in series:
            # A build runs with the libraries of a later series of the same major version.
            if built_with and not (
                parse_version(built_with) <= parse_version(cuda)
                and parse_version(built_with).major == parse_version(cuda).major
            ):
                continue
            if not self._fit.judge_build(framework, record, cuda).problems:
                return True
        return False
