"""Add to a solution the CUDA libraries that its packages need, or that the request asks for.

Beside a framework, packages use the framework's CUDA. Otherwise the series is chosen here.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import choose_toolkit_provider
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.compatibility.toolkit import ToolkitChoice, asks_for_toolkit
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError
from envbuild.locking.stack_search.search_state import SolvedWheels, StackChoice
from envbuild.locking.toolkit.choose_series import list_series_for, refuse_needs
from envbuild.locking.toolkit.cuda_needs import DRIVER_LIBRARY, CudaNeeds, find_cuda_needs
from envbuild.locking.toolkit.library_wheels import (
    find_library_wheels,
    find_solved_series,
    list_default_libraries,
    move_to_series,
    solve_library_wheels,
)
from envbuild.matrix.schema import CudaWheel
from envbuild.matrix.versions import parse_version, version_series
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.nvidia.packages import is_cuda_component, is_cudnn_wheel, is_nvidia_library_wheel
from envbuild.util.errors import BadInputError


def share_framework_cuda(
    solved: SolvedWheels,
    solve: Callable[[Request], SolvedWheels],
    target: Target,
    resolver: DependencyResolver,
) -> SolvedWheels:
    """Choose the framework's build again, if a package needs another major CUDA or cuDNN.

    ``solve`` solves a request. The first solution stays if the frameworks have no such build, or if
    one of the user's other packages would have to be older.
    """
    request, choice = solved.request, solved.choice
    cuda, cudnn = choice.candidate.cuda, choice.candidate.cudnn
    if cuda is None:
        return solved
    for needs in _find_needs(solved, target, resolver):
        other_cuda = not needs.allows_major(cuda) and not _has_own_libraries(
            needs, choice, resolver
        )
        other_cudnn = needs.cudnn and cudnn and cudnn.partition(".")[0] != needs.cudnn
        if not needs.is_certain or not (other_cuda or other_cudnn):
            continue
        major = str(max(needs.majors)) if needs.majors else None
        narrowed = structs.replace(
            request,
            cuda=request.cuda or major,
            cudnn=request.cudnn or (needs.cudnn if cudnn else None),
        )
        if narrowed == request:
            continue
        with suppress(BadInputError, IncompatibleError):
            shared = solve(narrowed)
            if not _has_older_user_package(shared, solved):
                stack = shared.choice.candidate.stack(shared.choice.python)
                note = f"{needs} needs {_describe_majors(needs)}, so the stack is {stack}."
                notes = [*shared.choice.notes, note]
                return shared._replace(choice=shared.choice._replace(notes=notes))
    return solved


def add_cuda(
    solved: SolvedWheels,
    target: Target,
    resolver: DependencyResolver,
    previous: Lock | None,
    conda: Sequence[CondaPackage] = (),
) -> SolvedWheels:
    """Return the solution with its CUDA series, and with NVIDIA's wheels for missing libraries.

    ``conda`` is the conda environment under the wheels, which may have some of the libraries. Raise
    ``IncompatibleError`` if the target cannot run a CUDA that the request or a package needs.
    """
    return _CudaSupplier(solved, target, resolver, previous, conda).supply()


class _CudaSupplier:
    def __init__(
        self,
        solved: SolvedWheels,
        target: Target,
        resolver: DependencyResolver,
        previous: Lock | None,
        conda: Sequence[CondaPackage],
    ) -> None:
        self._solved = solved
        self._request = solved.request
        self._target = target
        self._resolver = resolver
        self._matrix = resolver.matrix
        self._previous = previous
        self._conda = {package.name: package.version for package in conda}
        self._needs = _find_needs(solved, target, resolver)

    def supply(self) -> SolvedWheels:
        choice = self._solved.choice
        conda_cuda = self._find_conda_series()
        if choice.candidate.parts or conda_cuda:
            cuda = choice.candidate.cuda or conda_cuda
            if cuda is None or choice.candidate.needs_base:
                return self._solved
            if self._needs or self._request.devel:
                choice = choice._replace(candidate=choice.candidate._replace(cuda=cuda))
            return self._finish(self._add_libraries(choice, cuda, self._needs))

        needs_libraries = any(each.has_libraries for each in self._needs)
        has_libraries = find_solved_series(choice.files, self._matrix)
        if needs_libraries or has_libraries or self._asks_for_libraries():
            return self._finish(self._add_own_series())
        # The packages contain all that they need of CUDA.
        built_with = [each.built_with for each in self._needs if each.built_with]
        cuda = max(built_with, key=parse_version, default=None)
        return self._finish(choice._replace(candidate=choice.candidate._replace(cuda=cuda)))

    def _asks_for_libraries(self) -> bool:
        """Return whether the options ask for CUDA itself, and do not only choose a package's."""
        if self._request.devel or self._request.cudnn:
            return True
        is_built_here = all(each.is_compiled for each in self._needs)
        return asks_for_toolkit(self._request) and is_built_here and not self._conda

    def _find_conda_series(self) -> str | None:
        versions = [self._conda[name] for name in self._matrix.cuda_names if name in self._conda]
        series = version_series(versions[0]) if versions else None
        return series if series in self._matrix.toolkits else None

    def _add_own_series(self) -> StackChoice:
        """Choose the series of an image without a framework, and add its libraries."""
        request, matrix = self._request, self._matrix
        needs = list(self._needs)
        if self._asks_for_libraries():
            libraries = list_default_libraries(matrix) | {DRIVER_LIBRARY}
            needs.append(CudaNeeds("", "", libraries, cudnn=request.cudnn))

        conflicts = []
        for option in self._rank_series():
            choice = self._solved.choice
            candidate = Candidate(
                (),
                choice.candidate.pythons,
                option.cuda,
                option.provider,
                option.verdict,
                option.compat,
            )
            choice = choice._replace(
                candidate=candidate, notes=[*choice.notes, *option.verdict.warnings]
            )
            try:
                solved_series = find_solved_series(choice.files, matrix)
                if solved_series and solved_series != option.cuda:
                    files = move_to_series(option.cuda, choice, self._resolver)
                    choice = choice._replace(files=files)
                return self._add_libraries(choice, option.cuda, needs)
            except ConflictError as error:
                conflicts.append(error)
        raise conflicts[0]

    def _rank_series(self) -> list[ToolkitChoice]:
        request, target, matrix = self._request, self._target, self._matrix
        files = self._solved.choice.files
        required = [each for each in self._needs if each.is_certain]
        solved_series = find_solved_series(files, matrix)
        if solved_series:
            # The packages name NVIDIA's wheels, and those names are for one major version.
            major = parse_version(solved_series).major
            wheel = next(
                r.wheel for r in matrix.cuda_wheels if r.wheel in files and r.cuda == major
            )
            owner = next((each for each in required if each.allows_major(solved_series)), None)
            name, version = (
                (owner.package, owner.version) if owner else (wheel, files[wheel].version)
            )
            required = [each for each in required if each.allows_major(solved_series)]
            required.insert(0, CudaNeeds(name, version, frozenset(), frozenset([major])))
        options = list_series_for(required, request, target, matrix)
        if not options:
            # Packages that need different major versions each get their own libraries.
            majors = next((each.majors for each in required if each.majors), frozenset[int]())
            agreeing = [each for each in required if not each.majors or each.majors & majors]
            options = list_series_for(agreeing, request, target, matrix)
        if not options:
            raise refuse_needs(required, request, target, matrix)

        needs_nvcc = request.devel or any(each.is_compiled for each in self._needs)
        previous_cuda = self._previous.stack.cuda if self._previous else None

        def preference(option: ToolkitChoice) -> tuple[object, ...]:
            version = parse_version(option.cuda)
            return (
                option.provider.origin != "base",
                sum(each.allows_major(option.cuda) for each in self._needs),
                option.cuda == previous_cuda,
                matrix.toolkits[option.cuda].nvcc or not needs_nvcc,
                option.cuda == solved_series,
                # A binary may call functions that older libraries lack.
                all(
                    version >= parse_version(each.built_with)
                    for each in self._needs
                    if each.built_with and each.majors and each.allows_major(option.cuda)
                ),
            )

        return sorted(options, key=preference, reverse=True)

    def _add_libraries(self, choice: StackChoice, cuda: str, needs: list[CudaNeeds]) -> StackChoice:
        """Add the missing libraries of each package: from ``cuda``, or else from another major."""
        has_all_libraries = "cudatoolkit" in self._conda or choice.candidate.provider.origin in (
            "conda",
            "base",
        )
        for each in needs:
            series: str | None = cuda
            if not each.allows_major(cuda):
                series = self._choose_other_series(each, choice)
            elif has_all_libraries:
                continue
            elif not self._matrix.toolkits[cuda].wheels:
                # An old framework has its CUDA inside its wheel.
                major = frozenset([parse_version(cuda).major])
                series = self._choose_other_series(each._replace(majors=major), choice)
            if series:
                choice = self._add_for_package(each, series, choice)
        return choice

    def _choose_other_series(self, needs: CudaNeeds, choice: StackChoice) -> str | None:
        if _has_own_libraries(needs, choice, self._resolver):
            return None
        request = Request(as_of=self._request.as_of)
        needs = needs._replace(nvcc=None)
        options = list_series_for([needs], request, self._target, self._matrix)
        if (
            not options
            and needs.is_certain
            and list_series_for([needs], request, Target(), self._matrix)
        ):
            raise refuse_needs([needs], request, self._target, self._matrix)
        return next((each.cuda for each in options if each.provider.origin == "wheels"), None)

    def _add_for_package(self, needs: CudaNeeds, cuda: str, choice: StackChoice) -> StackChoice:
        cudnn, notes = self._choose_cudnn(needs, cuda, choice)
        # cuDNN loads cuBLAS.
        libraries = needs.libraries | {"libcublas"} if cudnn else needs.libraries
        wheels = [
            row
            for row in find_library_wheels(libraries, cuda, self._matrix)
            if row.wheel not in choice.files and not self._is_from_conda(row)
        ]
        added = {}
        if wheels or cudnn:
            previous = self._previous.wheels if self._previous else ()
            preferred = [
                f"{entry.name}==={entry.version}"
                for entry in previous
                if is_cuda_component(entry.name, self._matrix) and entry.name not in choice.files
            ]
            added = solve_library_wheels(wheels, cudnn, cuda, choice, self._resolver, preferred)
        if added and needs.package:
            listed = ", ".join(f"{name} {added[name].version}" for name in sorted(added))
            notes.append(f"Added the CUDA libraries that {needs} needs: {listed}.")
        return choice._replace(files=choice.files | added, notes=[*choice.notes, *notes])

    def _is_from_conda(self, row: CudaWheel) -> bool:
        conda_cuda = self._find_conda_series()
        return row.conda in self._conda and parse_version(conda_cuda or "0").major == row.cuda

    def _choose_cudnn(
        self, needs: CudaNeeds, cuda: str, choice: StackChoice
    ) -> tuple[str | None, list[str]]:
        """Return the cuDNN release to add for a package, and a note if it cannot have one."""
        if not needs.cudnn:
            return None, []
        installed = [f.version for n, f in choice.files.items() if is_cudnn_wheel(n, self._matrix)]
        installed += [self._conda["cudnn"]] if "cudnn" in self._conda else []
        if installed:
            if parse_version(installed[0]).major == parse_version(needs.cudnn).major:
                return None, []
            return None, [
                f"{needs} needs cuDNN {needs.cudnn}, and the other packages need cuDNN "
                f"{installed[0]}. An image can have only one, so choose another release of "
                f"{needs.package}."
            ]
        wanted = needs.cudnn
        if self._request.cudnn and not choice.candidate.parts:
            wanted = self._request.cudnn
        request = Request(cudnn=wanted, as_of=self._request.as_of)
        provider = choose_toolkit_provider(cuda, request, self._target.machines, self._matrix)
        if provider is None:
            return None, [f"{needs} needs cuDNN {needs.cudnn}, and none suits CUDA {cuda} here."]
        return provider.cudnn, []

    def _finish(self, choice: StackChoice) -> SolvedWheels:
        """Return the solution for ``choice``, with the libraries that go into the CUDA layer."""
        has_framework = bool(choice.candidate.parts)
        is_compiled = any(each.is_compiled for each in self._needs)
        stack_packages = set(self._solved.stack_packages) & choice.files.keys()
        # A framework's CUDA layer is shared by many images. It grows only if a build needs that.
        for name, file in choice.files.items():
            is_added = name not in self._solved.choice.files
            is_library = is_cuda_component(name, self._matrix) and is_nvidia_library_wheel(
                name, file.file, self._matrix
            )
            if is_library and (not has_framework or (is_added and is_compiled)):
                stack_packages.add(name)
        links_driver = not has_framework and any(
            DRIVER_LIBRARY in each.libraries for each in self._needs
        )
        choice = choice._replace(candidate=choice.candidate._replace(links_driver=links_driver))
        return self._solved._replace(choice=choice, stack_packages=stack_packages)


