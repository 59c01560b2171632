"""What a file in another format says, put in pip's terms."""

from dataclasses import dataclass, field

from envbuild.projects.pyproject.named_indexes import ProjectIndex


@dataclass
class DeclaredDependencies:
    lines: list[str] = field(default_factory=list)
    """As in a requirements file. Their paths start at the declaring file's folder."""
    unknown: dict[str, str] = field(default_factory=dict)
    """The conda packages that no table pairs with a project on the index, each with its line."""
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    indexes: list[ProjectIndex] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    requires_python: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    notes: list[str] = field(default_factory=list)
    changed: list[tuple[str, str]] = field(default_factory=list)
    """The start of a sentence, and a package to list after it."""


Declared = DeclaredDependencies  # ALIAS
