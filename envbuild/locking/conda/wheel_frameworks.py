"""Plan an environment whose frameworks are wheels, while its other packages come from conda."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.conda_frameworks import find_conda_framework, framework_requirement
from envbuild.compatibility.overrides import apply_overrides
from envbuild.compatibility.resolver import StackFinder, list_candidates, require_buildable
from envbuild.locking.conda.conda_request import Change, CondaRequest
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, version_series
from envbuild.model.conda_spec import CondaSpec
from envbuild.model.request import Request
from envbuild.model.target import Target

_MAX_STACKS = 300
_OTHER_COMPANION = "The wheels of these that go with the framework have another patch number"


class WheelFrameworkPlan(NamedTuple):
    """The request for pip with the frameworks added, and what conda's solver has to know of it."""

    request: Request
    stacks: list[Candidate]
    """The stacks that fit the target, best first."""
    changes: list[Change]

    def list_stand_ins(self, matrix: Matrix) -> tuple[tuple[str, tuple[str, ...]], ...]:
        """Return each framework's and companion's conda name, with the releases it may have."""
        stand_ins = []
        for row in matrix.conda_frameworks:
            framework = find_conda_framework(row.name, matrix)
            if framework is None or row.role == "part":
                continue
            parts = [part for stack in self.stacks for part in stack.parts]
            builds = [part.build for part in parts if part.framework is framework]
            releases: set[str] = set()
            for build in builds or framework.builds:
                is_companion = row.distribution in framework.companions
                releases.update(
                    build.companions.get(row.distribution, ()) if is_companion else [build.version]
                )
            stand_ins.append((row.name, tuple(sorted(releases, key=parse_version))))
        return tuple(stand_ins)


class WheelFrameworkPlanner(NamedTuple):
    """Moves a request's conda frameworks to pip."""

    conda: CondaRequest
    target: Target
    vendor: bool
    matrix: Matrix

    def list_plans(self, request: Request, specs: Iterable[CondaSpec]) -> list[WheelFrameworkPlan]:
        """Return the plans to try: with the CUDA version that the files pin, and then without.

        The second is left out if it could not do better.

        Raise ``IncompatibleError`` if no wheel of the frameworks ``specs`` fits the target.
        """
        moved, changes = self._move_frameworks(request, list(specs))
        require_buildable(moved, self.target, vendor=self.vendor, matrix=self.matrix)
        cudnn = self.conda.cuda_packages.get("cudnn")
        cudnn_series = version_series(cudnn.series) if cudnn and cudnn.series else None
        with_cuda = structs.replace(moved, cuda=moved.cuda or self.conda.cuda)
        with_cudnn = structs.replace(with_cuda, cudnn=moved.cudnn or cudnn_series)
        plans = []
        for variant in dict.fromkeys([with_cudnn, with_cuda, moved]):
            if self.find_best(variant):
                stacks = list_candidates(
                    variant, self.target, vendor=self.vendor, matrix=self.matrix
                )
                plans.append(
                    WheelFrameworkPlan(variant, list(islice(stacks, _MAX_STACKS)), changes)
                )
        first, last = plans[0], plans[-1]
        best = first.stacks[0]
        has_same_releases = best.stack().frameworks == last.stacks[0].stack().frameworks
        if first is last or (best.parts and has_same_releases and not best.from_vendor):
            return [first]
        return [first, last]

    def find_releases(self, request: Request, specs: Iterable[CondaSpec]) -> dict[str, str]:
        """Return the release that each framework would have as a wheel, if any stack fits."""
        best = self.find_best(self._move_frameworks(request, list(specs))[0])
        return best.stack().frameworks if best else {}

    def find_best(self, request: Request, *, any_machine: bool = False) -> Candidate | None:
        """Return the best stack of wheels for a request, or None if there is none."""
        finder = StackFinder(request, vendor=self.vendor, matrix=self.matrix)
        return finder.find_best(() if any_machine else self.target.machines)

    def _move_frameworks(
        self, request: Request, specs: list[CondaSpec]
    ) -> tuple[Request, list[Change]]:
        moved = self._with_requirements(request, specs)
        if self.find_best(moved, any_machine=True):
            return moved, []
        # A companion's wheel may have another number than conda's package for the same framework
        # release. That of torchvision 0.15.0 is 0.15.1.
        loosened = []
        changes = []
        for spec in specs:
            row = self.matrix.find_conda_framework_package(spec.name)
            framework = find_conda_framework(spec.name, self.matrix)
            if spec.series and row and framework and row.distribution in framework.companions:
                changes.append((_OTHER_COMPANION, spec.without_build().label))
                spec = CondaSpec(spec.name, f"{spec.series}.*")
            loosened.append(spec)
        without_companions = self._with_requirements(request, loosened)
        if self.find_best(without_companions, any_machine=True):
            return without_companions, changes
        return moved, []

    def _with_requirements(self, request: Request, specs: Iterable[CondaSpec]) -> Request:
        added = [framework_requirement(spec, self.matrix) for spec in specs]
        extended = structs.replace(request, requirements=(*added, *request.requirements))
        return apply_overrides(
            limit_pythons(extended, self.conda.pythons, self.matrix), self.matrix
        )


def limit_pythons(request: Request, pythons: Iterable[str], matrix: Matrix) -> Request:
    """Return the request with every Python series but these excluded."""
    allowed = set(pythons)
    excluded = ",".join(f"!={python}.*" for python in matrix.pythons if python not in allowed)
    return structs.replace(request, requires_python=excluded or None)
