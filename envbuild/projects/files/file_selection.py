"""Which of a folder's files may leave this machine: in an image, a context, a bundle or a fleet."""

import io
import os
import stat
import tarfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path, PurePath
from typing import Literal

from envbuild.util.errors import BadInputError
from envbuild.util.output_files import MANIFEST
from envbuild.util.progress import human_size
from envbuild.util.secret_files import is_private

MAX_FILES = 200_000
MAX_ARCHIVE_SIZE = 256_000_000

PROJECT_FILE = "envbuild.toml"

# What certify writes into its folder, which may lie within the project's.
PLAN_FILE, SEEN_FILE = "envbuild-plan.json", "envbuild-seen.json"
REPORT_FILES: dict[Literal["html", "junit", "markdown"], str] = {
    "html": "report.html",
    "junit": "junit.xml",
    "markdown": "summary.md",
}
RESULT_ENTRIES = {PLAN_FILE, SEEN_FILE, MANIFEST, "cells", "locks", *REPORT_FILES.values()}

LARGE_DATA_HINT = "Move large data elsewhere, or name it in .gitignore."

_NEVER_LISTED = {".git", "__pycache__"}
# A folder that holds one of these is an environment or a cache.
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Omission(StrEnum):
    """Why a file is left out. Each value continues "... is left out because"."""

    GIT_IGNORED = "git ignores it"
    DOCKER_IGNORED = ".dockerignore excludes it"
    ENVIRONMENT = "it belongs to an environment or a cache"
    BUILD_OUTPUT = "it is the output of an earlier build"
    PRIVATE = "it may hold credentials"
    OUTSIDE_LINK = "it is a link that leads out of the folder"
    UNREADABLE = "it cannot be read"


@dataclass
class ProjectFiles:
    """A folder's contents, by relative path."""

    folder: Path
    files: dict[str, os.stat_result] = field(default_factory=dict)
    """The files, links and subfolders that go along."""
    left_out: dict[str, Omission] = field(default_factory=dict)
    """A subfolder stands for everything in it."""
    named: set[str] = field(default_factory=set)
    """The files that the user named, which no ignore file keeps out."""
    tracked: set[str] = field(default_factory=set)
    """The files that git tracks."""

    def leave_out(self, names: Iterable[str], reason: Omission) -> None:
        for name in list(names):
            del self.files[name]
            self.left_out[name] = reason

    def check_size(self, limit: int, what: str, hint: str) -> None:
        """Refuse files that together exceed ``limit`` bytes, and name the largest."""
        sizes = {name: facts.st_size for name, facts in self.files.items()}
        if sum(sizes.values()) > limit:
            largest = max(sizes, key=sizes.__getitem__)
            raise BadInputError(
                f"{what} holds {human_size(sum(sizes.values()))}, which is over the limit of "
                f"{human_size(limit)}. Its largest file is {largest}.",
                hint,
            )


def select_project_files(
    folder: Path,
    include: Collection[str | Path] = (),
    *,
    for_image: bool = False,
    project: Path | None = None,
) -> ProjectFiles:
    """Decide which of a folder's files go along, and why each of the others does not.

    A file that git ignores stays out, unless ``include`` names that very file. ``for_image`` also
    applies ``.dockerignore``. ``project`` is the project's top folder, if that is not ``folder``.
    """
    # Imported here, since most commands need only this module's constants.
    from envbuild.projects.files.dockerignore import DockerIgnoreRules
    from envbuild.projects.files.gitignore import GitIgnoreRules

    root = folder.resolve()
    found = ProjectFiles(root)
    # A named link is the link itself, and not the file that it leads to.
    named = {path.parent.resolve() / path.name for path in map(Path, include) if path.is_file()}
    above_named = {parent for path in named for parent in path.parents}
    contexts = _docker_contexts(root) if for_image else []
    docker_rules = [DockerIgnoreRules.read(context, root) for context in contexts]

    def omission(path: Path, git_rules: GitIgnoreRules, *, is_folder: bool) -> Omission | None:
        if is_folder and is_environment(path):
            return Omission.ENVIRONMENT
        if git_rules.ignores(path, is_folder=is_folder):
            return Omission.GIT_IGNORED
        if any(rules.excludes(path, is_folder=is_folder) for rules in docker_rules):
            return Omission.DOCKER_IGNORED
        return None

    # Each item is a folder, its rules, and the reason to leave out all in it that is not named.
    pending: list[tuple[str, GitIgnoreRules, Omission | None]] = [
        ("", GitIgnoreRules.for_folder(root, (project or folder).resolve()), None)
    ]
    while pending:
        prefix, git_rules, inherited = pending.pop()
        try:
            entries = list_entries(root / prefix)
        except PermissionError:
            found.left_out[prefix.rstrip("/") or "."] = Omission.UNREADABLE
            continue
        for entry, facts in entries.items():
            name = prefix + entry
            path = root / name
            is_folder = stat.S_ISDIR(facts.st_mode)
            reason = inherited or omission(path, git_rules, is_folder=is_folder)
            if path in named:
                found.named.add(name)
            elif reason and path not in above_named:
                found.left_out[name] = reason
                continue
            found.files[name] = facts
            if is_folder:
                pending.append((f"{name}/", git_rules.enter(path), reason))
            elif git_rules.tracks(path):
                found.tracked.add(name)
        if len(found.files) > MAX_FILES:
            message = f"{folder} has more files than the limit, {MAX_FILES:,}."
            raise BadInputError(message, LARGE_DATA_HINT)
    found.files = dict(sorted(found.files.items()))
    return found


