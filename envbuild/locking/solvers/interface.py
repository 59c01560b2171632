"""The interface of a dependency solver: its input, its output and its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, Self

from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from envbuild.indexes import urls
from envbuild.indexes.python_index import IndexFile
from envbuild.util.errors import BadInputError, UnavailableError


class SolverQuery(NamedTuple):
    """The input to a solver, for one Python series. Requirements are in pip's syntax."""

    requirements: list[str]
    constraints: list[str]
    python: str
    vendor_variant: str | None = None
    """A CUDA variant such as ``cu126``. If set, PyTorch's index for it is searched too."""
    excluded: tuple[str, ...] = ()
    """Packages to leave out, even if another package requires them."""
    exempt_from_as_of: tuple[str, ...] = ()
    """Packages that may be newer than the ``--as-of`` date."""
    overrides: tuple[str, ...] = ()
    """Requirements that replace every other requirement on the same package."""
    wheels_only: tuple[str, ...] = ()
    """Packages whose sdists are ignored."""
    no_binary: tuple[str, ...] = ()
    """Packages whose wheels are ignored."""
    allow_sdists: bool = True
    """If false, every package of the solution must have a wheel."""
    cuda_major: str | None = None
    """The major CUDA version whose build a plain name such as ``cudf`` stands for."""

    def with_constraints(self, constraints: list[str]) -> Self:
        """Return a copy of the query with more constraints."""
        return self._replace(constraints=self.constraints + constraints)


class ChosenFile(NamedTuple):
    """The wheel or sdist that a solver chose for one package."""

    version: str
    file: str
    url: str
    sha256: str | None
    size: int | None

    @classmethod
    def from_index_file(cls, file: IndexFile) -> Self:
        """Make a ``ChosenFile`` from a file that an index lists."""
        return cls(str(file.version), file.name, file.url, file.sha256, file.size)

    def as_index_file(self) -> IndexFile:
        """Convert this to an ``IndexFile``. The wheel tags are parsed from the file name."""
        tags: frozenset[Tag] = frozenset()
        if not self.is_source:
            _, _, _, tags = parse_wheel_filename(self.file)
        return IndexFile(self.file, self.url, Version(self.version), tags, self.sha256, self.size)

    @property
    def is_source(self) -> bool:
        """Whether the file is an sdist."""
        return not self.file.endswith(".whl")


ChosenFiles = dict[str, ChosenFile]
"""One file for each package, by normalised name."""


class Solution(NamedTuple):
    """A solver's answer."""

    files: ChosenFiles
    sdist_errors: tuple[Exception, ...] = ()
    """An error for each chosen sdist that could not be read.

    The dependencies of those sdists are missing from ``files``.
    """


class Solver(Protocol):
    """A dependency solver. It never runs a package's code."""

    def solve(self, query: SolverQuery) -> Solution:
        """Choose a file for each package that the query needs, directly or indirectly.

        Raise ``ConflictError`` if there is no solution, and ``IndexUnreachableError`` if an index
        cannot be read.
        """


class ConflictError(BadInputError):
    """No set of versions satisfies all the requirements."""


class IndexUnreachableError(UnavailableError):
    """An index did not answer, or refused the login."""


@contextmanager
def reading_indexes() -> Iterator[None]:
    """Convert an ``UnavailableError`` in the ``with`` block to an ``IndexUnreachableError``.

    The stack search catches ``IndexUnreachableError``, and then tries builds that do not need
    PyTorch's index.
    """
    try:
        yield
    except UnavailableError as error:
        raise IndexUnreachableError(error.message, error.hint) from error


def wheel_at_url(url: str) -> IndexFile:
    """Describe a wheel that no index lists, from the file name in its URL."""
    file_name = urls.file_name(url)
    _, release, _, tags = parse_wheel_filename(file_name)
    return IndexFile(file_name, url, release, tags)


def accepts_file(requirement: Requirement, file: IndexFile) -> bool:
    """Return whether a file's version is in a requirement's range. Pre-releases count."""
    return requirement.specifier.contains(file.version, prereleases=True)


def exact_pins(files: ChosenFiles) -> list[str]:
    """Return a ``name===version`` pin for each chosen file."""
    return [f"{name}==={file.version}" for name, file in files.items()]
