"""Decide which files git ignores.

The git program is never run: it may be missing, it refuses a repository that another user owns, and
it runs commands from a repository's configuration. Dulwich only reads the files.
"""

import codecs
import io
import os
import re
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from dulwich import wildmatch
from dulwich.config import ConfigFile, StackedConfig, get_xdg_config_home_path
from dulwich.errors import ChecksumMismatch
from dulwich.ignore import Pattern, read_ignore_patterns
from dulwich.index import Index, UnsupportedIndexFormat
from dulwich.object_format import get_object_format

from envbuild.util.errors import BadInputError

_MAX_FILE_SIZE = 4 * 2**20
_DAMAGED_INDEX_ERRORS = (AssertionError, ChecksumMismatch, UnsupportedIndexFormat, struct.error)


class GitRepository:
    """Reads a git checkout's configuration and tracked files, also in submodules and worktrees."""

    def __init__(self, root: Path, git_folder: Path) -> None:
        self.root = root
        self._git_folder = git_folder
        # A linked work tree has its own index, and shares the configuration of the main one.
        shared = os.fsdecode(read_ignore_file(git_folder / "commondir").strip())
        self.shared_folder = git_folder / shared

    @classmethod
    def open_at(cls, root: Path) -> Self | None:
        """Return the repository whose top folder is ``root``, if there is one."""
        git_folder = root / ".git"
        # In a submodule or a linked work tree, .git is a file that points to the real folder.
        if os.path.isfile(git_folder):
            pointer = read_ignore_file(git_folder).removeprefix(b"gitdir:").strip()
            git_folder = root / os.fsdecode(pointer)
        return cls(root, git_folder) if os.path.isfile(git_folder / "HEAD") else None

    @cached_property
    def config(self) -> StackedConfig:
        """The repository's configuration, on top of the user's and the system's."""
        return _read_config([self.shared_folder / "config"], self._git_folder)

    def tracks(self, path: Path) -> bool:
        """Return whether git tracks this file, or any file below this folder."""
        return path in self._tracked_paths

    @cached_property
    def _tracked_paths(self) -> set[Path]:
        hash_name = b"sha1"
        with suppress(KeyError):
            hash_name = self.config.get(b"extensions", b"objectformat")
        index_file = self._git_folder / "index"
        if not os.path.isfile(index_file):
            return set()
        try:
            object_format = get_object_format(hash_name.decode())
            names = list(Index(index_file, object_format=object_format))
        except (OSError, ValueError, *_DAMAGED_INDEX_ERRORS):
            # Without an index, every file that matches a pattern is left out, which is safe.
            return set()
        tracked: set[Path] = set()
        for name in names:
            path = self.root / os.fsdecode(name)
            while path not in tracked and path != self.root:
                tracked.add(path)
                path = path.parent
        return tracked


class _GitRule(NamedTuple):
    pattern: Pattern
    prefix: bytes
    """The folder that the pattern is relative to, with a slash at its end."""