def check_included_paths(paths: Iterable[str | Path], *, allow_folders: bool = False) -> None:
    """Refuse a path given to ``--include`` or ``include`` that names no file."""
    for path in paths:
        if not os.path.exists(path):
            raise BadInputError(f"{path} does not exist, so it cannot be included.")
        if os.path.isdir(path) and not allow_folders:
            raise BadInputError(
                f"{path} is a folder, and an ignored file is included only by its own name.",
                "Name each file, so that nothing private goes along unseen.",
            )


def select_files_for_checks(folder: Path, include: Collection[str | Path]) -> ProjectFiles:
    """Return the files that a worker or a remote engine gets, to run the project's checks."""
    found = select_project_files(folder, include)
    private = []
    for name, facts in found.files.items():
        is_shared = name in found.tracked or name in found.named or stat.S_ISDIR(facts.st_mode)
        if not is_shared and has_private_name(name, found.files):
            private.append(name)
    found.leave_out(private, Omission.PRIVATE)
    return found


def write_project_archive(
    folder: Path, include: Collection[str | Path], archive: tarfile.TarFile, prefix: str
) -> None:
    """Add the files that the checks need to a tar archive, all under ``prefix``."""
    found = select_files_for_checks(folder, include)
    found.check_size(
        MAX_ARCHIVE_SIZE, f"The checks need {folder} elsewhere, and it", LARGE_DATA_HINT
    )
    for name in [".", *found.files]:
        try:
            archive.add(found.folder / name, Path(prefix, name).as_posix(), recursive=False)
        except PermissionError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def pack_project_files(folder: Path, prefix: str, include: Collection[str | Path] = ()) -> bytes:
    """Return the files that the checks need as a tar archive, all under ``prefix``."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        write_project_archive(folder, include, archive, prefix)
    return buffer.getvalue()


def has_private_name(name: str, all_names: Collection[str]) -> bool:
    """Return whether a file's path suggests credentials. A Python package may be ``secrets``."""
    package = f"{os.path.dirname(name)}/__init__.py"
    is_module = name.endswith(".py") and package in all_names and "/." not in f"/{name}"
    return is_private(PurePath(name)) and not is_module


def list_entries(folder: Path) -> dict[str, os.stat_result]:
    """List a folder's files, links and subfolders, without git's, Python's or certify's own."""
    entries = {}
    try:
        names = set(os.listdir(folder)) - _NEVER_LISTED
    except FileNotFoundError:
        return {}
    if PLAN_FILE in names:
        names = {name for name in names - RESULT_ENTRIES if not name.startswith(".partial-")}
    for name in names:
        try:
            facts = (folder / name).lstat()
        except FileNotFoundError:
            continue
        if stat.S_IFMT(facts.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            entries[name] = facts
    return entries


def is_environment(folder: Path) -> bool:
    """Return whether a folder holds installed packages or a cache, and so not the user's work."""
    own_home = os.environ.get("ENVBUILD_HOME")
    if own_home and folder.resolve() == Path(own_home).expanduser().resolve():
        return True
    has_mark = any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)
    return has_mark or folder.name == "node_modules"


def _docker_contexts(package: Path) -> list[Path]:
    """Return the folders from which the user would run ``docker build`` for this package."""
    contexts = [package]
    for parent in package.parents:
        if parent == Path.cwd() or os.path.isfile(parent / PROJECT_FILE):
            contexts.append(parent)
    return contexts


PLAN = PLAN_FILE  # ALIAS
SEEN = SEEN_FILE  # ALIAS
REPORTS = REPORT_FILES  # ALIAS
RESULTS = RESULT_ENTRIES  # ALIAS
MAX_SENT = MAX_ARCHIVE_SIZE  # ALIAS
project_files = select_project_files  # ALIAS
pack = pack_project_files  # ALIAS
files_for_checks = select_files_for_checks  # ALIAS
check_included = check_included_paths  # ALIAS