def _find_needs(
    solved: SolvedWheels, target: Target, resolver: DependencyResolver
) -> list[CudaNeeds]:
    request, choice = solved.request, solved.choice
    files, sources = resolver.split_off_stubs(choice.files)
    # What a framework depends on comes with that framework's CUDA.
    files = {name: file for name, file in files.items() if name not in solved.stack_packages}
    wants_gpu = bool(choice.candidate.parts or target.capabilities or asks_for_toolkit(request))
    return find_cuda_needs(
        files, sources, solved.scans, request, resolver.matrix, optional_builds=wants_gpu
    )


def _has_own_libraries(needs: CudaNeeds, choice: StackChoice, resolver: DependencyResolver) -> bool:
    """Return whether the solution already has a package's libraries, of a major that it can use."""
    for major in needs.majors or ():
        wheels = find_library_wheels(needs.libraries, str(major), resolver.matrix)
        if wheels and all(row.wheel in choice.files for row in wheels):
            return True
    return False


def _has_older_user_package(new: SolvedWheels, old: SolvedWheels) -> bool:
    new_files, old_files = new.choice.files, old.choice.files
    return any(
        parse_version(new_files[name].version) < parse_version(old_files[name].version)
        for name in old.choice.requirements.requested
        if name in new_files and name in old_files and name not in old.stack_packages
        if not any(name in part.build.companions for part in old.choice.candidate.parts)
    )


def _describe_majors(needs: CudaNeeds) -> str:
    parts = [f"CUDA {max(needs.majors)}"] if needs.majors else []
    parts += [f"cuDNN {needs.cudnn}"] if needs.cudnn else []
    return " and ".join(parts)
