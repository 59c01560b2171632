"""Read the files chosen for a bundle, and remove secrets and the home folder from the copies."""

import ast
import codecs
import shutil
import stat
import tarfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from envbuild.bundles.archive import CHUNK_SIZE
from envbuild.bundles.redaction import Redactor
from envbuild.bundles.spool import MAX_IN_MEMORY, Spool
from envbuild.util.errors import BadInputError, is_disk_full, quoted
from envbuild.util.file_writing import FileContent
from envbuild.util.secret_files import is_private_key

_MAX_SECRET_LENGTH = 2**15
_MAX_LISTED_LINES = 5
_UTF16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass
class RedactedFiles:
    """Copies of the files for a bundle, with secrets removed.

    ``files`` is keyed by each file's path in the command's working folder.
    """

    files: dict[str, FileContent] = field(default_factory=dict)
    executable: list[str] = field(default_factory=list)
    edited: dict[str, str] = field(default_factory=dict)
    """What was replaced in each redacted file, such as "a credential on line 3"."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """The files that are left out because a secret in them cannot be removed, with the reason."""
    spool: Spool = field(default_factory=Spool)
    """A temporary folder for those of ``files`` that are too large to keep in memory."""


def read_redacted_files(paths: Mapping[str, Path], redactor: Redactor) -> RedactedFiles:
    """Return redacted copies of the files. The originals are never changed."""
    result = RedactedFiles()
    for name, path in sorted(paths.items()):
        content = _read_or_spool(path, result.spool, redactor)
        if isinstance(content, bytes):
            encoding = _detect_encoding(content)
            if is_private_key(content) or (not encoding and redactor.contains_secret(content)):
                result.left_out[path] = "it contains a key or a credential"
                continue
            if encoding:
                content, description = _redact_text_file(name, path, content, encoding, redactor)
                if description:
                    result.edited[name] = description
        result.files[name] = content
        if path.stat().st_mode & stat.S_IXUSR:
            result.executable.append(name)
    return result


def check_package_for_secrets(package: str, source_archive: Path, redactor: Redactor) -> None:
    """Raise ``BadInputError`` if a local package's archive contains one of the user's secrets.

    In a bundle's other files, a secret is replaced by a placeholder. That is not possible in a
    package's archive, because its hash would then not match the lock.
    """
    with tarfile.open(source_archive) as archive:
        for member in archive:
            file = archive.extractfile(member) if member.isfile() else None
            if file and any(map(redactor.contains_known_secret, _iter_overlapping_chunks(file))):
                name = member.name.partition("/")[2]
                raise BadInputError(
                    f"{quoted(name)} in {package} holds a secret of your environment or .env "
                    "file, and the bundle would contain it unedited.",
                    "Remove the secret, or list that file in the package's .dockerignore.",
                )


def _read_or_spool(path: Path, spool: Spool, redactor: Redactor) -> FileContent:
    """Return a file's bytes, or for a large file with nothing to redact, the path of a copy."""
    try:
        if path.stat().st_size <= MAX_IN_MEMORY:
            return path.read_bytes()
        # The copy is what gets checked, run and packed, even if the original changes meanwhile.
        copy = shutil.copyfile(path, spool.new_path())
        return copy.read_bytes() if _may_need_redaction(copy, redactor) else copy
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from error


def _may_need_redaction(path: Path, redactor: Redactor) -> bool:
    """Search a large file for secrets and the home folder, without reading it all at once."""
    with path.open("rb") as file:
        for chunk in _iter_overlapping_chunks(file):
            if is_private_key(chunk) or chunk.startswith(tuple(_UTF16_ENCODINGS)):
                return True
            if b"\0" in chunk:
                is_private = redactor.contains_secret(chunk)
            else:
                text = chunk.decode("utf-8", "surrogateescape")
                is_private = redactor.hide_secrets_and_home(text) != text
            if is_private:
                return True
    return False


def _iter_overlapping_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file in overlapping chunks, so that a secret on a chunk's boundary is still found."""
    chunk = b""
    while new_data := file.read(CHUNK_SIZE):
        chunk = chunk[-_MAX_SECRET_LENGTH:] + new_data
        yield chunk


def _detect_encoding(content: bytes) -> str | None:
    """Return the text encoding of a file's content, or None if the file is binary.

    Decoding and then encoding with the result, using ``surrogateescape``, gives the original bytes.
    Redaction therefore changes nothing but the secrets.
    """
    utf16 = _UTF16_ENCODINGS.get(content[:2])
    if utf16:
        with suppress(UnicodeError):
            content.decode(utf16)
            return utf16
    return None if b"\0" in content else "utf-8"


def _redact_text_file(
    name: str, path: Path, content: bytes, encoding: str, redactor: Redactor
) -> tuple[bytes, str | None]:
    """Return the redacted content, and a description of what was replaced, if anything was."""
    text = content.decode(encoding, "surrogateescape")
    without_secrets = redactor.hide_secrets(text, is_python=name.endswith((".py", ".ipynb")))
    redacted_text = redactor.hide_home(without_secrets)
    if redacted_text == text:
        return content, None
    what = "a credential" if without_secrets != text else "your home folder"
    description = f"{what} on {_describe_changed_lines(text, redacted_text)}"
    redacted = redacted_text.encode(encoding, "surrogateescape")
    if name.endswith(".py") and _is_valid_python(content) and not _is_valid_python(redacted):
        raise BadInputError(
            f"{path} has what seems to be {description}, and would not run without it.",
            "Edit the file, and pass any secret with -e.",
        )
    return redacted, description


def _describe_changed_lines(before: str, after: str) -> str:
    # Not compared by position, because hiding a private key removes lines.
    remaining = set(after.split("\n"))
    numbers = [str(n) for n, line in enumerate(before.split("\n"), 1) if line not in remaining]
    noun = "lines" if len(numbers) > 1 else "line"
    more = " and more" if len(numbers) > _MAX_LISTED_LINES else ""
    return f"{noun} {', '.join(numbers[:_MAX_LISTED_LINES])}{more}"


def _is_valid_python(source: bytes) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
