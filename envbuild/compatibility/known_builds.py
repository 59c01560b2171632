"""List the framework builds that envbuild knows, for ``envbuild list``."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envbuild.compatibility.candidates import Candidate, find_candidates
from envbuild.compatibility.cuda_providers import choose_cuda_provider
from envbuild.compatibility.requested_frameworks import RequestedFramework
from envbuild.compatibility.rules import judge_stack
from envbuild.compatibility.stack_query import StackQuery
from envbuild.compatibility.supported_targets import collect_supported_targets
from envbuild.matrix.schema import Build, Framework, build_sort_key
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, version_series
from envbuild.model.request import Request
from envbuild.model.requirement import parse_requirement
from envbuild.model.target import Machine, Target
from envbuild.util.errors import BadInputError, did_you_mean, quoted


class KnownBuild(NamedTuple):
    """One build of a framework, as ``envbuild list`` shows it."""

    framework: Framework
    build: Build
    best: Candidate
    cudas: list[str]
    """Every CUDA series on which the build satisfies the request and the target, oldest first."""

    @property
    def cudnn(self) -> str:
        """The cuDNN version to display, such as ``9.5``, or ``-`` if the build uses none.

        If the build does not install cuDNN itself, envbuild chooses a release to suit the GPU. Only
        the major version is then shown, as in ``9.x``.
        """
        series = version_series(self.best.cudnn or "-")
        if self.best.provider.adds_cudnn:
            return f"{series.partition('.')[0]}.x"
        return series

    def supported_capabilities(self, request: Request, matrix: Matrix) -> tuple[str, ...]:
        """Return the compute capabilities that the build runs on with any of its CUDA series."""
        parts = self.best.parts

        def fits_machine(machine: Machine) -> bool:
            for cuda in self.cudas:
                provider = choose_cuda_provider(parts, cuda, request, [machine], matrix)
                if provider is None or (provider.origin == "base" and not self.best.needs_base):
                    continue
                if not judge_stack(parts, cuda, provider.cudnn, [machine], matrix).problems:
                    return True
            return False

        return collect_supported_targets(self.cudas[0], fits_machine, matrix).compute_capabilities


def list_known_builds(
    names: Sequence[str], request: Request, target: Target, *, vendor: bool, matrix: Matrix
) -> Iterator[KnownBuild]:
    """Yield the builds that fit the request and the target, by framework and newest first.

    ``names`` selects the frameworks, as in ``["torch>=2"]``. If it is empty, all are listed.
    ``vendor`` says whether to include builds that are only on a vendor's index, such as PyTorch's.
    """
    if names:
        frameworks = [_parse_framework(name, matrix) for name in names]
    else:
        frameworks = [RequestedFramework(framework) for framework in matrix.frameworks.values()]
    for requested in frameworks:
        query = StackQuery(
            (requested,), request.without_packages(), target.machines, vendor, matrix
        )
        # The key is an id because a Build has no hash.
        known: dict[int, KnownBuild] = {}
        for candidate in find_candidates(query):
            framework, build = candidate.parts[0]
            entry = known.setdefault(id(build), KnownBuild(framework, build, candidate, []))
            entry.cudas.append(candidate.cuda or "0")
            entry.cudas.sort(key=parse_version)
        yield from sorted(
            known.values(), key=lambda entry: build_sort_key(entry.build), reverse=True
        )


def _parse_framework(text: str, matrix: Matrix) -> RequestedFramework:
    requirement = parse_requirement(text)
    framework = matrix.framework_named(requirement.name)
    if framework is None:
        hint = did_you_mean(requirement.name, [*matrix.frameworks, *matrix.packages])
        raise BadInputError(f"Unknown framework or GPU package {quoted(requirement.name)}.", hint)
    return RequestedFramework(framework, (requirement,))
