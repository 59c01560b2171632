"""Values out of a ``pyproject.toml``, checked for their shape."""

from typing import Any

from envbuild.util.errors import BadInputError


def spelt(document: dict[str, Any], key: str) -> str:
    """The key as the document has it, which may be with capitals or underscores."""
    if key in document:
        return key
    return next((each for each in document if each.lower().replace("_", "-") == key), key)


def table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(spelt(document, key), {})
        if not isinstance(document, dict):
            raise BadInputError(f"{key} must be a table.")
    return document


def texts(document: dict[str, Any], key: str) -> list[str]:
    value = document.get(spelt(document, key), [])
    items = [str(value)] if type(value) in (str, int) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise BadInputError(f'{key} must be a list of values in quotes, like ["a", "b"].')
    return list(items)


def tables(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return an array of tables. A single table counts as an array of one."""
    value = document.get(spelt(document, key), [])
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadInputError(f"{key} must be a table, or a list of tables.")
    return items
