"""Whether the project's folder has changed since its checks ran.

A check can read any file of the folder, also one that git ignores. Checks write there too: a file
that appeared during a run is taken for their output, and is no change until something else
touches it.
"""

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from envbuild.indexes.local_folders import sha256_of
from envbuild.projects.files.file_selection import (
    MAX_FILES,
    SEEN,
    is_environment,
    list_entries,
    project_files,
)
from envbuild.util import home
from envbuild.util.errors import BadInputError

# Untracked data past these limits is compared by size and time, since reading it takes too long.
_MAX_HASHED_FILE = 32 * 2**20
_MAX_HASHED_IGNORED_SIZE = 2**30
_MAX_HASHED_IGNORED_FILES = 20_000
_SLACK_NS = 10**9

_Stamp = tuple[int, int]
"""A file's size and change time. Unlike the modification time, ``cp -p`` cannot set that back."""


class _Seen(Struct):
    """Hashes stand for names, since results get published and a name need not be UTF-8."""

    inputs: dict[str, str]
    outputs: dict[str, _Stamp] | None = None
    """None while a run goes on, or if it was killed. The file's time says how long it lived."""


class _Byproducts(Struct):
    """The hashed names of what any run on this machine left in the project's folder."""

    outputs: set[str] = set()
    logs: set[str] = set()
    """The files that the output of ``certify`` itself went to."""


