"""A local package's files, without what is private and what an earlier build left there."""

import json
import os
import re
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.compatibility.overrides import overridden
from envbuild.indexes import urls
from envbuild.indexes.source_archive import MAX_SIZE, Member
from envbuild.locking.sdists.build_requirements import describe, texts_in, texts_of
from envbuild.model.direct_requirement import direct_of
from envbuild.model.request import Request
from envbuild.projects.files.file_selection import (
    LARGE_DATA_HINT,
    Omission,
    ProjectFiles,
    has_private_name,
    project_files,
)
from envbuild.projects.files.missing_files import include_hint
from envbuild.util.errors import BadInputError
from envbuild.util.output_files import MANIFEST
from envbuild.util.secret_files import is_private_key

_BUILD_FILES = ("pyproject.toml", "setup.py")
_LEFT_BY_BUILDS = re.compile(
    r"(build/(lib|temp|bdist)[^/]*|dist|\.eggs)/|(.*/)?[^/]+\.egg-info/|.*\.(o|pyc|cpython-[^/]*\.so)$"
)
_KEY_HEADER_SIZE = 4096
_CONTEXT_FILES = (
    "Dockerfile",
    "envbuild.lock",
    "installers/",
    "builders/",
    "layers/",
    "workloads/",
)


class Gathered(NamedTuple):
    members: dict[str, Member]
    private: list[str]
    """The files that were left out as credentials."""


def folder_members(folder: Path, include: Collection[str] = ()) -> Gathered:
    """Return the files of a package's folder that go into an image, a context or a bundle."""
    found = _package_files(folder, include)
    if not any(name in found.files for name in _BUILD_FILES):
        for name in _BUILD_FILES:
            if name in found.left_out:
                hint = include_hint({found.folder / name: found.left_out[name]})
                raise BadInputError(f"{folder} cannot be built without its {name}.", hint)
    found.check_size(MAX_SIZE, str(folder), LARGE_DATA_HINT)
    members = {name: _member(folder / name, facts) for name, facts in found.files.items()}
    private = [name for name, reason in found.left_out.items() if reason == Omission.PRIVATE]
    return Gathered(members, private)


def left_out_of_packages(request: Request) -> dict[Path, Omission]:
    """Return what is left out of the copies of a request's local folders."""
    left_out = {}
    for text in overridden(request).requirements:
        folder = local_folder(Requirement(text))
        if folder and folder.is_dir():
            found = _package_files(folder, request.include)
            for name, reason in sorted(found.left_out.items()):
                left_out[found.folder / name] = reason
    return left_out


def local_folder(requirement: Requirement) -> Path | None:
    """Return the folder that a requirement such as ``-e .`` names."""
    direct = direct_of(requirement)
    if direct is None or direct.kind != "folder":
        return None
    path = urls.local_path(direct.location)
    return path / (direct.subdirectory or "") if path else None


def local_package_name(requirement: Requirement) -> str | None:
    """Return the name that the package in a local folder or archive gives itself."""
    direct = direct_of(requirement)
    if folder := local_folder(requirement):
        files = {path.name: Member(path) for path in folder.iterdir() if path.is_file()}
        return describe(texts_of(files, None)).name
    if direct and direct.kind == "archive" and (path := urls.local_path(direct.location)):
        return describe(texts_in(path, direct.subdirectory)).name
    return None


def without_private(members: Mapping[str, Member]) -> Gathered:
    private = [name for name, member in members.items() if _is_private(name, member, members)]
    public = {name: members[name] for name in sorted(members.keys() - set(private))}
    return Gathered(public, private)


def _package_files(folder: Path, include: Collection[str]) -> ProjectFiles:
    found = project_files(folder, include, for_image=True)
    rendered = _rendered_files(found)
    found.files = {n: facts for n, facts in found.files.items() if not stat.S_ISDIR(facts.st_mode)}
    all_names = set(found.files)
    for name, facts in list(found.files.items()):
        path = found.folder / name
        if (name in rendered or _LEFT_BY_BUILDS.match(name)) and name not in found.named:
            found.leave_out([name], Omission.BUILD_OUTPUT)
        elif stat.S_ISLNK(facts.st_mode) and _leads_outside(name, os.readlink(path)):
            found.leave_out([name], Omission.OUTSIDE_LINK)
        elif _is_private(name, _member(path, facts), all_names):
            found.leave_out([name], Omission.PRIVATE)
    return found


def _rendered_files(found: ProjectFiles) -> set[str]:
    """Return what ``render`` wrote within the folder, which holds an older copy of its code."""
    subfolders = [name for name, facts in found.files.items() if stat.S_ISDIR(facts.st_mode)]
    rendered: set[str] = set()
    for prefix in ["", *(f"{name}/" for name in subfolders)]:
        context = found.folder / prefix
        if not all(os.path.exists(context / name) for name in ("envbuild.lock", "installers")):
            continue
        try:
            listed = json.loads((context / MANIFEST).read_bytes())["files"]
            rendered.update(prefix + name for name in [MANIFEST, *listed])
        except (OSError, ValueError, LookupError, TypeError):
            starts = tuple(prefix + name for name in _CONTEXT_FILES)
            rendered.update(name for name in found.files if name.startswith(starts))
    return rendered


def _is_private(name: str, member: Member, all_names: Collection[str]) -> bool:
    return has_private_name(name, all_names) or is_private_key(member.read(_KEY_HEADER_SIZE))


def _member(path: Path, facts: os.stat_result) -> Member:
    if stat.S_ISLNK(facts.st_mode):
        return Member(os.fsencode(os.readlink(path)), link=True)
    return Member(path, executable=bool(facts.st_mode & stat.S_IXUSR))


def _leads_outside(name: str, link_target: str) -> bool:
    """Such a link would name a path of this machine, and lead nowhere in an image."""
    target = os.path.normpath(os.path.join(os.path.dirname(name), link_target))
    return os.path.isabs(target) or target.split("/")[0] == ".."
