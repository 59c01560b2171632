"""The files of one commit. Nothing is checked out, so no hook, filter or attribute has a say."""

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
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError, quoted

_TIME_LIMIT = 900
_MAX_DEPTH = 5
_BLOCK = 2**20
# git streams a file over the threshold, and holds a smaller one in memory.
_SETTINGS = ("-c", "gc.auto=0", "-c", "maintenance.auto=false", "-c", "core.bigFileThreshold=16m")
_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
_NO_REVISION = re.compile(r"couldn't find remote ref|not our ref|unadvertised|shallow|dumb http")


class Commit(NamedTuple):
    id: str
    members: dict[str, ArchiveMember]
    day: datetime.date


class _FailedError(Exception):
    """What git said."""


@contextmanager
def fetch_commit(
    url: str, revision: str | None, sources: Sources, *, submodules: bool = True
) -> Iterator[Commit]:
    """Fetch a commit, whose files stay on disk for the length of the block.

    ``revision`` is a branch, a tag or a commit. With none, it is the default branch.
    """
    if not shutil.which("git"):
        raise UnavailableError("A git requirement needs git, which is not installed.")
    if revision and not re.fullmatch(r"\w[\w./+-]*", revision):
        raise BadInputError(f"{quoted(revision)} is not a branch, a tag or a commit.")
    env = _environment(sources, is_local=url.startswith("file:"))
    with home.scratch() as blobs:
        yield _fetch(url, revision or "HEAD", env, _MAX_DEPTH if submodules else 0, blobs)


def git_url_without_login(url: str) -> str:
    """Without its login. The ``git@`` of an ssh URL is everybody's."""
    return url if url.startswith("ssh://git@") else urls.without_credentials(url)


def _environment(sources: Sources, *, is_local: bool) -> dict[str, str]:
    # Within a hook these name the repository that is being worked on.
    own = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
    env = {name: value for name, value in os.environ.items() if name not in own}
    env |= sources.proxies | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    # A remote repository's submodule must not read this machine's folders.
    env["GIT_ALLOW_PROTOCOL"] = "https:http:ssh:git" + (":file" if is_local else "")
    if bundle := write_ca_bundle(sources):
        env.setdefault("GIT_SSL_CAINFO", str(bundle))
    return env


def _fetch(url: str, revision: str, env: dict[str, str], depth: int, blobs: Path) -> Commit:
    with tempfile.TemporaryDirectory(dir=blobs) as folder:
        repository = _Repository(Path(folder), env)
        try:
            commit = repository.fetch(url, revision)
            day = repository.day(commit)
            members, linked = repository.tree(commit, git_url_without_login(url), blobs)
            places = (
                repository.submodule_urls(commit) if linked and ".gitmodules" in members else {}
            )
        except _FailedError as error:
            reason = urls.redact(str(error), [url])
            raise UnavailableError(
                f"Cannot get {public_url(url)}: {reason}",
                "Check the URL, and that git can read it.",
            ) from None
    if not url.startswith("file:"):
        env = env | {"GIT_ALLOW_PROTOCOL": env["GIT_ALLOW_PROTOCOL"].removesuffix(":file")}
    for path in sorted(linked.keys() & places.keys()) if depth else ():
        inner = _fetch(_beside(url, places[path]), linked[path], env, depth - 1, blobs)
        members |= {f"{path}/{name}": member for name, member in inner.members.items()}
    return Commit(commit, members, day)


def _beside(url: str, given: str) -> str:
    """A submodule's URL may be relative to its repository's."""
    if not given.startswith(("./", "../")):
        return given
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}{os.path.normpath(f'{parts.path}/{given}')}"


