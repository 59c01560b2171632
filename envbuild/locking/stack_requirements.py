"""What to ask of the solver for one candidate stack."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.device_extras import ordinary_extras
from envbuild.compatibility.requested_frameworks import companion_releases, owner
from envbuild.locking.dependency_overrides import overrides_for
from envbuild.locking.solvers.query import Query
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.request import Request, applies

# pip is there for the images that people derive from this one.
_ALWAYS = ("pip",)
# From CUDA 13 on, these would otherwise be of a later series than the libraries.
_COMPILER = ("nvidia-cuda-crt", "nvidia-cuda-nvcc", "nvidia-nvvm")


class Inputs(NamedTuple):
    framework: Query
    """The frameworks, and all that they need without saying so."""
    packages: list[str]
    named: list[str]
    """The distributions that the user asked for."""

    def query(self, *constraints: str) -> Query:
        """The user's packages come first, since uv favours the earlier of two that conflict."""
        own = self.framework
        return own._replace(
            requirements=self.packages + own.requirements,
            constraints=[*own.constraints, *constraints],
        )


def other_packages(request: Request) -> list[Requirement]:
    """The requirements that the matrix has no say in."""
    return [item for item in map(Requirement, request.requirements) if not owner(item.name)]


def follows_framework(name: str) -> bool:
    """Whether a package's release is chosen with a framework's build, as Triton's is."""
    patterns = (p for row in GLOBAL.followers if row.action == "drop" for p in row.packages.split())
    return owner(name) is not None or any(fnmatchcase(name, pattern) for pattern in patterns)


def other_names(candidate: Candidate) -> tuple[str, ...]:
    """The frameworks' other distributions, which would overwrite the chosen ones' files."""
    return tuple(
        name
        for framework, build in candidate.parts
        for name in (framework.name, *framework.aliases)
        if name != build.package
    )


def as_requested(
    candidate: Candidate, request: Request, python: str, unnamed: Collection[str] = ()
) -> Query:
    """The request as its user would give it to uv: in its own order, with no pin of envbuild's.

    The candidate only says which distribution a name such as ``cupy`` stands for. ``unnamed`` are
    the frameworks in the request that the user did not name, since other packages bring them.
    """
    pinned = inputs_for(candidate, request, python).framework
    ours = {item.name: item for item in map(Requirement, pinned.requirements)}
    builds = {framework.name: build for framework, build in candidate.parts}
    requirements = []
    for item in map(Requirement, request.requirements):
        if item.name in unnamed or not applies(item, python):
            continue
        if framework := GLOBAL.framework_named(item.name):
            item.name = builds[framework.name].package
            if not item.name:
                continue
            item.extras = ours[item.name].extras
        requirements.append(_without_variant(item))
    constraints = [_without_variant(item) for item in map(Requirement, request.constraints)]
    return Query(
        requirements,
        constraints,
        python,
        pinned.variant,
        excluded=pinned.excluded,
        undated=tuple(name for name in pinned.undated if not owner(name)),
        overrides=overrides_for(request),
    )


def _without_variant(item: Requirement) -> str:
    """``+cu126`` names a build of a framework, which only a chosen stack can pin."""
    if owner(item.name):
        item.specifier = SpecifierSet(",".join(str(c).partition("+")[0] for c in item.specifier))
    return str(item)


def inputs_for(
    candidate: Candidate, request: Request, python: str, preferred: Mapping[str, str] | None = None
) -> Inputs:
    """Pin the candidate exactly. A companion gets its ``preferred`` release if that goes with it.

    ``===`` keeps out local versions: ``==2.7.1`` would take a ``2.7.1+cpu`` in a wheel folder.
    """
    asked = [item for item in map(Requirement, request.requirements) if applies(item, python)]
    limits = [item for item in map(Requirement, request.constraints) if applies(item, python)]
    others = [item for item in asked if not owner(item.name)]
    own, packages, named = list(_ALWAYS), [str(item) for item in others], []
    constraints = [str(item) for item in limits if not GLOBAL.framework_named(item.name)]
    for framework, build in candidate.parts:
        mine = [item for item in asked if owner(item.name) is framework]
        local = f"+{build.variant}" if build.index == "vendor" else ""
        given = (e for item in mine if item.name not in build.companions for e in item.extras)
        extras = ordinary_extras(set(given)) | {build.extra or ""}
        suffix = f"[{','.join(sorted(extras - {''}))}]" if any(extras) else ""
        if build.package:
            own.append(f"{build.package}{suffix}==={build.version}{local}")
            named.append(build.package)
        own += [*framework.requires, *build.requires]
        constraints += build.caps
        for name in build.companions:
            # A vendor's index may hold only the release that came out with the framework.
            releases = companion_releases(build, name, mine + limits) or build.companions[name]
            release = releases[-1 if local or request.as_of else 0]
            if preferred and not local and preferred.get(name) in releases:
                release = preferred[name]
            constraints.append(f"{name}==={build.companion_version(name, release)}")
            if any(item.name == name for item in mine):
                own_extras = {e for item in mine if item.name == name for e in item.extras}
                listed = ",".join(sorted(ordinary_extras(own_extras)))
                packages.append(f"{name}[{listed}]" if listed else name)
                named.append(name)
    libraries, undated = _libraries(candidate)
    if version(candidate.cuda or "0").major >= 13 and candidate.supply.origin == "wheels":
        constraints += [f"{name}=={candidate.cuda}.*" for name in _COMPILER]
    # What envbuild adds of its own accord may be younger than the stack that it serves.
    undated += [*_ALWAYS, *(Requirement(r).name for _, b in candidate.parts for r in b.requires)]
    undated += [build.package for _, build in candidate.parts if build.index == "vendor"]
    undated += [name for _, b in candidate.parts if b.index == "vendor" for name in b.companions]
    variant = next((b.variant for _, b in candidate.parts if b.index == "vendor"), None)
    query = Query(
        own + libraries, constraints, python, variant, other_names(candidate), (*undated,)
    )
    query = query._replace(overrides=overrides_for(request, constraints + own))
    return Inputs(query, packages, named + [item.name for item in others])


def _libraries(candidate: Candidate) -> tuple[list[str], list[str]]:
    """NVIDIA's wheels for the frameworks that bring none, and the names of all that this adds."""
    if candidate.supply.origin != "wheels":
        return [], []
    cuda = version(candidate.cuda or "0")
    needs = (p.framework.toolkit.items() for p in candidate.parts if not p.brings_cuda)
    wanted = dict(item for items in needs for item in items)
    suffix = f"-cu{cuda.major}" if cuda.major < 13 else ""
    names = [f"{wheel}{suffix}" for wheel in wanted.values()]
    # Another framework pins these, and not always to one release of the toolkit.
    shared = any(part.shares_cuda for part in candidate.parts)
    found = [*names] if shared else [f"cuda-toolkit[{','.join(wanted)}]=={cuda}.*"]
    cudnn = f"nvidia-cudnn-cu{cuda.major}"
    if candidate.supply.adds_cudnn:
        # Up to the release chosen, since an index may lack the very one.
        chosen = version(candidate.cudnn or "0")
        found.append(f"{cudnn}>={chosen.major}.{chosen.minor},<={chosen}")
    return found, [*names, cudnn, "cuda-toolkit", f"nvidia-nvjitlink{suffix}"]
