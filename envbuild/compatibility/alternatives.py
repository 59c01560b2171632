"""When no stack fits a request, find similar stacks that do fit, to suggest instead."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from packaging.version import Version

from envbuild.compatibility.candidates import Candidate, find_top_candidates
from envbuild.compatibility.requested_frameworks import RequestedFramework, first_named_version
from envbuild.compatibility.stack_query import StackQuery
from envbuild.matrix.versions import parse_version, version_series
from envbuild.model.request import Request
from envbuild.model.stack import Stack


def find_alternatives(query: StackQuery) -> list[Stack]:
    """Return up to three stacks that fit the machines, to suggest in place of a refused request.

    They are, in order: the requested framework release with other options (such as another CUDA),
    the nearest other release, and the newest release.
    """
    query = query.with_options(cuda_compat=False)
    same_release = _find_same_release(query)
    other_releases = _find_other_releases(query)
    newest = next(other_releases, None)

    nearest = None
    if newest and query.frameworks:
        requested = query.frameworks[0]
        requested_version = first_named_version(requested.own_requirements)
        if requested_version:
            releases = {build.version for build in requested.framework.builds}
            order = sort_by_nearness(releases, requested_version)
            if same_release:
                # That release is suggested already, so it goes last.
                suggested = same_release.parts[0].build.version
                order.remove(suggested)
                order.append(suggested)
            nearest = min(
                [newest, *other_releases],
                key=lambda candidate: order.index(candidate.parts[0].build.version),
            )

    stacks = []
    for candidate in (same_release, nearest, newest):
        if candidate and candidate.stack() not in stacks:
            stacks.append(candidate.stack())
    return stacks


def find_earliest_candidate(query: StackQuery) -> Candidate | None:
    """Return the stack that becomes possible first as the ``--as-of`` date is moved later.

    Return None if no stack fits at any date, or if the query has no framework.
    """
    if not query.frameworks:
        return None
    undated = next(_find_buildable(query.with_options(as_of=None)), None)
    if undated is None:
        return None
    as_of = query.request.as_of
    release_days = {
        build.released for requested in query.frameworks for build in requested.framework.builds
    }
    for day in sorted(release_days):
        if as_of and day <= as_of:
            continue
        candidate = next(_find_buildable(query.with_options(as_of=day)), None)
        if candidate:
            return candidate
    return undated


def list_available_series(option: str, query: StackQuery) -> list[str]:
    """Return the Python, CUDA or cuDNN versions of the stacks that satisfy a query, oldest first.

    ``option`` says which to list: "python", "cuda" or "cudnn". Each version is a series, such as
    ``12.6``.
    """
    queries = [query]
    if option == "cudnn":
        # An optional cuDNN appears only in the stacks that ask for one.
        majors = {parse_version(release.cudnn).major for release in query.matrix.cudnn}
        queries = [query.with_options(cudnn=str(major)) for major in majors]
    versions: set[str | None] = set()
    for each_query in queries:
        for candidate in find_top_candidates(each_query):
            if option == "python":
                versions.update(candidate.pythons)
            else:
                versions.add(getattr(candidate, option))
    # A version such as "8" only says that the user's base image must have some cuDNN 8. It is not a
    # series, so it is left out.
    series = {version_series(version) for version in versions if version and "." in version}
    return sorted(series, key=parse_version)


def sort_by_nearness(releases: Iterable[str], requested: Version | None) -> list[str]:
    """Sort releases by how near they are to ``requested``, alternating between older and newer.

    For 2.5, the order is 2.5, 2.6, 2.4, 2.7, 2.3. If ``requested`` is None, sort newest first.
    """
    newest_first = sorted(releases, key=parse_version, reverse=True)
    if requested is None:
        return newest_first
    older = [release for release in newest_first if parse_version(release) <= requested]
    newer = [release for release in reversed(newest_first) if parse_version(release) > requested]
    alternating = []
    for distance in range(len(newest_first)):
        alternating += older[distance : distance + 1] + newer[distance : distance + 1]
    return alternating


def _find_same_release(query: StackQuery) -> Candidate | None:
    """Find a stack that keeps the requested framework versions, but changes other options.

    The options that may change include ``--cuda``, ``--python`` and ``--as-of``. Return None if no
    such change helps.
    """
    if query.request.as_of:
        earliest = find_earliest_candidate(query)
        if earliest:
            return earliest
    for relaxed in _relax_options(query.with_options(as_of=None)):
        candidate = next(_find_buildable(relaxed), None)
        if candidate:
            return candidate
    return None


def _relax_options(query: StackQuery) -> Iterator[StackQuery]:
    """Yield versions of the query with looser options, starting with the query unchanged.

    Next, ``--cuda`` or ``--python`` is changed to the nearest version that fits. Then options are
    removed, until none is left.
    """
    yield query
    python, cuda = query.request.python, query.request.cuda
    for option, value in (("cuda", cuda), ("python", python)):
        if not value:
            continue
        available = list_available_series(option, query.with_options(**{option: None}))
        if available:
            nearest = sort_by_nearness(available, parse_version(value))[0]
            yield query.with_options(**{option: nearest})
    yield query._replace(request=Request(python=python, cuda=cuda))
    yield query._replace(request=Request(python=python))
    yield query._replace(request=Request(cuda=cuda))
    yield query._replace(request=Request())


def _find_other_releases(query: StackQuery) -> Iterator[Candidate]:
    """Yield the stacks that fit if the user's framework versions are ignored, best first.

    The search first keeps the requested Python version and the user's requirements on other
    packages, such as ``numpy>=2``. If that finds no stack, it ignores those too.
    """
    any_release = tuple(requested._replace(requirements=()) for requested in query.frameworks)
    unlimited = tuple(RequestedFramework(requested.framework) for requested in query.frameworks)
    for frameworks in (any_release, unlimited):
        for python in (query.request.python, None):
            relaxed = query._replace(frameworks=frameworks, request=Request(python=python))
            candidates = _find_buildable(relaxed)
            best = next(candidates, None)
            if best:
                yield best
                yield from candidates
                return


def _find_buildable(query: StackQuery) -> Iterator[Candidate]:
    """Yield the stacks that satisfy a query and can be built without ``--base``, best first.

    Stacks that need the user's base image rank last, so the search stops at the first of them.
    """
    return takewhile(lambda candidate: not candidate.needs_base, find_top_candidates(query))
