"""Giving an engine a path of this machine so that it arrives unchanged.

Engines pack paths into strings that they later split at commas or colons, often with no way to
escape one. A folder named ``Smith,ro`` would then mount its sibling ``Smith``. Where a path holds
such a character, the engine is given a symbolic link with a plain name instead.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

CSV_CHARACTERS = ',"\n'
"""What is special in the value of ``--mount`` or ``--secret``, which is a line of CSV."""

# No quoting helps these: CSV readers drop a carriage return, JSON has no room for bytes that are
# not UTF-8 (which Python keeps as surrogates), and parsers trim a value.
_NEVER_SAFE = re.compile(r"[\r\ud800-\udfff]|\s\Z")


class Volume(NamedTuple):
    """A mount as Docker's ``-v`` gives it, in parts, since the source may hold a colon."""

    source: str
    target: str
    options: str = ""

    def __str__(self) -> str:
        return ":".join(part for part in self if part)


@contextmanager
def plain_path(path: Path, special: str = "") -> Iterator[Path]:
    """The path itself, or a temporary link to it if it holds one of the ``special`` characters."""
    if not _NEVER_SAFE.search(str(path)) and not set(special) & set(str(path)):
        yield path
        return
    # TMPDIR and envbuild's own folder may hold the same characters.
    with tempfile.TemporaryDirectory(prefix="envbuild-", dir="/tmp") as folder:
        # A daemon that remaps user ids must be able to pass through.
        os.chmod(folder, 0o711)
        link = Path(folder, "link")
        link.symlink_to(path.absolute())
        yield link


@contextmanager
def volume_argument(volume: Volume) -> Iterator[str]:
    """The value for ``-v``, which is split at colons."""
    if not os.path.isabs(volume.source):
        yield str(volume)
        return
    source = Path(volume.source)
    with plain_path(source, ":") as plain:
        if plain != source and not source.exists():
            # As Docker does, but it cannot through a link.
            source.mkdir(parents=True)
        yield str(volume._replace(source=str(plain)))


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def bind_flag(source: Path, target: str) -> str:
    """Unlike ``--volume``, this takes colons, and never creates a path that is missing."""
    return f"--mount=type=bind,{csv_field(f'source={source}')},target={target}"
