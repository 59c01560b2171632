"""Read and validate a bundle. Nothing is written to disk until the whole archive is validated."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from envbuild.bundles import layout
from envbuild.bundles.archive import CHUNK_SIZE, ArchiveEntry, InvalidArchiveError, read_entries
from envbuild.bundles.failure import summarize_result
from envbuild.bundles.layout import CHECKSUMS_FILE, FILES_FOLDER, RECORD_FILE
from envbuild.bundles.record import SCHEMA, BundleRecord, CommandResult
from envbuild.bundles.spool import MAX_IN_MEMORY, Spool
from envbuild.model.lock import Lock, parse_lock
from envbuild.util.errors import BadInputError, is_disk_full, quoted
from envbuild.util.file_writing import FileContent
from envbuild.util.paths import cache_dir, require_free_space
from envbuild.util.progress import human_size
from envbuild.util.textfile import decode_versioned_json

# The kinds of file in a bundle. Each has its own size limit, and error messages use these names.
_FILES, _PACKAGES, _IMAGE, _RECORDS = "included files", "enclosed packages", "image", "records"
_SIZE_LIMITS = {
    _FILES: layout.MAX_FILES_SIZE,
    _PACKAGES: layout.MAX_PACKAGES_SIZE,
    _IMAGE: layout.MAX_IMAGE_SIZE,
    _RECORDS: layout.MAX_RECORDS_SIZE,
}
# A real image compresses to about a third of its size. A far higher ratio suggests an archive that
# was made to waste the reader's time.
_MAX_COMPRESSION_RATIO = 20


class LargeMember(NamedTuple):
    """A large file in a bundle, which stays in the archive until it is needed."""

    entry_name: str
    """The file's name in the archive, including the archive's top-level folder."""
    size: int
    sha256: str


@dataclass(frozen=True)
class Bundle:
    """A bundle whose limits, format and checksums have been validated."""

    path: Path
    record: BundleRecord
    lock: Lock
    output: str
    files: Mapping[str, FileContent]
    """The sender's scripts and data files, keyed by their path in the command's working folder."""
    large_members: Mapping[str, LargeMember]
    spool: Spool = field(default_factory=Spool, compare=False)
    """A temporary folder for those of ``files`` that are too large to keep in memory."""

    @property
    def result(self) -> CommandResult:
        """How the command ended on the machine that made the bundle.

        The error line is extracted again from the recorded output. The stored one is not used,
        because another version of envbuild may have picked a different line.
        """
        recorded = self.record.result
        return summarize_result(None if recorded.timed_out else recorded.exit_code, self.output)

    @property
    def has_image(self) -> bool:
        """Whether the bundle was made with ``--with-image``."""
        return layout.IMAGE_FILE in self.large_members

    @property
    def packages(self) -> dict[str, str]:
        """The package files in the bundle, as a mapping from path in the bundle to file name."""
        packages = {}
        for path, package in self.lock.files_by_context_path.items():
            if layout.CONTEXT_FOLDER + path in self.large_members:
                packages[layout.CONTEXT_FOLDER + path] = package.file
        return packages

    def extract_members(self, destinations: Mapping[str, Path]) -> None:
        """Extract large files from the archive, and verify their checksums again.

        ``destinations`` maps each file's name in the bundle to the path to write it to.
        """
        remaining = {self.large_members[name].entry_name: name for name in destinations}
        if not remaining:
            return
        size = sum(self.large_members[name].size for name in destinations)
        require_free_space(cache_dir("work"), size, "Unpacking the bundle")
        changed = BadInputError(f"{self.path} changed while it was being read.", "Try again.")
        try:
            with self.path.open("rb") as file, read_entries(file) as entries:
                for entry in entries:
                    if entry.name not in remaining:
                        continue
                    name = remaining.pop(entry.name)
                    expected = self.large_members[name]
                    if entry.size != expected.size:
                        raise changed
                    with destinations[name].open("wb") as sink:
                        if _hash_stream(entry.content, copy_to=sink) != expected.sha256:
                            raise changed
                    if not remaining:
                        return
        except InvalidArchiveError as error:
            raise changed from error
        raise changed


def read_bundle(path: Path) -> Bundle:
    """Return the bundle at a path, after checking its limits, names, format and checksums."""
    if path.is_dir():
        raise BadInputError(f"{path} is a folder.", "Give the bundle's archive, not unpacked.")
    try:
        with path.open("rb") as file:
            small, large = _read_members(file)
        bundle = _parse_bundle(path, small, large)
        # The whole archive is valid, so its large included files may be written to disk.
        copies = {name: bundle.spool.new_path() for name in large if name.startswith(FILES_FOLDER)}
        bundle.extract_members(copies)
    except InvalidArchiveError as error:
        message = f"{path} is not a usable bundle: {error}."
        raise BadInputError(message, "Ask the sender for a new copy.") from error
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInputError(f"Cannot read {path}: {error.strerror or error}.") from error
    large_files = {name.removeprefix(FILES_FOLDER): copy for name, copy in copies.items()}
    return replace(bundle, files={**bundle.files, **large_files})


def _read_members(file: IO[bytes]) -> tuple[dict[str, bytes], dict[str, LargeMember]]:
    """Read an archive. Return the content of small files, and the checksums of large ones."""
    small: dict[str, bytes] = {}
    large: dict[str, LargeMember] = {}
    size_by_kind = Counter[str]()
    top_folder = None
    archive_size = os.fstat(file.fileno()).st_size
    with read_entries(file) as entries:
        for entry in entries:
            is_metadata = layout.is_desktop_metadata(entry.name)
            if top_folder is None and not is_metadata:
                top_folder = layout.detect_top_folder(entry.name)
            name = entry.name.removeprefix(top_folder or "")
            kind = _classify_member(name)
            size_by_kind[kind] += entry.size
            _check_size(entry, kind, size_by_kind[kind], archive_size)

            is_large_file = kind == _FILES and entry.size > MAX_IN_MEMORY
            if is_metadata:
                # The reader's byte limit was raised by this file's size. Read the file, so that
                # later headers cannot use those bytes.
                _hash_stream(entry.content)
            elif name in small or name in large:
                raise InvalidArchiveError(f"it contains {quoted(name)} twice")
            elif kind in (_IMAGE, _PACKAGES) or is_large_file:
                large[name] = LargeMember(entry.name, entry.size, _hash_stream(entry.content))
            else:
                # In chunks, because the archive's reader refuses one huge read.
                small[name] = b"".join(iter(partial(entry.content.read, CHUNK_SIZE), b""))
    return small, large


def _classify_member(name: str) -> str:
    if name.startswith(FILES_FOLDER):
        return _FILES
    if fnmatchcase(name, f"{layout.CONTEXT_FOLDER}layers/*/*") and not name.endswith(".txt"):
        return _PACKAGES
    return _IMAGE if name == layout.IMAGE_FILE else _RECORDS


def _check_size(entry: ArchiveEntry, kind: str, total_of_kind: int, archive_size: int) -> None:
    limit = _SIZE_LIMITS[kind]
    if total_of_kind > limit:
        raise InvalidArchiveError(
            f"{quoted(entry.name)} takes its {kind} past the limit of {human_size(limit)}"
        )
    if kind == _IMAGE and total_of_kind > _MAX_COMPRESSION_RATIO * archive_size:
        raise InvalidArchiveError(
            "it is cut short, or its image is over the limit of "
            f"{_MAX_COMPRESSION_RATIO} times its own size"
        )


def _hash_stream(source: IO[bytes], copy_to: IO[bytes] | None = None) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(CHUNK_SIZE):
        digest.update(chunk)
        if copy_to:
            copy_to.write(chunk)
    return digest.hexdigest()


def _parse_bundle(
    path: Path, small: Mapping[str, bytes], large: Mapping[str, LargeMember]
) -> Bundle:
    if RECORD_FILE not in small:
        raise InvalidArchiveError(
            f"it has no {RECORD_FILE}, so it is cut short or not from `envbuild repro`"
        )
    try:
        # The format's version is checked first, since a later one may store checksums differently.
        document = decode_versioned_json(small[RECORD_FILE], str(path), "bundle", SCHEMA)
        _verify_checksums(small, large)
        record = msgspec.convert(document, BundleRecord)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise InvalidArchiveError(f"its {RECORD_FILE} is not valid ({error})") from error

    file_names = set()
    small_files = {}
    for name in (*small, *large):
        if name.startswith(FILES_FOLDER):
            file_name = name.removeprefix(FILES_FOLDER)
            file_names.add(file_name)
            if name in small:
                small_files[file_name] = small[name]
    clashes = layout.list_parent_folders(file_names) & file_names
    if clashes:
        raise InvalidArchiveError(f"{quoted(min(clashes))} is both a file and a folder")
    lock = parse_lock(small[layout.LOCK_FILE], f"The lock in {path}")
    output = small[layout.OUTPUT_FILE].decode(errors="replace")
    return Bundle(path, record, lock, output, small_files, large)


def _verify_checksums(small: Mapping[str, bytes], large: Mapping[str, LargeMember]) -> None:
    actual = {name: hashlib.sha256(content).hexdigest() for name, content in small.items()}
    actual |= {name: member.sha256 for name, member in large.items()}
    # A line of sha256sum has 64 hex digits, two separator characters, and the name.
    lines = small.get(CHECKSUMS_FILE, b"").decode(errors="replace").splitlines()
    listed = {line[66:].removeprefix("./"): line[:64] for line in lines}
    for name in (CHECKSUMS_FILE, layout.LOCK_FILE, layout.OUTPUT_FILE, *listed):
        if name not in actual:
            raise InvalidArchiveError(f"{quoted(name)} is missing, so it was cut short or altered")
    del actual[CHECKSUMS_FILE]
    for name, sha256 in actual.items():
        if name not in listed:
            raise InvalidArchiveError(
                f"it was altered: {CHECKSUMS_FILE} has no hash for {quoted(name)}"
            )
        if listed[name] != sha256:
            raise InvalidArchiveError(
                f"it was altered: {quoted(name)} does not match its sha256 hash"
            )
