"""Solve wheels on top of the Python packages that conda installs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from packaging.requirements import Requirement

from envbuild.locking.sdists.stub_wheels import write_installed_stub
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFiles, SolverQuery


class ResolverOverConda(DependencyResolver):
    """A resolver that can treat some distributions as already installed.

    The solver gets a stub wheel for each of them, so a wheel that needs another version is not
    chosen. They are left out of the solutions, and so are their dependencies, which conda installs.
    """

    _held: Mapping[str, str] = MappingProxyType({})
    _check_versions = True

    @contextmanager
    def holding(self, versions: Mapping[str, str], *, check: bool = True) -> Iterator[None]:
        """Hold these distributions at these versions, inside the ``with`` block.

        Without ``check``, any requirement on them counts as met.
        """
        self._held, self._check_versions = versions, check
        try:
            yield
        finally:
            self._held = {}

    def check_pin_supports_python(self, pin: Requirement, python: str) -> None:
        """Check a pin's sdist, unless conda installs the package."""
        if pin.name not in self._held:
            super().check_pin_supports_python(pin, python)

    def solve(self, query: SolverQuery, *, allow_unreadable_sdists: bool = False) -> ChosenFiles:
        """Solve a query, and return the files of the distributions that are not held."""
        # The solver for Python 2.7 takes no URL as a constraint.
        if self._check_versions and query.python != "2.7":
            stubs = [
                f"{name} @ {write_installed_stub(name, version).as_uri()}"
                for name, version in self._held.items()
            ]
            query = query.with_constraints(stubs)
        else:
            query = query._replace(excluded=(*query.excluded, *self._held))
        files = super().solve(query, allow_unreadable_sdists=allow_unreadable_sdists)
        return {name: file for name, file in files.items() if name not in self._held}
