"""When no release of a GPU package fits a request, find similar stacks that do fit."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.compatibility.overrides import apply_overrides, unify_framework_name
from envbuild.compatibility.package_search import PackageSearch
from envbuild.compatibility.plain_names import default_versions
from envbuild.compatibility.requested_frameworks import find_owning_framework, first_named_version
from envbuild.compatibility.requested_packages import find_tracked_package, list_needed_extras
from envbuild.compatibility.smallest_change import RequestChange
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import allows_python_series, is_in_series, parse_version
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.target import Machine


def find_package_alternatives(search: PackageSearch, machines: Sequence[Machine]) -> list[Stack]:
    """Return up to three stacks that fit the machines, to suggest in place of a refused request.

    They are, in order: the requested releases with other options (such as another CUDA), the
    nearest other releases, and the newest releases.
    """
    matrix = search.matrix
    request = apply_overrides(search.request, matrix)
    nearest: dict[str, Version | None] = {}
    for requirement in search.requirements:
        nearest[to_plain_requirement(requirement, matrix).name] = first_named_version([requirement])
    pinned = [str(to_plain_requirement(item, matrix)) for item in search.requirements]
    unpinned = []
    for requirement in map(Requirement, pinned):
        # An older release may need an extra to be of any use on a GPU.
        requirement.extras |= set(matrix.packages[requirement.name].extras[:1])
        unpinned.append(_unpin(requirement))
    frameworks = [
        text
        for text in request.requirements
        if find_owning_framework(Requirement(text).name, matrix)
    ]

    def find_first(packages: list[str], near: Mapping[str, Version | None]) -> Stack | None:
        for relaxed in _relax_request(packages, frameworks, request):
            other = PackageSearch(relaxed, vendor=search.vendor, matrix=matrix, near=near)
            best = other.find_best(machines)
            if best:
                return best.stack()
        return None

    found = [find_first(pinned, {})]
    if found[0] is None:
        found.append(find_first(unpinned, nearest))
    found.append(find_first(unpinned, dict.fromkeys(nearest)))
    stacks = []
    for stack in found:
        if stack and stack not in stacks:
            stacks.append(stack)
    return stacks


def derive_package_change(stack: Stack, request: Request, matrix: Matrix) -> RequestChange:
    """Return the flags that replace each version in a request that rules out ``stack``."""
    versions = stack.frameworks | stack.packages
    overrides = []
    request = apply_overrides(request, matrix)
    for requirement in map(Requirement, (*request.requirements, *request.constraints)):
        name = unify_framework_name(matrix.plain_name(requirement.name), matrix)
        version = versions.get(name)
        allowed = requirement.specifier & default_versions(requirement, matrix)
        if version and not allowed.contains(parse_version(version), prereleases=True):
            extras = "".join(f"[{extra}]" for extra in list_needed_extras(name, version, matrix))
            overrides.append(f"{requirement.name}{extras}=={version}")
    keeps_python = is_in_series(stack.python, request.python) and allows_python_series(
        request.requires_python or "", stack.python
    )
    keeps_cuda = stack.cuda is None or is_in_series(stack.cuda, request.cuda)
    return RequestChange(
        overrides=tuple(dict.fromkeys(overrides)),
        python=None if keeps_python else stack.python,
        cuda=None if keeps_cuda else stack.cuda,
    )


def to_plain_requirement(requirement: Requirement, matrix: Matrix) -> Requirement:
    """Return a requirement without its CUDA version: ``cudf>=25`` for ``cudf-cu13>=25``."""
    package = find_tracked_package(requirement.name, matrix)
    plain = Requirement(str(requirement))
    if package:
        plain.name = package.name
        plain.extras -= {row.extra for row in package.variants}
    return plain


def _unpin(requirement: Requirement) -> str:
    requirement.specifier = SpecifierSet()
    return str(requirement)


def _relax_request(
    packages: Sequence[str], frameworks: Sequence[str], request: Request
) -> Iterator[Request]:
    """Yield requests for these packages that keep less and less of the rest of ``request``."""
    any_release = [_unpin(Requirement(text)) for text in frameworks]
    options = structs.replace(request.without_packages(), cuda_compat=False, base=None, pins=())
    relaxed = []
    for requirements in ((*packages, *frameworks), (*packages, *any_release)):
        for kept in (options, Request(python=request.python), Request()):
            relaxed.append(structs.replace(kept, requirements=requirements))
    return iter(dict.fromkeys(relaxed))
