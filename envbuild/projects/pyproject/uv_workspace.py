"""The uv workspace that a project belongs to."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from envbuild.projects.documents import parse_toml
from envbuild.projects.pyproject.source_tree import SourceTree
from envbuild.projects.pyproject.table_values import table, texts
from envbuild.util.errors import BadInputError


class Workspace(NamedTuple):
    root: PurePosixPath
    document: dict[str, Any]
    """The root's ``pyproject.toml``."""
    members: dict[str, PurePosixPath]
    """Each member's folder, by its normalised name."""


def find_workspace(document: dict[str, Any], tree: SourceTree) -> Workspace:
    """Return the project's workspace. A project outside any is a workspace of its own."""
    if "workspace" not in table(document, "tool", "uv"):
        for parent in tree.folder.parents:
            outer = _read_pyproject(parent, tree)
            if "workspace" not in table(outer, "tool", "uv"):
                continue
            folders = _member_folders(parent, outer, tree)
            if tree.folder in folders:
                return Workspace(parent, outer, _by_name([parent, *folders], tree))
    folders = _member_folders(tree.folder, document, tree)
    return Workspace(tree.folder, document, _by_name(folders, tree))


def _member_folders(
    root: PurePosixPath, document: dict[str, Any], tree: SourceTree
) -> list[PurePosixPath]:
    workspace = table(document, "tool", "uv", "workspace")
    members, excluded = [], []
    for pattern in texts(workspace, "members"):
        members += tree.find_projects(root, pattern)
    for pattern in texts(workspace, "exclude"):
        excluded += tree.find_projects(root, pattern)
    return [folder for folder in members if folder not in excluded]


def _by_name(folders: list[PurePosixPath], tree: SourceTree) -> dict[str, PurePosixPath]:
    members: dict[str, PurePosixPath] = {}
    for folder in folders:
        for name in texts(table(_read_pyproject(folder, tree), "project"), "name"):
            members[canonicalize_name(name)] = folder
    return members


def _read_pyproject(folder: PurePosixPath, tree: SourceTree) -> dict[str, Any]:
    try:
        return parse_toml(tree.read_file(folder / "pyproject.toml") or "")
    except BadInputError:
        # uv passes over these too. A member that is missed because of it is refused by name.
        return {}
