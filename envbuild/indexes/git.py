"""Fetch the files of one git commit.

Nothing is checked out, so no hook, filter or attribute can run code or change a file.
"""

import datetime
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import urlsplit

from envbuild.indexes import urls
from envbuild.indexes.installer_environment import write_ca_bundle
from envbuild.indexes.settings import Sources
from envbuild.indexes.source_archive import ArchiveMember, check_source_size
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.scratch_folders import scratch_folder

_TIMEOUT_SECONDS = 900
_MAX_SUBMODULE_DEPTH = 5
_BLOCK_SIZE = 2**20
_GIT_OPTIONS = (
    *("-c", "gc.auto=0", "-c", "maintenance.auto=false"),
    # git streams a file that is larger than this, and keeps a smaller one in memory.
    *("-c", "core.bigFileThreshold=16m"),
)
_LINK_MODE = "120000"
_SUBMODULE_MODE = "160000"
_EXECUTABLE_MODE = "100755"
# When envbuild runs in a git hook, these point at the user's own repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
_REMOTE_PROTOCOLS = "https:http:ssh:git"
_NEEDS_FULL_FETCH = re.compile(
    r"couldn't find remote ref|not our ref|unadvertised|shallow|dumb http"
)


class GitCommit(NamedTuple):
    """A fetched commit."""

    id: str
    members: dict[str, ArchiveMember]
    """The commit's files, including the files of its submodules, keyed by relative path."""
    day: datetime.date
    """The date of the commit, in UTC."""


class _GitCommandError(Exception):
    """A git command failed. The message is git's own."""


@contextmanager
def fetch_commit(
    url: str, revision: str | None, sources: Sources, *, submodules: bool = True
) -> Iterator[GitCommit]:
    """Fetch a commit from a git repository, and yield it with its files.

    The files stay on disk until the ``with`` block ends. ``revision`` is a branch, a tag or a
    commit id. None means the default branch.
    """
    if not shutil.which("git"):
        raise UnavailableError("A git requirement needs git, which is not installed.")
    if revision and not re.fullmatch(r"\w[\w./+-]*", revision):
        raise BadInputError(f"{quoted(revision)} is not a branch, a tag or a commit.")
    env = _make_git_environment(sources, is_local=url.startswith("file:"))
    depth = _MAX_SUBMODULE_DEPTH if submodules else 0
    with scratch_folder() as blob_folder:
        yield _fetch_with_submodules(url, revision or "HEAD", env, depth, blob_folder)


def git_url_without_login(url: str) -> str:
    """Return the URL without its login. The ``git@`` of an ssh URL is no secret, and stays."""
    return url if url.startswith("ssh://git@") else urls.without_credentials(url)


def _make_git_environment(sources: Sources, *, is_local: bool) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env |= sources.proxies
    env |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    env["GIT_ALLOW_PROTOCOL"] = f"{_REMOTE_PROTOCOLS}:file" if is_local else _REMOTE_PROTOCOLS
    ca_bundle = write_ca_bundle(sources)
    if ca_bundle:
        env.setdefault("GIT_SSL_CAINFO", str(ca_bundle))
    return env


def _fetch_with_submodules(
    url: str, revision: str, env: dict[str, str], depth: int, blob_folder: Path
) -> GitCommit:
    """Fetch a commit, and its submodules down to ``depth`` levels."""
    shown_url = git_url_without_login(url)
    with tempfile.TemporaryDirectory(dir=blob_folder) as folder:
        repository = _BareRepository(Path(folder), env)
        try:
            commit_id = repository.fetch_revision(url, revision)
            day = repository.read_commit_date(commit_id)
            members, submodule_commits = repository.extract_tree(commit_id, shown_url, blob_folder)
            submodule_urls = {}
            if submodule_commits and ".gitmodules" in members:
                submodule_urls = repository.read_submodule_urls(commit_id)
        except _GitCommandError as error:
            reason = urls.redact(str(error), [url])
            hint = "Check the URL, and that git can read it."
            raise UnavailableError(f"Cannot get {shown_url}: {reason}", hint) from None
    if depth == 0:
        return GitCommit(commit_id, members, day)

    if not url.startswith("file:"):
        # A remote repository's submodule must not read this machine's folders.
        env = env | {"GIT_ALLOW_PROTOCOL": _REMOTE_PROTOCOLS}
    for path in sorted(submodule_commits.keys() & submodule_urls.keys()):
        submodule_url = _resolve_submodule_url(url, submodule_urls[path])
        submodule = _fetch_with_submodules(
            submodule_url, submodule_commits[path], env, depth - 1, blob_folder
        )
        for name, member in submodule.members.items():
            members[f"{path}/{name}"] = member
    return GitCommit(commit_id, members, day)


def _resolve_submodule_url(parent_url: str, url: str) -> str:
    """Return a submodule's URL, which ``.gitmodules`` may give relative to its parent's."""
    if not url.startswith(("./", "../")):
        return url
    parent = urlsplit(parent_url)
    path = os.path.normpath(f"{parent.path}/{url}")
    return f"{parent.scheme}://{parent.netloc}{path}"