@dataclass(frozen=True)
class GitIgnoreRules:
    """The ignore rules for the entries of one folder. A later rule overrides an earlier one."""

    repository: GitRepository | None
    rules: tuple[_GitRule, ...]
    ignore_case: bool
    folder_is_ignored: bool = False
    """Whether the folder itself is ignored. If so, no rule can bring back a file inside it."""

    @classmethod
    def for_folder(cls, folder: Path, project: Path) -> "GitIgnoreRules":
        """Collect the ignore rules for ``folder``, from it and from the folders above it.

        The rules start at the top of its repository, or at ``/`` if it is in no repository.

        ``project`` is the top folder of the project, and a rule that ignores that whole folder is
        dropped. Such a rule only says that the project is not part of the surrounding repository,
        as when a home folder is kept in git. It does not say which of the project's files are
        unwanted.
        """
        ancestors = [folder, *folder.parents]
        repository = next(filter(None, map(GitRepository.open_at, ancestors)), None)
        top = repository.root if repository else ancestors[-1]
        rules = cls._for_top_folder(top, repository)
        below_top = ancestors[: ancestors.index(top)]
        for path in reversed(below_top):
            if project.is_relative_to(path):
                rules = rules._without_rules_that_ignore(path)
            rules = rules.for_subfolder(path)
        return rules

    def for_subfolder(self, subfolder: Path) -> "GitIgnoreRules":
        """Return the rules that apply inside a subfolder. A nested repository inherits no rules."""
        repository = GitRepository.open_at(subfolder)
        if repository:
            return self._for_top_folder(subfolder, repository)
        is_ignored = self._matches_patterns(subfolder, is_folder=True)
        entered = replace(self, folder_is_ignored=is_ignored)
        return entered._with_file(subfolder / ".gitignore", subfolder)

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        """Return whether git ignores a path in this folder. A tracked path is never ignored."""
        return self._matches_patterns(path, is_folder=is_folder) and not self.tracks(path)

    def tracks(self, path: Path) -> bool:
        """Return whether git tracks this file, or any file below this folder."""
        return self.repository is not None and self.repository.tracks(path)

    def _matches_patterns(self, path: Path, *, is_folder: bool) -> bool:
        return self.folder_is_ignored or bool(self._find_ignoring_rule(path, is_folder=is_folder))

    @classmethod
    def _for_top_folder(cls, top: Path, repository: GitRepository | None) -> "GitIgnoreRules":
        config = repository.config if repository else _read_config([], None)
        ignore_case = False
        with suppress(ValueError):
            ignore_case = config.get_boolean(b"core", b"ignorecase", False)
        global_excludes = get_xdg_config_home_path("git", "ignore")
        with suppress(KeyError):
            global_excludes = os.fsdecode(config.get(b"core", b"excludesfile"))
        files = [top / os.path.expanduser(global_excludes)]
        if repository:
            files.append(repository.shared_folder / "info" / "exclude")
        files.append(top / ".gitignore")
        rules = cls(repository, (), ignore_case)
        for file in files:
            rules = rules._with_file(file, top)
        return rules

    def _with_file(self, file: Path, base: Path) -> "GitIgnoreRules":
        """Add the patterns of an ignore file, which are relative to the folder ``base``."""
        prefix = os.fsencode(os.path.join(base, ""))
        rules = list(self.rules)
        for line in read_ignore_patterns(io.BytesIO(read_ignore_file(file))):
            # In git too, a malformed pattern matches nothing.
            with suppress(wildmatch.MalformedPattern):
                rules.append(_GitRule(Pattern(line, self.ignore_case), prefix))
        return replace(self, rules=tuple(rules))

    def _find_ignoring_rule(self, path: Path, *, is_folder: bool) -> _GitRule | None:
        name = os.fsencode(path)
        for rule in reversed(self.rules):
            if rule.pattern.matches(name.removeprefix(rule.prefix), is_folder):
                return rule if rule.pattern.is_exclude else None
        return None

    def _without_rules_that_ignore(self, folder: Path) -> "GitIgnoreRules":
        remaining = self
        while True:
            rule = remaining._find_ignoring_rule(folder, is_folder=True)
            if rule is None or self.tracks(folder):
                return remaining
            other_rules = tuple(other for other in remaining.rules if other is not rule)
            remaining = replace(remaining, rules=other_rules)


def read_ignore_file(path: Path) -> bytes:
    """Return an ignore file's content, which is empty if there is no such file."""
    if not os.path.isfile(path):
        return b""
    hint = "envbuild needs it to tell which files must stay on this machine."
    try:
        if path.stat().st_size > _MAX_FILE_SIZE:
            raise BadInputError(f"{path} is larger than the limit of 4 MiB.", hint)
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.", hint) from error


def _read_config(repository_files: list[Path], git_folder: Path | None) -> StackedConfig:
    """Read a repository's configuration, then the user's, then the system's."""
    user_files = [os.path.expanduser("~/.gitconfig"), get_xdg_config_home_path("git", "config")]
    if "GIT_CONFIG_GLOBAL" in os.environ:
        user_files = [os.environ["GIT_CONFIG_GLOBAL"]]
    system_file = os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")
    conditions = {"gitdir:": lambda pattern: _matches_git_folder(pattern, git_folder)}
    configs = []
    for path in [*map(str, repository_files), *user_files, system_file]:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            continue
        try:
            configs.append(ConfigFile.from_path(path, condition_matchers=conditions))
        except ValueError as error:
            raise BadInputError(
                f"{path} is not a valid git configuration.",
                "envbuild reads it to tell which files git ignores. Correct it.",
            ) from error
    return StackedConfig(configs)


def _matches_git_folder(pattern: str, git_folder: Path | None) -> bool:
    """Evaluate the condition of an ``[includeIf "gitdir:PATTERN"]`` section."""
    if git_folder is None:
        return False
    pattern = os.path.expanduser(pattern)
    if not pattern.startswith("/"):
        pattern = f"**/{pattern}"
    if pattern.endswith("/"):
        pattern += "**"
    with suppress(wildmatch.MalformedPattern):
        expression = wildmatch.translate(os.fsencode(pattern))
        return bool(re.fullmatch(expression, os.fsencode(git_folder.resolve())))
    return False
