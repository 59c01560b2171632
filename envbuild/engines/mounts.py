"""Passing a host path to an engine so that the engine cannot misread it.

Engines pack paths into strings that they later split at commas or colons, often with no way to
escape one. A folder named ``Smith,ro`` would then mount its sibling ``Smith``. If a path contains
such a character, the engine gets a symbolic link with a simple name instead.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

CSV_CHARACTERS = ',"\n'
"""The special characters in the value of ``--mount`` or ``--secret``, which is a line of CSV."""

# Quoting cannot protect these: CSV readers drop a carriage return, JSON cannot carry bytes that
# are not UTF-8 (which Python keeps as surrogates), and parsers strip trailing whitespace.
_ALWAYS_UNSAFE = re.compile(r"[\r\ud800-\udfff]|\s\Z")


class Volume(NamedTuple):
    """A value of Docker's ``-v``, split into source, target and options.

    The parts are stored separately, because the source path may itself contain a colon.
    """

    source: str
    target: str
    options: str = ""

    def __str__(self) -> str:
        return ":".join(part for part in self if part)


@contextmanager
def safe_path(path: Path, unsafe_characters: str = "") -> Iterator[Path]:
    """Yield the path itself, or a temporary link to it if it contains an unsafe character."""
    if not _ALWAYS_UNSAFE.search(str(path)) and not set(unsafe_characters) & set(str(path)):
        yield path
        return
    # The link is in /tmp, since TMPDIR and envbuild's own folder may have unsafe names too.
    with tempfile.TemporaryDirectory(prefix="envbuild-", dir="/tmp") as folder:
        # A daemon that remaps user ids must be able to enter the folder.
        os.chmod(folder, 0o711)
        link = Path(folder, "link")
        link.symlink_to(path.absolute())
        yield link


@contextmanager
def volume_argument(volume: Volume) -> Iterator[str]:
    """Yield the value for ``-v``, with a link in place of a source path that contains a colon."""
    if not os.path.isabs(volume.source):
        yield str(volume)
        return
    source = Path(volume.source)
    with safe_path(source, ":") as safe_source:
        if safe_source != source and not source.exists():
            # Docker creates a missing source folder, but cannot do so through a link.
            source.mkdir(parents=True)
        yield str(volume._replace(source=str(safe_source)))


def quote_csv_field(text: str) -> str:
    """Quote text as one field of a CSV line."""
    return '"' + text.replace('"', '""') + '"'


def bind_flag(source: Path, target: str) -> str:
    """Return the ``--mount`` flag for a bind mount.

    Unlike ``--volume``, it allows colons in the path, and does not create a missing source folder.
    """
    source_field = quote_csv_field(f"source={source}")
    return f"--mount=type=bind,{source_field},target={target}"
