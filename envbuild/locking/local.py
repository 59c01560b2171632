"""A local folder's files, less what is private and what an earlier build left there."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from envbuild.credentials import is_private, is_private_key
from envbuild.errors import BadInputError
from envbuild.inputs.folder import project_files
from envbuild.sources.snapshot import Member, check_size

_LEFT_BY_BUILDS = re.compile(
    r"(build/(lib|temp|bdist)[^/]*|dist|\.eggs)/|(.*/)?[^/]+\.egg-info/|.*\.(o|pyc|cpython-[^/]*\.so)$"
)
# An editable package finds its data in the mounted folder.
_MAX_EDITABLE_FILE = 5_000_000
_HINT = "Move large data elsewhere, or in a git repository, name it in .gitignore."


class Gathered(NamedTuple):
    members: dict[str, Member]
    private: list[str]
    """The files that were left out as credentials."""


def folder_members(folder: Path, *, editable: bool) -> Gathered:
    found = project_files(folder)
    # What `render` wrote there holds a copy of this very folder.
    contexts = tuple(n.removesuffix("envbuild.lock") for n in found if n.endswith("/envbuild.lock"))
    contexts = tuple(prefix for prefix in contexts if f"{prefix}installers" in found)
    files = {
        name: facts
        for name, facts in found.items()
        if not (stat.S_ISDIR(facts.st_mode) or _LEFT_BY_BUILDS.match(name))
        and not (name.startswith(contexts) or (editable and facts.st_size > _MAX_EDITABLE_FILE))
    }
    check_size(sum(facts.st_size for facts in files.values()), str(folder), _HINT)
    try:
        members = {name: _member(folder / name, facts) for name, facts in files.items()}
    except OSError as error:
        raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return without_private({name: m for name, m in members.items() if _stays_within(name, m)})


def without_private(members: Mapping[str, Member]) -> Gathered:
    def is_code(name: str) -> bool:
        """A Python package may well be called ``secrets`` or ``token``."""
        package = f"{os.path.dirname(name)}/__init__.py"
        return name.endswith(".py") and package in members and "/." not in f"/{name}"

    private = [
        name
        for name, member in members.items()
        if (is_private(PurePath(name)) and not is_code(name)) or is_private_key(member.read(4096))
    ]
    return Gathered({n: m for n, m in members.items() if n not in set(private)}, private)


def _member(path: Path, facts: os.stat_result) -> Member:
    if stat.S_ISLNK(facts.st_mode):
        return Member(os.fsencode(os.readlink(path)), link=True)
    return Member(path, executable=bool(facts.st_mode & stat.S_IXUSR))


def _stays_within(name: str, member: Member) -> bool:
    """A link that leads out would name a path of this machine, and lead nowhere in an image."""
    if not member.link:
        return True
    target = os.path.normpath(os.path.join(os.path.dirname(name), member.link_target))
    return not os.path.isabs(target) and target.split("/")[0] != ".."
