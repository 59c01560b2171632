"""A bundle's layout and limits, and reading one. Nothing is written until all of it has passed."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import msgspec

from envbuild.bundles import archive
from envbuild.bundles.archive import CHUNK, Entry, UnsoundError
from envbuild.bundles.failure import result_of
from envbuild.bundles.record import SCHEMA, CommandResult, Record
from envbuild.bundles.spool import MAX_IN_MEMORY, Spool
from envbuild.model.lock import FILE_NAME, Lock, parse_lock
from envbuild.util import home
from envbuild.util.errors import BadInputError, is_disk_full, quoted
from envbuild.util.progress import human_size
from envbuild.util.textfile import versioned_json

RECORD, SUMS, README = "bundle.json", "SHA256SUMS", "README.md"
OUTPUT, CERTIFICATE, IMAGE = "output.txt", "certificate.json", "image.tar"
CONTEXT, FILES = "context/", "files/"
LOCK = CONTEXT + FILE_NAME

MAX_FILES_SIZE = MAX_WHEELS_SIZE = 256_000_000
MAX_IMAGE_SIZE = 64_000_000_000
_LIMITS = {
    "included files": MAX_FILES_SIZE,
    "enclosed packages": MAX_WHEELS_SIZE,
    "image": MAX_IMAGE_SIZE,
    "records": 16_000_000,
}
# Real images shrink to a third or so. A far larger one would only keep its reader busy.
_MAX_RATIO = 20
# What macOS and Windows add to a folder that is unpacked and packed again.
_LITTER = re.compile(r"(^|/)(__MACOSX/|\._[^/]*$|\.DS_Store$|Thumbs\.db$)")
_AGAIN = "Ask its sender for it again."


class Stored(NamedTuple):
    """A member that is too large to hold, and stays in the archive until it is needed."""

    entry: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Bundle:
    path: Path
    record: Record
    lock: Lock
    output: str
    files: Mapping[str, bytes | Path]
    """By their path in the command's working folder. A large one is a file in ``spool``."""
    stored: Mapping[str, Stored]
    spool: Spool = field(default_factory=Spool, compare=False)

    @property
    def result(self) -> CommandResult:
        """Read from the output again, since a later envbuild may pick another line as the error."""
        stated = self.record.result
        return result_of(None if stated.timed_out else stated.exit_code, self.output)

    @property
    def has_image(self) -> bool:
        return IMAGE in self.stored

    @property
    def packages(self) -> dict[str, str]:
        """The file names of the locked packages that it encloses, by member."""
        places = {CONTEXT + place: wheel.file for place, wheel in self.lock.places.items()}
        return {name: file for name, file in places.items() if name in self.stored}

    def unpack(self, destinations: Mapping[str, Path]) -> None:
        """Write stored members to paths of the caller's choosing."""
        wanted = {self.stored[name].entry: name for name in destinations}
        if not wanted:
            return
        needed = sum(self.stored[name].size for name in destinations)
        home.require_space(home.cache_dir("work"), needed, "Unpacking the bundle")
        changed = BadInputError(f"{self.path} changed while it was being read.", "Try again.")
        try:
            with self.path.open("rb") as file, archive.reading(file) as entries:
                for entry in (entry for entry in entries if entry.name in wanted):
                    name = wanted.pop(entry.name)
                    with destinations[name].open("wb") as sink:
                        if entry.size != self.stored[name].size:
                            raise changed
                        if _digest(entry.content, sink) != self.stored[name].sha256:
                            raise changed
                    if not wanted:
                        return
        except UnsoundError as error:
            raise changed from error
        raise changed


def sums(members: Mapping[str, bytes | Path]) -> bytes:
    """As ``sha256sum`` writes them."""
    lines = []
    for name, content in members.items():
        with archive.opened(content) as source:
            lines.append(f"{_digest(source)}  {name}\n")
    return "".join(lines).encode()


def read_bundle(path: Path) -> Bundle:
    """Check a bundle's limits, names, format and hashes, in that order."""
    if path.is_dir():
        raise BadInputError(f"{path} is a folder.", "Give the bundle as it came, not unpacked.")
    try:
        with path.open("rb") as file:
            held, stored = _members(file)
        return _with_large_files(_bundle(path, held, stored))
    except UnsoundError as error:
        raise BadInputError(f"{path} is not a usable bundle: {error}.", _AGAIN) from error
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _with_large_files(bundle: Bundle) -> Bundle:
    """Unpack the large included files, now that the whole archive has been checked."""
    large = {name: bundle.spool.new_path() for name in bundle.stored if name.startswith(FILES)}
    bundle.unpack(large)
    files = {name.removeprefix(FILES): path for name, path in large.items()}
    return replace(bundle, files={**bundle.files, **files})


