"""Whether the project's folder has changed since its checks ran.

Checks write into that folder themselves. A file that appeared during a run is taken for their
output, and is no change for as long as nothing else touches it.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR, S_IXUSR

import msgspec
from msgspec import Struct

from envbuild import home
from envbuild.errors import BadInputError
from envbuild.inputs.folder import SEEN, project_files
from envbuild.sources.local import sha256_of

# A larger file is data, and is known by its size and time.
_READ_WHOLE = 32 * 2**20
_SLACK_NS = 10**9

_Stamp = tuple[int, int]


class _Seen(Struct):
    """Hashes stand for names, since results get published and a name need not be UTF-8."""

    inputs: dict[str, str]
    outputs: dict[str, _Stamp] | None = None
    """None while a run goes on, or if it was killed. The file's time says how long it lived."""


class Changes:
    def __init__(self, project_file: Path, results: Path) -> None:
        self._folder, self._project_file = project_file.parent, project_file.name
        self._note = results / SEEN
        stamps, (earlier, last_alive) = self._stamps(), self._earlier()
        # A test that its author added during a long run must not pass for output.
        new = (n for n in stamps if _hash(n) not in earlier.inputs and not n.endswith(".py"))
        if earlier.outputs is None:
            outputs = {name for name in new if stamps[name][1] <= last_alive + _SLACK_NS}
        else:
            outputs = {name for name in new if earlier.outputs.get(_hash(name)) == stamps[name]}
        self._inputs = {n: (s, self._content(n)) for n, s in stamps.items() if n not in outputs}
        self._seen = {_hash(name): content for name, (_, content) in self._inputs.items()}
        self.digest = _hash(msgspec.json.encode(self._seen).decode())
        """Of all that the checks may read."""
        changed = (n for n, (_, now) in self._inputs.items() if earlier.inputs.get(_hash(n)) != now)
        self.example = next(changed, None) if last_alive else None
        """A file that is new or different since the last run."""

    def begin(self) -> None:
        home.write_atomic(self._note, msgspec.json.encode(_Seen(self._seen)))

    def tick(self) -> None:
        with suppress(OSError):
            self._note.touch()

    def still_hold(self) -> bool:
        """Whether the inputs are yet what the digest says, since checks see the live folder."""
        return all(
            self._stamp(name) == stamp or self._content(name) == content
            for name, (stamp, content) in self._inputs.items()
        )

    def end(self) -> None:
        with suppress(BadInputError):
            new = {_hash(n): stamp for n, stamp in self._stamps().items() if n not in self._inputs}
            home.write_atomic(self._note, msgspec.json.encode(_Seen(self._seen, new)))

    def _earlier(self) -> tuple[_Seen, int]:
        with suppress(OSError, msgspec.MsgspecError, UnicodeError):
            seen = msgspec.json.decode(self._note.read_bytes(), type=_Seen)
            return seen, self._note.stat().st_mtime_ns
        return _Seen({}, {}), 0

    def _stamps(self) -> dict[str, _Stamp]:
        """Less the logs, and wherever this very command's output goes."""
        streams = []
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                streams.append(os.fstat(stream.fileno()))
        return {
            name: self._stamp(name)
            for name, facts in project_files(self._folder).files.items()
            # What the project file says of a cell is in that cell's question.
            if name != self._project_file
            and not (S_ISDIR(facts.st_mode) or name.endswith((".log", "nohup.out")))
            and not any(os.path.samestat(facts, stream) for stream in streams)
        }

    def _stamp(self, name: str) -> _Stamp:
        with suppress(OSError):
            facts = (self._folder / name).stat()
            return facts.st_size, facts.st_mtime_ns
        return 0, 0

    def _content(self, name: str) -> str:
        path = self._folder / name
        with suppress(OSError):
            if path.is_file() and (facts := path.stat()).st_size <= _READ_WHOLE:
                return _hash(f"{sha256_of(path)} {facts.st_mode & S_IXUSR}")
            if not path.is_file():
                return _hash(os.readlink(path))
        return _hash(str(self._stamp(name)))


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
