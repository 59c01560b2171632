"""Solve a request so that every package with GPU code runs on the target.

1. The releases of the requested packages that the matrix rules out are excluded.
2. The request is solved, and every package of the solution is judged.
3. For each that does not run, its older wheels are read until one does. The releases in between are
   excluded, and the search goes back to step 2.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.gpu_packages.cuda_dependencies import find_too_new_cuda
from envbuild.locking.gpu_packages.package_caps import PackageCap, find_broken_caps
from envbuild.locking.gpu_packages.package_judge import (
    JudgedPackage,
    PackageJudge,
    is_judged_as_package,
)
from envbuild.locking.gpu_packages.refusal import UnfitPackageError, UnfitRelease, refuse_releases
from envbuild.locking.gpu_packages.release_notes import explain_caps, explain_releases
from envbuild.locking.gpu_packages.release_walk import (
    list_releases,
    may_have_kernels,
    walk_releases,
)
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError, wheel_at_url
from envbuild.locking.stack_search.search_state import SolvedWheels
from envbuild.locking.toolkit.library_wheels import find_solved_series
from envbuild.matrix.causes import Problem
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.model.verdict import Verdict
from envbuild.nvidia.forward_compatibility import choose_compat_driver, with_compat_driver

# Each round is a full search for a stack.
_MAX_ROUNDS = 8


def solve_fitting_releases(
    request: Request,
    solve: Callable[[Request], SolvedWheels],
    target: Target,
    resolver: DependencyResolver,
) -> SolvedWheels:
    """Return the newest solution whose GPU packages all run, with their scans and with notes.

    ``solve`` chooses a stack and the files for a request. Raise ``UnfitPackageError`` if a package
    has no release that will do.
    """
    with resolver.limiting({}):
        return _ReleaseSearch(request, solve, target, resolver).run()


def _find_allowed_versions(name: str, request: Request) -> SpecifierSet:
    """Return the versions of a package that the request's own lines allow on every Python."""
    allowed = SpecifierSet()
    for item in map(Requirement, (*request.requirements, *request.constraints)):
        if item.name == name and not item.marker:
            allowed &= item.specifier
    return allowed


