"""Add to a solution the CUDA libraries that its packages need, or that the request asks for.

Beside a framework or conda's CUDA, packages use that CUDA. Otherwise the series is chosen here.
"""

from collections.abc import Sequence

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import choose_toolkit_provider
from envbuild.compatibility.toolkit import asks_for_toolkit
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFiles, ConflictError
from envbuild.locking.stack_search.search_state import SolvedWheels, StackChoice
from envbuild.locking.toolkit.choose_series import choose_other_series, rank_series
from envbuild.locking.toolkit.cuda_needs import DRIVER_LIBRARY, CudaNeeds, find_cuda_needs
from envbuild.locking.toolkit.library_wheels import (
    find_library_wheels,
    find_solved_series,
    has_own_libraries,
    list_default_libraries,
    move_to_series,
    solve_library_wheels,
)
from envbuild.matrix.versions import is_in_series, parse_version, version_series
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.nvidia.packages import is_cuda_component, is_cudnn_wheel, is_nvidia_library_wheel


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
        self._conda_cuda = self._find_conda_series()
        self._needs = find_cuda_needs(solved, target, resolver)

    def supply(self) -> SolvedWheels:
        choice = self._solved.choice
        candidate = choice.candidate
        if candidate.parts:
            if candidate.cuda and not candidate.needs_base:
                choice = self._add_libraries(choice, candidate.cuda, self._needs)
        elif self._conda_cuda:
            if self._needs or self._request.devel:
                choice = choice._replace(candidate=candidate._replace(cuda=self._conda_cuda))
                choice = self._add_libraries(choice, self._conda_cuda, self._needs)
        elif self._needs_own_series():
            choice = self._add_own_series()
        else:
            # The packages contain all that they need of CUDA, if they use it at all.
            built_with = [each.built_with for each in self._needs if each.built_with]
            cuda = max(built_with, key=parse_version, default=None)
            choice = choice._replace(candidate=candidate._replace(cuda=cuda))
        stack_packages = self._list_stack_packages(choice)
        return self._solved._replace(choice=choice, stack_packages=stack_packages)

    def _find_conda_series(self) -> str | None:
        versions = [self._conda[name] for name in self._matrix.cuda_names if name in self._conda]
        series = version_series(versions[0]) if versions else None
        return series if series in self._matrix.toolkits else None

    def _needs_own_series(self) -> bool:
        if self._request.devel or (asks_for_toolkit(self._request) and not self._conda):
            return True
        if any(each.has_libraries for each in self._needs):
            return True
        return find_solved_series(self._solved.choice.files, self._matrix) is not None

    def _add_own_series(self) -> StackChoice:
        """Choose the series of an image without a framework, and add its libraries."""
        request, matrix = self._request, self._matrix
        solved = self._solved.choice
        needs = list(self._needs)
        # Beside packages whose needs are known, --cuda only says which series they get.
        has_known_needs = any(not each.is_guessed for each in needs)
        if request.devel or (asks_for_toolkit(request) and not has_known_needs):
            needs.append(CudaNeeds("", "", list_default_libraries(matrix)))
        if request.cudnn:
            needs.append(CudaNeeds("", "", frozenset(), cudnn=request.cudnn))
        uses_nvrtc = any("libnvrtc" in each.libraries for each in self._needs)
        links_driver = any(DRIVER_LIBRARY in each.libraries for each in needs)

        previous_cuda = self._previous.stack.cuda if self._previous else None
        options = rank_series(
            self._needs, solved.files, request, self._target, matrix, previous_cuda
        )
        conflicts = []
        for option in options:
            candidate = Candidate((), solved.candidate.pythons, *option, links_driver=links_driver)
            try:
                files = move_to_series(
                    option.cuda, solved, self._resolver, with_bindings=uses_nvrtc
                )
                choice = solved._replace(candidate=candidate, files=files)
                return self._add_libraries(choice, option.cuda, needs)
            except ConflictError as error:
                conflicts.append(error)
        raise conflicts[0]

    def _add_libraries(self, choice: StackChoice, cuda: str, needs: list[CudaNeeds]) -> StackChoice:
        """Add the missing libraries of each package: from ``cuda``, or else from another major."""
        origin = choice.candidate.provider.origin
        has_whole_toolkit = origin in ("conda", "base") or "cudatoolkit" in self._conda
        for each in needs:
            if each.allows_major(cuda) and has_whole_toolkit:
                continue
            series: str | None = cuda
            if not each.allows_major(cuda) or not self._matrix.toolkits[cuda].wheels:
                if has_own_libraries(each, choice.files, self._matrix):
                    continue
                series = choose_other_series(each, cuda, self._request, self._target, self._matrix)
            if series:
                choice = self._add_for_package(each, series, choice)
        return choice

    def _add_for_package(self, needs: CudaNeeds, cuda: str, choice: StackChoice) -> StackChoice:
        cudnn, notes = self._choose_cudnn(needs, cuda, choice)
        try:
            added = self._solve_missing_wheels(needs, cudnn, cuda, choice)
        except ConflictError as error:
            subject = f"that {needs} needs" if needs.package else f"of CUDA {cuda}"
            message = f"The CUDA libraries {subject} cannot be installed. {error.message}"
            if needs.is_certain and not (needs.is_guessed and choice.candidate.parts):
                raise ConflictError(message, error.hint) from error
            return choice._replace(notes=[*choice.notes, message])
        if added and needs.package:
            listed = ", ".join(f"{name} {added[name].version}" for name in sorted(added))
            notes.append(f"Added the CUDA libraries that {needs} needs: {listed}.")
        return choice._replace(files=choice.files | added, notes=[*choice.notes, *notes])

    def _solve_missing_wheels(
        self, needs: CudaNeeds, cudnn: str | None, cuda: str, choice: StackChoice
    ) -> ChosenFiles:
        is_conda_major = self._conda_cuda and is_in_series(cuda, self._conda_cuda.partition(".")[0])
        wheels = [
            row
            for row in find_library_wheels(needs.libraries, cuda, self._matrix)
            if row.wheel not in choice.files and not (is_conda_major and row.conda in self._conda)
        ]
        if not wheels and not cudnn:
            return {}
        preferred = [
            f"{entry.name}==={entry.version}"
            for entry in (self._previous.wheels if self._previous else ())
            if is_cuda_component(entry.name, self._matrix) and entry.name not in choice.files
        ]
        return solve_library_wheels(wheels, cudnn, cuda, choice, self._resolver, preferred)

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

    def _list_stack_packages(self, choice: StackChoice) -> set[str]:
        """Return the packages of the stack's layers, on top of which source packages are built."""
        matrix = self._matrix
        wheels = {row.wheel for row in matrix.cuda_wheels}
        libraries = {
            name
            for name, file in choice.files.items()
            if name in wheels or is_cuda_component(name, matrix)
            if is_nvidia_library_wheel(name, file.file, matrix)
        }
        if choice.candidate.parts:
            # Many images share a framework's CUDA layer, so it grows only if a build needs that.
            is_compiled = any(each.is_compiled for each in self._needs)
            libraries = libraries - self._solved.choice.files.keys() if is_compiled else set()
        elif choice.candidate.cuda is None:
            libraries = set()
        return self._solved.stack_packages | libraries