def _members(file: IO[bytes]) -> tuple[dict[str, bytes], dict[str, Stored]]:
    held: dict[str, bytes] = {}
    stored: dict[str, Stored] = {}
    used, top = Counter[str](), None
    packed_size = os.fstat(file.fileno()).st_size
    with archive.reading(file) as entries:
        for entry in entries:
            top = _top(entry.name) if top is None and not _LITTER.search(entry.name) else top
            name = entry.name.removeprefix(top or "")
            used[kind := _kind(name)] += entry.size
            _check_size(entry, kind, used[kind], packed_size)
            if _LITTER.search(entry.name):
                _digest(entry.content)
            elif name in held or name in stored:
                raise UnsoundError(f"it holds {quoted(name)} twice")
            elif kind in ("image", "enclosed packages") or (
                kind == "included files" and entry.size > MAX_IN_MEMORY
            ):
                stored[name] = Stored(entry.name, entry.size, _digest(entry.content))
            else:
                held[name] = b"".join(iter(lambda: entry.content.read(CHUNK), b""))  # noqa: B023
    return held, stored


def is_litter(name: str) -> bool:
    return bool(_LITTER.search(name))


def _top(name: str) -> str:
    """The folder that all lies in, which someone who packed it again may have left out."""
    first, slash, _ = name.partition("/")
    return first + slash if slash and first + slash not in (CONTEXT, FILES) else ""


def top_folder(path: Path) -> str:
    """The folder that a bundle of this name unpacks into."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", path.name.partition(".")[0]).strip("-")[:60]
    return f"{stem}/" if stem and f"{stem}/" not in (CONTEXT, FILES, "__MACOSX/") else "bundle/"


def _kind(name: str) -> str:
    if name.startswith(FILES):
        return "included files"
    if fnmatchcase(name, f"{CONTEXT}layers/*/*") and not name.endswith(".txt"):
        return "enclosed packages"
    return "image" if name == IMAGE else "records"


def _check_size(entry: Entry, kind: str, total: int, packed_size: int) -> None:
    if total > _LIMITS[kind]:
        raise UnsoundError(
            f"{quoted(entry.name)} takes its {kind} past the limit of {human_size(_LIMITS[kind])}"
        )
    if kind == "image" and total > _MAX_RATIO * packed_size:
        raise UnsoundError(
            f"it is cut short, or its image is over the limit of {_MAX_RATIO} times its own size"
        )


def _digest(source: IO[bytes], sink: IO[bytes] | None = None) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(CHUNK):
        digest.update(chunk)
        if sink:
            sink.write(chunk)
    return digest.hexdigest()


def _bundle(path: Path, held: Mapping[str, bytes], stored: Mapping[str, Stored]) -> Bundle:
    if RECORD not in held:
        raise UnsoundError(f"it has no {RECORD}, so it is cut short or not from `envbuild repro`")
    try:
        # First, since a later format may keep its hashes in another way.
        document = versioned_json(held[RECORD], str(path), "bundle", SCHEMA)
        _check_sums(held, stored)
        record = msgspec.convert(document, Record)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise UnsoundError(f"its {RECORD} is not valid ({error})") from error
    files = {name.removeprefix(FILES): held[name] for name in held if name.startswith(FILES)}
    names = {name.removeprefix(FILES) for name in (*held, *stored) if name.startswith(FILES)}
    folders = {str(parent) for name in names for parent in PurePosixPath(name).parents}
    if both := folders & names:
        raise UnsoundError(f"{quoted(min(both))} is both a file and a folder")
    lock = parse_lock(held[LOCK], f"The lock in {path}")
    output = held[OUTPUT].decode(errors="replace")
    return Bundle(path, record, lock, output, files, stored)


def _check_sums(held: Mapping[str, bytes], stored: Mapping[str, Stored]) -> None:
    found = {name: hashlib.sha256(held[name]).hexdigest() for name in held if name != SUMS}
    found |= {name: member.sha256 for name, member in stored.items()}
    lines = held.get(SUMS, b"").decode(errors="replace").splitlines()
    listed = {line[66:].removeprefix("./"): line[:64] for line in lines}
    for name in (SUMS, LOCK, OUTPUT, *listed):
        if name not in held and name not in stored:
            raise UnsoundError(f"{quoted(name)} is missing, so it was cut short or altered")
    for name, sha256 in found.items():
        if name not in listed:
            raise UnsoundError(f"it was altered: {SUMS} has no hash for {quoted(name)}")
        if listed[name] != sha256:
            raise UnsoundError(f"it was altered: {quoted(name)} does not match its sha256 hash")
