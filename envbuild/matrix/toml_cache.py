"""The matrix's TOML files, kept parsed in the cache: parsing takes longer than resolving."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError

_SEAL = hashlib.sha256().digest_size


def parsed(path: Path) -> dict[str, Any]:
    """A TOML file's content. A copy that is damaged, or is of another text, counts as none."""
    text, name = path.read_bytes(), f"{path.parent.name}-{path.stem}"
    with suppress(OSError, UnavailableError):
        kept = (home.cache_dir("matrix") / name).read_bytes()
        if kept[:_SEAL] == _seal(text, kept[_SEAL:]):
            return dict(msgspec.json.decode(kept[_SEAL:]))
    copy = msgspec.json.encode(_parse(text, path))
    with suppress(OSError, UnavailableError):
        home.write_atomic(home.cache_dir("matrix") / name, _seal(text, copy) + copy)
    return dict(msgspec.json.decode(copy))


def _parse(text: bytes, path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text.decode("utf-8"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadInputError(f"{path}: {error}.") from error


def _seal(text: bytes, copy: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(text).digest() + copy).digest()