class _BareRepository(NamedTuple):
    """A temporary bare repository to fetch into."""

    folder: Path
    env: dict[str, str]

    def fetch_revision(self, url: str, revision: str) -> str:
        """Fetch a branch, a tag or a commit, and return the full commit id."""
        self._run_git("init", "--bare", "--template=", ".")
        try:
            self._run_git("fetch", "--depth=1", "--no-tags", "--", url, revision)
            return self._resolve_commit("FETCH_HEAD")
        except _GitCommandError as error:
            if not _NEEDS_FULL_FETCH.search(str(error)):
                raise
        # The revision is a short commit id, or the server offers only whole branches and tags.
        self._run_git("fetch", "--", url, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        try:
            if revision == "HEAD":
                self._run_git("fetch", "--", url, "HEAD")
                return self._resolve_commit("FETCH_HEAD")
            return self._resolve_commit(revision)
        except _GitCommandError:
            raise BadInputError(
                f"{git_url_without_login(url)} has no branch, tag or commit {quoted(revision)}."
            ) from None

    def read_commit_date(self, commit_id: str) -> datetime.date:
        """Return the committer's date, in UTC."""
        commit = self._run_git("cat-file", "commit", commit_id)
        match = re.search(rb"(?m)^committer .* ([0-9]{1,10}) ", commit)
        timestamp = int(match[1]) if match else 0
        return datetime.datetime.fromtimestamp(timestamp, datetime.UTC).date()

    def extract_tree(
        self, commit_id: str, shown_url: str, blob_folder: Path
    ) -> tuple[dict[str, ArchiveMember], dict[str, str]]:
        """Write a commit's files to ``blob_folder``, each named by its git object id.

        Return ``{path: file}`` for the files, and ``{path: commit id}`` for the submodules.
        ``shown_url`` names the repository in error messages.
        """
        members = {}
        submodule_commits = {}
        blob_ids = set()
        total_size = 0
        listing = os.fsdecode(self._run_git("ls-tree", "-r", "-l", "-z", commit_id))
        for row in filter(None, listing.split("\0")):
            details, _, path = row.partition("\t")
            mode, _, object_id, size = details.split()
            if mode == _SUBMODULE_MODE:
                submodule_commits[path] = object_id
                continue
            members[path] = ArchiveMember(
                blob_folder / object_id,
                executable=mode == _EXECUTABLE_MODE,
                link=mode == _LINK_MODE,
            )
            blob_ids.add(object_id)
            total_size += int(size)
        check_source_size(total_size, shown_url, "Clone it, and give the folder of its package.")
        self._write_blobs(blob_ids, blob_folder)
        return members, submodule_commits

    def read_submodule_urls(self, commit_id: str) -> dict[str, str]:
        """Return the URL of each submodule in a commit's ``.gitmodules``, by its path."""
        blob = f"--blob={commit_id}:.gitmodules"
        listing = os.fsdecode(self._run_git("config", "--no-includes", blob, "--list", "-z"))
        config = {}
        for row in listing.split("\0"):
            key, _, value = row.partition("\n")
            config[key] = value
        submodule_urls = {}
        for key, path in config.items():
            url_key = key.removesuffix(".path") + ".url"
            if key.endswith(".path") and url_key in config:
                submodule_urls[path] = config[url_key]
        return submodule_urls

    def _write_blobs(self, blob_ids: Iterable[str], folder: Path) -> None:
        """Write each blob to a file that is named by its id."""
        with tempfile.TemporaryFile(dir=self.folder) as batch:
            request = "".join(f"{blob_id}\n" for blob_id in blob_ids)
            self._run_git("cat-file", "--batch", stdin=request.encode(), stdout=batch)
            batch.seek(0)
            for header in iter(batch.readline, b""):
                blob_id, _, size = header.decode().split()
                with (folder / blob_id).open("wb") as blob:
                    for remaining in range(int(size), 0, -_BLOCK_SIZE):
                        blob.write(batch.read(min(remaining, _BLOCK_SIZE)))
                batch.read(1)  # A newline follows each blob.

    def _resolve_commit(self, name: str) -> str:
        return self._run_git("rev-parse", "--verify", f"{name}^{{commit}}").decode().strip()

    def _run_git(
        self, *arguments: str, stdin: bytes = b"", stdout: IO[bytes] | None = None
    ) -> bytes:
        """Run git in this repository, and return its output.

        If the file ``stdout`` is given, the output is written to that file instead.
        """
        git_dir = [] if arguments[0] == "init" else ["--git-dir=."]
        try:
            result = subprocess.run(
                ["git", *git_dir, *_GIT_OPTIONS, *arguments],
                cwd=self.folder,
                env=self.env,
                input=stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise _GitCommandError(f"no answer in {_TIMEOUT_SECONDS} s") from None
        if result.returncode != 0:
            lines = result.stderr.decode(errors="replace").splitlines()
            errors = [line for line in lines if line.startswith(("fatal:", "error:", "ssh:"))]
            raise _GitCommandError(" ".join(errors[:2] or lines[-1:]))
        return result.stdout
