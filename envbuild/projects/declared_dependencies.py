"""Hold the dependencies read from a ``pyproject.toml`` or a conda file, in pip's syntax."""

from dataclasses import dataclass, field
from pathlib import Path

from envbuild.projects.locks.locked_package import LockedPackage
from envbuild.projects.pyproject.named_indexes import ProjectIndex


@dataclass
class DeclaredDependencies:
    """The dependencies and settings that one file declares. The file's reader fills it in."""

    lines: list[str] = field(default_factory=list)
    """Lines as in a requirements file. Their paths are relative to the declaring file."""
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    indexes: list[ProjectIndex] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    variables: list[tuple[str, str]] = field(default_factory=list)
    no_binary: list[str] = field(default_factory=list)
    locked_packages: list[LockedPackage] = field(default_factory=list)
    """The Python packages of a lock. They need no entry in ``lines``."""
    conda_pins: list[str] = field(default_factory=list)
    selected_groups: list[str] = field(default_factory=list)
    """The extras and groups in use, with default and included ones. They apply to the lock too."""
    other_files: list[Path] = field(default_factory=list)
    """Further manifests that the reader took dependencies from."""
    requires_python: str | None = None
    default_python: str | None = None
    """The Python versions to use unless the user names one, as a specifier."""
    notes: list[str] = field(default_factory=list)
    """Warnings to show to the user about this file, each a complete sentence."""
    changed: list[tuple[str, str]] = field(default_factory=list)
    """The entries that envbuild changed or ignored, as ``(heading, item)`` pairs for the user."""

    def note_change(self, heading: str, item: str) -> None:
        """Record that envbuild changed or ignored ``item``, an entry of the file.

        ``heading`` says what happened. Items with the same heading are shown to the user together,
        as in "These keys are not read: a, b."
        """
        self.changed.append((heading, item))
