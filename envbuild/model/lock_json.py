"""Decode the JSON of a lock file, and say what is wrong if it is damaged or badly merged."""

import json
import re
from collections import Counter
from typing import Any

import msgspec

from envbuild.util.errors import quoted
from envbuild.util.nesting import is_deeper_than

MAX_LOCK_BYTES = 32 * 2**20
_MAX_DEPTH = 20
# Each object or list takes far more memory than its two brackets, so the size is not limit enough.
_MAX_CONTAINERS = 500_000
_TOO_DEEP = f"it is nested too deeply (the limit is {_MAX_DEPTH} levels)"
_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)


def decode_lock_json(text: str | bytes) -> Any:
    """Return the JSON document in a lock file, or raise ``ValueError`` with the cause."""
    if len(text) > MAX_LOCK_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_LOCK_BYTES >> 20} MiB")
    if isinstance(text, bytes):
        text = text.decode()
    if not text.strip():
        raise ValueError("it is empty")
    if text.count("{") + text.count("[") > _MAX_CONTAINERS:
        raise ValueError(f"it has more objects and lists than the limit of {_MAX_CONTAINERS:,}")
    try:
        document = json.loads(text, object_pairs_hook=_to_dict_without_duplicates)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(_describe_syntax_error(error)) from None
    if isinstance(document, dict | list) and is_deeper_than(document, _MAX_DEPTH):
        raise ValueError(_TOO_DEEP)
    # The parser above also accepts what JSON forbids, such as NaN and half of a surrogate pair.
    return msgspec.json.decode(text)


def _to_dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, because JSON's rule would silently drop one side of a merge."""
    result = dict(pairs)
    if len(result) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        name = result.get("name")
        place = f" in the entry of {quoted(name)}" if isinstance(name, str) else ""
        raise ValueError(f"the key {quoted(key)} is given twice{place}")
    return result


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    marker = _CONFLICT_MARKER.search(error.doc)
    if marker:
        line = error.doc.count("\n", 0, marker.start()) + 1
        return f"it has an unresolved merge conflict on line {line}"
    return f"it is not valid JSON on line {error.lineno} ({error.msg})"
