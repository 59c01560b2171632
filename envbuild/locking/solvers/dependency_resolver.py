"""Run the right solver for a query, cache the solutions, and decide how sdists are installed."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.locking.sdists.alias_stubs import PackageAliases
from envbuild.locking.sdists.index_sdists import SdistReader
from envbuild.locking.sdists.source_package import SourcePackage
from envbuild.locking.sdists.stub_wheels import write_installed_stub, write_source_stub
from envbuild.locking.solvers.catalog import PLAIN_SDIST_TOOLS, PackageCatalog, allows_plain_sdists
from envbuild.locking.solvers.interface import (
    ChosenFile,
    ChosenFiles,
    ConflictError,
    Solution,
    SolverQuery,
    accepts_file,
    exact_pins,
    reading_indexes,
)
from envbuild.locking.solvers.no_binary import solve_without_wheels
from envbuild.locking.solvers.resolvelib_solver import ResolvelibSolver
from envbuild.locking.solvers.solution_cache import SolutionCache
from envbuild.locking.solvers.uv_solver import UvSolver
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import UNKNOWN_VERSION, parse_version
from envbuild.model.image_system import ImageSystem
from envbuild.projects.metadata.requirement_lists import parse_requirements
from envbuild.util.progress import SILENT, Progress


class DependencyResolver:
    """Solves dependencies on the given indexes, for one image system and ``--as-of`` date."""

    def __init__(
        self,
        sources: Sources,
        system: ImageSystem,
        as_of: datetime.date | None,
        matrix: Matrix,
        preferred_versions: Sequence[tuple[str, str]] = (),
        progress: Progress = SILENT,
    ) -> None:
        """``preferred_versions`` are (package, version) pairs that uv keeps wherever it can."""
        self.sources = sources
        self.system = system
        self.platform = system.platform
        self.progress = progress
        self.matrix = matrix.for_platform(system.platform.docker_name)
        self.index = PackageIndexes(sources)
        self.catalog = PackageCatalog(self.index, system, as_of, matrix)
        self.sdist_reader = SdistReader(self.catalog)
        self.aliases = PackageAliases(self.catalog)
        self.release_limits: dict[str, SpecifierSet] = {}
        """The versions of GPU packages that may run on the target. Every solve keeps to them."""
        self._uv = UvSolver(self.catalog, self.sdist_reader, self.aliases, preferred_versions)
        self._sources_by_stub_folder: dict[str, SourcePackage] = {}
        self._solutions = SolutionCache(system.platform)
        # The requirements and files of each solution in which no excluded package is required.
        self._complete_solutions: list[tuple[list[str], ChosenFiles]] = []

    def solve(self, query: SolverQuery, *, allow_unreadable_sdists: bool = False) -> ChosenFiles:
        """Solve a query, and return the wheel or sdist that was chosen for each package.

        This uses uv, or resolvelib on Python 2.7. If a chosen sdist cannot be read, raise the
        error, unless ``allow_unreadable_sdists`` is true.
        """
        query = self._with_target_limits(query)
        solution = self._solutions.find(query)
        if solution is None:
            self.progress.activity(f"solving for Python {query.python}")
            try:
                solution = self._run_solver(query)
            except ConflictError as error:
                self._solutions.add_conflict(query, error)
                raise
            self._solutions.add(query, solution)
        if solution.sdist_errors and not allow_unreadable_sdists:
            raise solution.sdist_errors[0]
        return dict(solution.files)

    def remember_solution(self, query: SolverQuery, files: ChosenFiles) -> None:
        """Record what the solver would choose for a query, so that it need not run."""
        self._solutions.add(self._with_target_limits(query), Solution(files))

    @contextmanager
    def limiting(self, limits: dict[str, SpecifierSet]) -> Iterator[None]:
        """Replace ``release_limits``, inside the ``with`` block."""
        earlier, self.release_limits = self.release_limits, limits
        try:
            yield
        finally:
            self.release_limits = earlier

    def solve_buildable(self, query: SolverQuery) -> ChosenFiles:
        """Solve as ``solve`` does, and check that the chosen sdists are likely to build.

        Raise ``ConflictError`` if an sdist has compiled code that is too old for the query's
        Python.
        """
        files = self.solve(query)
        if query.python != "2.7":
            for name, sdist in self.find_sdists(files).items():
                self._check_sdist_supports_python(name, sdist, query.python)
        return files

    def check_pin_supports_python(self, pin: Requirement, python: str) -> None:
        """Raise what ``solve_buildable`` would for an exact pin's sdist, but without a solve."""
        is_exact = any(each.operator == "==" and "*" not in each.version for each in pin.specifier)
        # PyTorch's index, which is not read here, may have more wheels of a GPU package.
        if not is_exact or pin.marker or python == "2.7" or self.matrix.package_named(pin.name):
            return
        with reading_indexes():
            files = self.index.list_files(pin.name)
        allowed = [file for file in files if accepts_file(pin, file)]
        sdists = [file for file in allowed if not file.tags]
        if sdists and not any(self.catalog.is_wheel_for(file, python) for file in allowed):
            self._check_sdist_supports_python(pin.name, sdists[0], python)

    def solve_for_lock(self, query: SolverQuery) -> ChosenFiles:
        """Solve a query, and decide how the chosen sdists are installed.

        On Python 3.10 and older, if no sdist needs a compiler or build tools that the image lacks,
        the image's pip installs them directly. setuptools and wheel are then added to the result.

        Otherwise each sdist is built in a separate Docker build stage. To mark that, the result has
        a stub wheel in place of the sdist (see ``create_stub``).
        """
        files = self.solve_buildable(query)
        if query.python == "2.7":
            return files
        sdists = self.find_sdists(files)
        if not sdists:
            return files
        reader = self.sdist_reader
        used_wheel_metadata = any(reader.uses_wheel_metadata(*item) for item in sdists.items())
        sources = {name: reader.read_sdist(sdist) for name, sdist in sdists.items()}
        if used_wheel_metadata:
            # An sdist can require more than its wheels do, so the cached solutions may be wrong.
            self._solutions.clear()
            return self.solve_for_lock(query)
        if allows_plain_sdists(query.python) and all(
            self._is_plain_sdist(name, source, files) for name, source in sources.items()
        ):
            with_tools = query._replace(requirements=[*query.requirements, *PLAIN_SDIST_TOOLS])
            return self.solve(with_tools.with_constraints(exact_pins(files)))
        return files | {name: self.create_stub(name, source) for name, source in sources.items()}

    def find_sdists(self, files: ChosenFiles) -> dict[str, IndexFile]:
        """Return the index's entry for each sdist among the chosen files."""
        sdists = {}
        for name, file in files.items():
            listed = self.catalog.find_listed_file(name, file) if file.is_source else None
            if listed:
                sdists[name] = listed
        return sdists

    def create_stub(self, name: str, source: SourcePackage) -> ChosenFile:
        """Write a stub wheel, which has only a source package's metadata, and return it.

        The stub stands for the source package in solver queries and solutions.
        """
        path = write_source_stub(name, source)
        self._sources_by_stub_folder[path.parent.name] = source
        return ChosenFile(source.version, path.name, path.as_uri(), sha256=None, size=None)

    def source_of_stub(self, url: str) -> SourcePackage | None:
        """Return the source package behind a stub wheel's URL, or None for any other URL."""
        return self._sources_by_stub_folder.get(PurePosixPath(url).parent.name)

    def split_off_stubs(self, files: ChosenFiles) -> tuple[ChosenFiles, dict[str, SourcePackage]]:
        """Split the chosen files into real files, and the source packages behind stub wheels."""
        real_files = {}
        sources = {}
        for name, file in files.items():
            source = self.source_of_stub(file.url)
            if source:
                sources[name] = source
            else:
                real_files[name] = file
        return real_files, sources

    def may_require_excluded(self, query: SolverQuery, files: ChosenFiles) -> bool:
        """Return whether any of the chosen files may depend on a package in ``query.excluded``.

        False means that none does. True means that one might, so the caller must read their
        metadata to be sure. This check asks uv, which is much faster than reading the metadata of
        every wheel.
        """
        if not query.excluded or (query.requirements, files) in self._complete_solutions:
            return False
        if query.python == "2.7":
            return True
        try:
            needed = self.solve(_stub_excluded(query).with_constraints(exact_pins(files)))
        except ConflictError:
            return True
        return any(name in needed for name in query.excluded)

    def find_vendor_wheels(self, pins: list[str], python: str, variant: str | None) -> ChosenFiles:
        """Find the wheels on PyTorch's index for pins such as ``torch===2.7.1+cu126``.

        ``variant`` is the version suffix, here ``cu126``. Pins without that suffix are ignored.
        """
        vendor_pins = [pin for pin in pins if pin.endswith(f"+{variant}")]
        if not vendor_pins:
            return {}
        return self._uv.find_wheels(SolverQuery(vendor_pins, [], python, variant))

    def _run_solver(self, query: SolverQuery) -> Solution:
        if query.python == "2.7":
            return solve_without_wheels(query, ResolvelibSolver(self.catalog), self.catalog)
        lines = parse_requirements([*query.requirements, *query.constraints, *query.overrides])
        if not query.excluded or any(line.name in query.excluded for line in lines):
            return solve_without_wheels(query, self._uv, self.catalog)
        # Unlike an exclusion, a stub shows in the solution if a package requires it. That saves
        # ``may_require_excluded`` a solve.
        solution = solve_without_wheels(_stub_excluded(query), self._uv, self.catalog)
        files = {name: file for name, file in solution.files.items() if name not in query.excluded}
        if len(files) == len(solution.files):
            self._complete_solutions.append((query.requirements, files))
        return solution._replace(files=files)

    def _with_target_limits(self, query: SolverQuery) -> SolverQuery:
        limits = [
            f"{name}{clause}"
            for name, specifier in self.release_limits.items()
            for clause in sorted(specifier, key=str)
        ]
        return query.with_constraints(limits)._replace(cuda_major=self.aliases.cuda_major)

    def _check_sdist_supports_python(self, name: str, sdist: IndexFile, python: str) -> None:
        """Raise ``ConflictError`` if an sdist's compiled code is probably too old for this Python.

        That is assumed if this release has wheels only for older Pythons, and a later release has a
        wheel for this Python.
        """
        pythons = self.catalog.pythons_with_wheel(name, sdist.version)
        has_only_older_wheels = pythons and parse_version(pythons[-1]) < parse_version(python)
        if not has_only_older_wheels or self.catalog.has_optional_c_code(name):
            return
        if not self.catalog.has_later_wheel(name, sdist.version, python):
            return
        if self.sdist_reader.read_sdist(sdist).description.has_compiled_code:
            raise ConflictError(
                f"The requirements cannot be met: {name} {sdist.version} has wheels up to Python "
                f"{pythons[-1]}, but none for Python {python}.",
                "Choose another Python or a later release. To compile it anyway, give its URL.",
            )

    def _is_plain_sdist(self, name: str, source: SourcePackage, files: ChosenFiles) -> bool:
        """Return whether pip can install an sdist with only setuptools and the locked packages."""
        description = source.description
        if description.has_compiled_code and not self.catalog.has_optional_c_code(name):
            return False
        tools = {tool.name for tool in parse_requirements(description.build_requirements)}
        return description.has_setup_py and tools <= {*PLAIN_SDIST_TOOLS, *files}


def _stub_excluded(query: SolverQuery) -> SolverQuery:
    """Return the query with an empty stub wheel in place of each excluded package."""
    stubs = [
        f"{name} @ {write_installed_stub(name, UNKNOWN_VERSION).as_uri()}"
        for name in query.excluded
    ]
    return query._replace(excluded=(), overrides=(*query.overrides, *stubs))
