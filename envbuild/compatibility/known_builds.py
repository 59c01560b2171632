"""The builds that the matrix knows, each as the best stack that it gives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.compatibility.candidates import Candidate, candidates
from envbuild.compatibility.cuda_providers import supply
from envbuild.compatibility.requested_frameworks import Want
from envbuild.compatibility.rules import judge
from envbuild.compatibility.supported_targets import reach_where
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import GLOBAL, rank
from envbuild.matrix.versions import series, version
from envbuild.model.request import Request, parse_requirement
from envbuild.model.target import Machine, Target
from envbuild.util.errors import BadInputError, did_you_mean, quoted


class Listed(NamedTuple):
    framework: Framework
    build: Build
    best: Candidate
    cudas: list[str]
    """Every series with which it fits, oldest first."""

    @property
    def cudnn(self) -> str:
        """Where the release is chosen to suit the GPU, only its major is the build's own."""
        found = series(self.best.cudnn or "-")
        return f"{found.partition('.')[0]}.x" if self.best.supply.adds_cudnn else found

    def capabilities(self, request: Request) -> tuple[str, ...]:
        """Those that the build serves with some CUDA and cuDNN, and not only with the best."""

        def fits(machine: Machine) -> bool:
            return any(
                (found := supply(self.best.parts, cuda, request, [machine]))
                and (found.origin != "base" or self.best.needs_base)
                and not judge(self.best.parts, cuda, found.cudnn, [machine]).problems
                for cuda in self.cudas
            )

        return reach_where(self.cudas[0], fits).compute_capabilities


def builds(
    names: Sequence[str], request: Request, target: Target, *, vendor: bool
) -> Iterator[Listed]:
    """By framework, newest first. With no names, every framework's."""
    for want in list(map(_want, names)) or map(Want, GLOBAL.frameworks.values()):
        found: dict[int, Listed] = {}
        for candidate in candidates([want], request, target.machines, vendor=vendor):
            framework, build = candidate.parts[0]
            entry = found.setdefault(id(build), Listed(framework, build, candidate, []))
            entry.cudas.append(candidate.cuda or "0")
            entry.cudas.sort(key=version)
        yield from sorted(found.values(), key=lambda entry: rank(entry.build), reverse=True)


def _want(text: str) -> Want:
    item: Requirement = parse_requirement(text)
    if framework := GLOBAL.framework_named(item.name):
        return Want(framework, (item,))
    raise BadInputError(
        f"Unknown framework {quoted(item.name)}.", did_you_mean(item.name, GLOBAL.frameworks)
    )