class _Repository(NamedTuple):
    folder: Path
    env: dict[str, str]

    def fetch(self, url: str, revision: str) -> str:
        self._git("init", "--bare", "--template=", ".")
        try:
            self._git("fetch", "--depth=1", "--no-tags", "--", url, revision)
            return self._commit("FETCH_HEAD")
        except _FailedError as error:
            if not _NO_REVISION.search(str(error)):
                raise
        # A short commit id, or a server that hands out only its branches and tags.
        self._git("fetch", "--", url, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        try:
            if revision == "HEAD":
                self._git("fetch", "--", url, "HEAD")
            return self._commit("FETCH_HEAD" if revision == "HEAD" else revision)
        except _FailedError:
            raise BadInputError(
                f"{public_url(url)} has no branch, tag or commit {quoted(revision)}."
            ) from None

    def day(self, commit: str) -> datetime.date:
        stamp = re.search(
            rb"(?m)^committer .* ([0-9]{1,10}) ", self._git("cat-file", "commit", commit)
        )
        return datetime.datetime.fromtimestamp(int(stamp[1]) if stamp else 0, datetime.UTC).date()

    def tree(
        self, commit: str, shown: str, blobs: Path
    ) -> tuple[dict[str, ArchiveMember], dict[str, str]]:
        """Return its files, which are written to ``blobs``, and the commit of each submodule."""
        listed = os.fsdecode(self._git("ls-tree", "-r", "-l", "-z", commit)).split("\0")
        rows = {row.partition("\t")[2]: row.partition("\t")[0].split() for row in listed if row}
        files = {path: row for path, row in rows.items() if row[0] != _SUBMODULE}
        size = sum(int(row[3]) for row in files.values())
        check_source_size(size, shown, "Clone it, and give the folder of its package.")
        self._write_blobs({row[2] for row in files.values()}, blobs)
        members = {
            path: ArchiveMember(blobs / blob_id, mode == _EXECUTABLE, mode == _LINK)
            for path, (mode, _, blob_id, _) in files.items()
        }
        return members, {path: row[2] for path, row in rows.items() if path not in files}

    def submodule_urls(self, commit: str) -> dict[str, str]:
        listed = self._git(
            "config", "--no-includes", f"--blob={commit}:.gitmodules", "--list", "-z"
        )
        given = dict(row.partition("\n")[::2] for row in os.fsdecode(listed).split("\0"))
        names = (key.removesuffix(".path") for key in given if key.endswith(".path"))
        return {
            given[f"{name}.path"]: given[f"{name}.url"] for name in names if f"{name}.url" in given
        }

    def _write_blobs(self, ids: Iterable[str], folder: Path) -> None:
        """Write each blob to a file that is named by its id."""
        with tempfile.TemporaryFile(dir=self.folder) as batch:
            wanted = "".join(f"{blob_id}\n" for blob_id in ids)
            self._git("cat-file", "--batch", given=wanted.encode(), output=batch)
            batch.seek(0)
            for header in iter(batch.readline, b""):
                blob_id, _, size = header.decode().split()
                with (folder / blob_id).open("wb") as blob:
                    for remaining in range(int(size), 0, -_BLOCK):
                        blob.write(batch.read(min(remaining, _BLOCK)))
                batch.read(1)  # A newline follows each blob.

    def _commit(self, name: str) -> str:
        return self._git("rev-parse", "--verify", f"{name}^{{commit}}").decode().strip()

    def _git(self, *words: str, given: bytes = b"", output: IO[bytes] | None = None) -> bytes:
        place = [] if words[0] == "init" else ["--git-dir=."]
        try:
            result = subprocess.run(
                ["git", *place, *_SETTINGS, *words],
                cwd=self.folder,
                env=self.env,
                input=given,
                stdout=output or subprocess.PIPE,
                stderr=subprocess.PIPE,
                timeout=_TIME_LIMIT,
            )
        except subprocess.TimeoutExpired:
            raise _FailedError(f"no answer in {_TIME_LIMIT} s") from None
        if result.returncode != 0:
            lines = result.stderr.decode(errors="replace").splitlines()
            said = [line for line in lines if line.startswith(("fatal:", "error:", "ssh:"))]
            raise _FailedError(" ".join(said[:2] or lines[-1:]))
        return result.stdout


public_url = git_url_without_login  # ALIAS