class Changes:
    """The state of a project's folder at the start of a run."""

    def __init__(self, project_file: Path, results: Path) -> None:
        self._folder, self._project_file = project_file.parent, project_file.name
        self._seen_file = results / SEEN
        self._byproducts_file = home.data_dir("byproducts") / _hash(str(self._folder.resolve()))
        self._byproducts = self._read_byproducts()
        listing = project_files(self._folder)
        self._tracked = listing.tracked
        self._listed = {
            n: facts for n, facts in listing.files.items() if not stat.S_ISDIR(facts.st_mode)
        }

        self.is_complete = True
        """False if there are too many files to compare. No earlier result is then kept."""
        stamps = self._stamps()
        earlier, last_alive = self._read_seen()
        for name in self._earlier_outputs(stamps, earlier, last_alive):
            del stamps[name]
            self._byproducts.outputs.add(_hash(name))
        self._hashed = self._files_to_hash(stamps, ignored=stamps.keys() - listing.files.keys())
        self._inputs = {name: (stamp, self._content(name)) for name, stamp in stamps.items()}
        self._seen = {_hash(name): content for name, (_, content) in self._inputs.items()}

        self.digest = _digest(self._seen) if self.is_complete else uuid.uuid4().hex[:16]
        """Of all that the checks may read on this machine."""
        revision = {}
        for name in filter(self._is_in_revision, stamps.keys() & listing.files.keys()):
            stamp, content = self._inputs[name]
            revision[_hash(name)] = content if name in self._hashed else str(stamp[0])
        self.revision = _digest(revision)
        """Of the files that every checkout of this commit has, whichever machine it is on."""
        changed = (n for n, (_, now) in self._inputs.items() if earlier.inputs.get(_hash(n)) != now)
        self.example = next(changed, None) if last_alive else None
        """A file that is new or different since the last run."""

    def begin(self) -> None:
        home.write_atomic(self._seen_file, msgspec.json.encode(_Seen(self._seen)))
        self._write_byproducts()

    def tick(self) -> None:
        with suppress(OSError):
            self._seen_file.touch()

    def still_hold(self) -> bool:
        """Whether the inputs are yet what the digest says, since checks see the live folder."""
        return all(
            self._stamp(name) == stamp or self._content(name) == content
            for name, (stamp, content) in self._inputs.items()
        )

    def end(self) -> None:
        with suppress(BadInputError):
            new = {_hash(n): stamp for n, stamp in self._stamps().items() if n not in self._inputs}
            home.write_atomic(self._seen_file, msgspec.json.encode(_Seen(self._seen, new)))
            self._byproducts.outputs.update(new)
            self._write_byproducts()

    def _earlier_outputs(
        self, stamps: Mapping[str, _Stamp], earlier: _Seen, last_alive: int
    ) -> list[str]:
        """Return the files that the last run's checks wrote, and that are untouched since."""
        outputs = []
        for name, stamp in stamps.items():
            # A test that was added or checked out during a long run must not pass for output.
            if _hash(name) in earlier.inputs or name in self._tracked or name.endswith(".py"):
                continue
            if earlier.outputs is None:
                is_output = stamp[1] <= last_alive + _SLACK_NS
            else:
                is_output = earlier.outputs.get(_hash(name)) == stamp
            if is_output:
                outputs.append(name)
        return outputs

    def _files_to_hash(self, stamps: Mapping[str, _Stamp], ignored: set[str]) -> set[str]:
        small = {name for name, (size, _) in stamps.items() if size <= _MAX_HASHED_FILE}
        sizes = [stamps[name][0] for name in small & ignored]
        if len(sizes) > _MAX_HASHED_IGNORED_FILES or sum(sizes) > _MAX_HASHED_IGNORED_SIZE:
            small -= ignored
        return small | self._tracked

    def _is_in_revision(self, name: str) -> bool:
        if name in self._tracked or name.endswith(".py"):
            return True
        # With no repository to ask, it is every file that no run has left behind.
        return not self._tracked and _hash(name) not in self._byproducts.outputs

    def _read_seen(self) -> tuple[_Seen, int]:
        with suppress(OSError, msgspec.MsgspecError, UnicodeError):
            seen = msgspec.json.decode(self._seen_file.read_bytes(), type=_Seen)
            return seen, self._seen_file.stat().st_mtime_ns
        return _Seen({}, {}), 0

    def _read_byproducts(self) -> _Byproducts:
        with suppress(OSError, msgspec.MsgspecError, UnicodeError):
            return msgspec.json.decode(self._byproducts_file.read_bytes(), type=_Byproducts)
        return _Byproducts()

    def _write_byproducts(self) -> None:
        # Another shard may have added to the file meanwhile.
        stored = self._read_byproducts()
        stored.outputs |= self._byproducts.outputs
        stored.logs |= self._byproducts.logs
        home.write_atomic(self._byproducts_file, msgspec.json.encode(stored))

    def _stamps(self) -> dict[str, _Stamp]:
        """Return every file but the project file, which is in each cell's question, and logs."""
        files = dict(islice(_walk(self._folder), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            self.is_complete = False
        # Cutting the walk short must not lose the project's own files.
        files |= self._listed
        own_output = _own_output_files()
        stamps = {}
        for name, facts in sorted(files.items()):
            if (facts.st_dev, facts.st_ino) in own_output:
                self._byproducts.logs.add(_hash(name))
                continue
            is_old_log = _hash(name) in self._byproducts.logs and name not in self._tracked
            if name != self._project_file and not is_old_log:
                stamps[name] = self._stamp(name)
        return stamps

    def _stamp(self, name: str) -> _Stamp:
        with suppress(OSError):
            facts = (self._folder / name).stat()
            return facts.st_size, facts.st_ctime_ns
        return 0, 0

    def _content(self, name: str) -> str:
        path = self._folder / name
        with suppress(OSError):
            if not path.is_file():
                return _hash(os.readlink(path))
            if name in self._hashed:
                return _hash(f"{sha256_of(path)} {path.stat().st_mode & stat.S_IXUSR}")
        return _hash(str(self._stamp(name)))


def _walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """List what a check sees in the mounted folder, without environments and caches."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        with suppress(PermissionError):
            for entry, facts in list_entries(folder / prefix).items():
                if not stat.S_ISDIR(facts.st_mode):
                    yield prefix + entry, facts
                elif not is_environment(folder / prefix / entry):
                    pending.append(f"{prefix}{entry}/")


def _own_output_files() -> set[tuple[int, int]]:
    """Return the device and inode of each file that this command's output goes to."""
    found = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            facts = os.fstat(descriptor)
            found.add((facts.st_dev, facts.st_ino))
            if stat.S_ISFIFO(facts.st_mode):
                found |= _files_written_by_readers(facts)
    return found


def _files_written_by_readers(pipe: os.stat_result) -> set[tuple[int, int]]:
    """Find the log in ``envbuild certify | tee run.log``. Only Linux has ``/proc`` to tell."""
    found = set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            if not os.path.samestat((descriptors / "0").stat(), pipe):
                continue
            for link in descriptors.iterdir():
                if link.lstat().st_mode & stat.S_IWUSR:
                    facts = link.stat()
                    found.add((facts.st_dev, facts.st_ino))
    return found


def _digest(contents: Mapping[str, str]) -> str:
    return _hash(msgspec.json.encode(sorted(contents.items())).decode())


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
