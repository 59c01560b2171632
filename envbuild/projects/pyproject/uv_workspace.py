"""Find the uv workspace that a project belongs to, and its members."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from envbuild.projects.documents import parse_toml
from envbuild.projects.pyproject.source_tree import SourceTree
from envbuild.projects.pyproject.table_values import get_table, get_texts
from envbuild.util.errors import BadInputError


class UvWorkspace(NamedTuple):
    """A group of projects that share the settings of one root ``pyproject.toml``."""

    root: PurePosixPath
    document: dict[str, Any]
    """The root's ``pyproject.toml``."""
    members: dict[str, PurePosixPath]
    """Each member's folder, by the member's normalised name."""


def find_workspace(document: dict[str, Any], tree: SourceTree) -> UvWorkspace:
    """Return the uv workspace that a project belongs to.

    For a project outside any workspace, return a workspace with no members and that project as
    root.
    """
    if "workspace" not in get_table(document, "tool", "uv"):
        for parent in tree.folder.parents:
            parent_document = _read_pyproject(parent, tree)
            if "workspace" not in get_table(parent_document, "tool", "uv"):
                continue
            folders = _find_member_folders(parent, parent_document, tree)
            if tree.folder in folders:
                members = _read_member_names([parent, *folders], tree)
                return UvWorkspace(parent, parent_document, members)
    folders = _find_member_folders(tree.folder, document, tree)
    return UvWorkspace(tree.folder, document, _read_member_names(folders, tree))


def _find_member_folders(
    root: PurePosixPath, document: dict[str, Any], tree: SourceTree
) -> list[PurePosixPath]:
    workspace = get_table(document, "tool", "uv", "workspace")
    members = []
    for pattern in get_texts(workspace, "members"):
        members += tree.find_projects(root, pattern)
    excluded = []
    for pattern in get_texts(workspace, "exclude"):
        excluded += tree.find_projects(root, pattern)
    return [folder for folder in members if folder not in excluded]


def _read_member_names(folders: list[PurePosixPath], tree: SourceTree) -> dict[str, PurePosixPath]:
    members: dict[str, PurePosixPath] = {}
    for folder in folders:
        project = get_table(_read_pyproject(folder, tree), "project")
        for name in get_texts(project, "name"):
            members[canonicalize_name(name)] = folder
    return members


def _read_pyproject(folder: PurePosixPath, tree: SourceTree) -> dict[str, Any]:
    try:
        return parse_toml(tree.read_file(folder / "pyproject.toml") or "")
    except BadInputError:
        # uv skips an invalid file too. If a required member is lost this way, an error names it.
        return {}