class _ReleaseSearch:
    def __init__(
        self,
        request: Request,
        solve: Callable[[Request], SolvedWheels],
        target: Target,
        resolver: DependencyResolver,
    ) -> None:
        self._request = request
        self._solve = solve
        self._target = target
        self._resolver = resolver
        self._matrix = resolver.matrix
        self._requirements = [Requirement(text) for text in request.requirements]
        self._requested = {item.name for item in self._requirements}
        # Each package's releases that were found not to run, in the order of finding.
        self._rejected: dict[str, list[JudgedPackage]] = {}
        # The packages that had kernels in some solution, and must not fall back to having none.
        self._had_kernels: set[str] = set()
        self._caps: list[PackageCap] = []

    def run(self) -> SolvedWheels:
        # What a forward-compatibility driver allows depends on the stack, which is not known yet.
        machines = () if self._request.cuda_compat else self._target.machines
        judge = PackageJudge(machines, None, self._requested, self._resolver.index, self._matrix)
        self._check_wheels_at_urls(judge)
        self._exclude_by_matrix(judge)
        try:
            solved = self._solve(self._request)
        except (ConflictError, IncompatibleError):
            if not self._resolver.release_limits:
                raise
            # If the request has a conflict of its own, that is the error to report.
            self._resolver.release_limits.clear()
            solved = self._solve(self._request)
        solved = self._avoid_too_new_cuda(solved)

        # The newest release of each package that was found not to run, and the solution it was in.
        first_unfit: dict[str, UnfitRelease] = {}
        to_blame: list[str] = []
        for _ in range(_MAX_ROUNDS):
            solved = self._apply_caps(solved)
            judge = self._create_judge(solved)
            judged = self._judge_solution(solved, judge)
            unfit = {name: each for name, each in judged.items() if each.verdict.problems}
            self._had_kernels |= {name for name, each in judged.items() if may_have_kernels(each)}
            emptied = self._list_emptied(judged, solved)
            if not (unfit or emptied):
                return self._finish(solved, judged, judge)

            for name in emptied:
                self._limit(name, f">{parse_version(judged[name].version).public}")
            for name, package in unfit.items():
                first_unfit.setdefault(name, UnfitRelease(package, solved))
                self._exclude_release(name, package, solved.choice.python, judge)
            exhausted = [name for name in unfit if not self._has_release_left(name, solved)]
            to_blame = exhausted or list(unfit) or to_blame
            if exhausted:
                break
            try:
                solved = self._solve(self._request)
            except (ConflictError, IncompatibleError):
                if not to_blame:
                    raise
                break
        if not to_blame:
            raise ConflictError(
                f"No release of {', '.join(emptied)} with GPU code suits the other requirements.",
                "Pin the release that you want.",
            )
        raise self._create_refusal({name: first_unfit[name] for name in to_blame})

    def _apply_caps(self, solved: SolvedWheels) -> SolvedWheels:
        """Solve again until the solution keeps to the caps of its GPU packages."""
        while True:
            choice = solved.choice
            versions = {name: file.version for name, file in choice.files.items()}
            broken = find_broken_caps(versions, choice.python, self._request, self._matrix)
            caps = [cap for cap in broken if cap not in self._caps]
            if not caps:
                return solved
            self._caps += caps
            for cap in caps:
                self._limit(cap.limit.name, str(cap.limit.specifier))
            try:
                solved = self._solve(self._request)
            except ConflictError as error:
                raise ConflictError(
                    f"{error.message} {' '.join(map(str, caps))}",
                    f"Allow such a release, or lift the cap with --override {caps[0].limit.name}.",
                ) from error

    def _avoid_too_new_cuda(self, solved: SolvedWheels) -> SolvedWheels:
        """Return a solution with older releases for an older CUDA, if one is needed and exists."""
        too_new = find_too_new_cuda(solved, self._target, self._matrix)
        if too_new is None:
            return solved
        no_release = dict.fromkeys(too_new.wheels, SpecifierSet("<0"))
        try:
            with self._resolver.limiting(self._resolver.release_limits | no_release):
                older = self._solve(self._request)
        except (ConflictError, IncompatibleError):
            return solved
        if not find_solved_series(older.choice.files, self._matrix):
            return solved
        self._resolver.release_limits.update(no_release)
        for name in self._requested & solved.choice.files.keys() & older.choice.files.keys():
            version = solved.choice.files[name].version
            if version != older.choice.files[name].version:
                message = f"{name} {version} needs CUDA {too_new.major}. {too_new.problem.message}"
                verdict = Verdict((Problem(too_new.problem.cause, message),))
                self._rejected.setdefault(name, []).append(JudgedPackage(version, verdict))
        return older

    def _check_wheels_at_urls(self, judge: PackageJudge) -> None:
        """Refuse a wheel that was given by URL, before uv downloads all of it for its hash."""
        files = {}
        for item in self._requirements:
            is_remote = item.url and item.url.startswith("http") and not item.marker
            if is_remote and is_judged_as_package(item.name, False, (), self._matrix):
                # uv reports a URL that does not end in a wheel's name.
                with suppress(ValueError):
                    files[item.name] = wheel_at_url(item.url or "")
        judged = judge.judge_files(files) if judge.machines else {}
        unfit = {n: UnfitRelease(each, None) for n, each in judged.items() if each.verdict.problems}
        if unfit:
            raise self._create_refusal(unfit)

    def _exclude_by_matrix(self, judge: PackageJudge) -> None:
        """Exclude the requested packages' releases that the matrix rules out, before any solve."""
        for item in self._requirements:
            if item.url or item.marker or not self._matrix.package_named(item.name):
                continue
            if self._matrix.find_tied_framework(item.name):
                # Only the solution shows whether it comes with its framework.
                continue
            files = self._list_releases(item.name, None)
            ruled_out = self._exclude_ruled_out(item.name, files, judge)
            if ruled_out and ruled_out[0].version == str(files[0].version):
                self._reject(item.name, ruled_out[0])
                if not self._list_releases(item.name, None):
                    raise self._create_refusal({item.name: UnfitRelease(ruled_out[0], None)})

    def _reject(self, name: str, release: JudgedPackage) -> None:
        """Exclude a release, and those that are too different to stand in for it."""
        self._rejected.setdefault(name, []).append(release)
        self._limit(name, f"!={release.version}")
        package = self._matrix.package_named(name)
        oldest = package.oldest_default if package else None
        if oldest and parse_version(release.version) >= parse_version(oldest):
            self._limit(name, f">={oldest}")

    def _exclude_ruled_out(
        self, name: str, files: list[IndexFile], judge: PackageJudge
    ) -> list[JudgedPackage]:
        """Exclude the releases in ``files`` that the matrix rules out, and return them."""
        verdicts = [(file, judge.judge_by_matrix(name, file)) for file in files]
        # !=0.9.0 would also exclude a build such as 0.9.0+cu118, which may have other kernels.
        possible = {file.version.public for file, verdict in verdicts if not verdict.problems}
        ruled_out = []
        for file, verdict in verdicts:
            if verdict.problems and str(file.version) not in possible:
                ruled_out.append(JudgedPackage(str(file.version), verdict))
                self._limit(name, f"!={file.version}")
        return ruled_out

    def _create_judge(self, solved: SolvedWheels) -> PackageJudge:
        candidate, machines = solved.choice.candidate, self._target.machines
        cuda, compat = candidate.cuda, candidate.compat
        if cuda is None and self._request.cuda_compat:
            series = find_solved_series(solved.choice.files, self._matrix)
            if series in self._matrix.toolkits:
                compat = choose_compat_driver(series, machines, self._matrix)
        with_compat = with_compat_driver(machines, compat)
        indexes, installed = self._resolver.index, solved.choice.files
        return PackageJudge(with_compat, cuda, self._requested, indexes, self._matrix, installed)

    def _judge_solution(
        self, solved: SolvedWheels, judge: PackageJudge
    ) -> dict[str, JudgedPackage]:
        _, sources = self._resolver.split_off_stubs(solved.choice.files)
        files = {}
        for name, file in solved.choice.files.items():
            is_in_stack = name in solved.stack_packages
            if is_judged_as_package(name, is_in_stack, self._requested, self._matrix):
                listed = file.as_index_file()
                files[name] = listed._replace(tags=frozenset()) if name in sources else listed
        self._resolver.progress.activity(f"looking for GPU code in {len(files)} packages")
        return judge.judge_files(files)

    def _list_emptied(self, judged: Mapping[str, JudgedPackage], solved: SolvedWheels) -> list[str]:
        """Return the packages that were pushed back to before their wheels had kernels."""
        emptied = []
        for name, package in judged.items():
            is_unread = package.scan and package.scan.error
            if package.verdict.problems or may_have_kernels(package) or is_unread:
                continue
            if name not in self._rejected and name not in self._requested:
                continue
            row = self._matrix.package_named(name)
            uv_file = solved.choice.plain_uv_files.get(name)
            is_old_sdist = (
                row is not None
                and row.kernels == "wheel"
                and package.scan is None
                and uv_file is not None
                and not uv_file.is_source
                and parse_version(uv_file.version) > parse_version(package.version)
            )
            if name in self._had_kernels or is_old_sdist:
                emptied.append(name)
        return emptied

    def _exclude_release(
        self, name: str, package: JudgedPackage, python: str, judge: PackageJudge
    ) -> None:
        """Exclude a release that does not run, and the older ones up to the first that does."""
        self._reject(name, package)
        version = parse_version(package.version)
        if any(item.name == name and item.url for item in self._requirements):
            return
        files = self._list_releases(name, python)
        self._exclude_ruled_out(name, files, judge)
        if not may_have_kernels(package):
            return
        older = [file for file in files if file.version < version]
        walk = walk_releases(name, older, judge, self._resolver.progress.activity)
        if walk.last_rejected:
            self._rejected[name].append(walk.last_rejected)
        for file in older:
            if walk.found is None or file.version > walk.found:
                self._limit(name, f"!={file.version}")

    def _has_release_left(self, name: str, solved: SolvedWheels) -> bool:
        """Return False if solving again is sure to fail, because the user needs the package."""
        own_lines = [item for item in self._requirements if item.name == name and not item.marker]
        if any(item.url for item in own_lines):
            return False
        return not own_lines or bool(self._list_releases(name, solved.choice.python))

    def _list_releases(self, name: str, python: str | None) -> list[IndexFile]:
        allowed = _find_allowed_versions(name, self._request)
        files = list_releases(name, allowed, python, self._resolver.catalog)
        limit = self._resolver.release_limits.get(name, SpecifierSet())
        return [file for file in files if limit.contains(file.version, prereleases=True)]

    def _limit(self, name: str, specifier: str) -> None:
        limits = self._resolver.release_limits
        limits[name] = limits.get(name, SpecifierSet()) & specifier

    def _create_refusal(self, unfit: Mapping[str, UnfitRelease]) -> UnfitPackageError:
        return refuse_releases(unfit, self._request, self._target, self._resolver)

    def _finish(
        self, solved: SolvedWheels, judged: Mapping[str, JudgedPackage], judge: PackageJudge
    ) -> SolvedWheels:
        choice = explain_releases(
            solved, judged, self._rejected, judge, self._target, self._resolver
        )
        choice = explain_caps(choice, self._caps)
        scans = {name: each.scan for name, each in judged.items() if each.scan}
        return solved._replace(choice=choice, scans=scans)
