"""Hold the combined contents of the files given with ``-r``."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import allows_python_series
from envbuild.projects.file_format import FileRole
from envbuild.projects.pyproject.named_indexes import ProjectIndex


class FileRead(NamedTuple):
    """A file that was read, and what it was read for."""

    path: Path
    role: FileRole


@dataclass
class RequirementsFiles:
    """The combined contents of the files given with ``-r``."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    hashes: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a package name and a sha256 digest."""
    conda: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    variables: list[tuple[str, str]] = field(default_factory=list)
    no_binary: list[str] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)
    conda_pins: list[str] = field(default_factory=list)
    requires_python: list[str] = field(default_factory=list)
    default_python: str | None = None
    """The range in ``.python-version``. It applies only if no other setting names a Python."""
    pythons_with_wheels: list[str] = field(default_factory=list)
    """Clauses that rule out the Pythons for which a lock lacks wheels. These too are a default."""
    cuda: str | None = None
    cudnn: str | None = None
    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    no_index: bool = False
    indexes: list[ProjectIndex] = field(default_factory=list)
    """The indexes that a ``pyproject.toml`` defines."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about the entries that envbuild changed or ignored."""
    files_read: list[FileRead] = field(default_factory=list)
    """Every file that was read, including the locks and other files that the given ones bring."""

    def extend(self, other: "RequirementsFiles") -> None:
        """Add the contents of files that were read later."""
        for name, value in vars(other).items():
            if isinstance(value, list):
                getattr(self, name).extend(value)
            elif value:
                setattr(self, name, value)

    @property
    def allowed_python_range(self) -> str:
        """The Python versions that every file allows, or ``""`` if none sets a limit."""
        return ",".join(filter(None, self.requires_python))

    def choose_python_range(self, matrix: Matrix) -> str:
        """Return the Python versions to choose from, if the user names none."""
        allowed = self.allowed_python_range
        for preferred in (self.default_python, ",".join(self.pythons_with_wheels)):
            narrowed = ",".join(filter(None, [allowed, preferred]))
            if preferred and allows_any_python(narrowed, matrix):
                return narrowed
        return allowed


def allows_any_python(specifier: str, matrix: Matrix) -> bool:
    """Return whether a range includes one of the Python series that an image can have."""
    return any(allows_python_series(specifier, python) for python in matrix.pythons)
