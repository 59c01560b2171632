"""Get values out of a parsed ``pyproject.toml``, and check their types.

A key may be written with capitals or underscores: ``Requires_Python`` is ``requires-python``.
"""

from typing import Any

from envbuild.util.errors import BadInputError


def find_key(document: dict[str, Any], key: str) -> str | None:
    """Return ``key`` as the document spells it, or None if the document does not have it.

    For example, ``requires-python`` also finds ``Requires_Python``.
    """
    if key in document:
        return key
    for written_key in document:
        if written_key.lower().replace("_", "-") == key:
            return written_key
    return None


def get_table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return the table at a path of keys. A missing table is empty."""
    for key in keys:
        document = document.get(find_key(document, key) or key, {})
        if not isinstance(document, dict):
            raise BadInputError(f"{key} must be a table.")
    return document


def get_texts(document: dict[str, Any], key: str) -> list[str]:
    """Return an array of strings. A single string or integer counts as an array of one."""
    value = document.get(find_key(document, key) or key, [])
    if type(value) in (str, int):
        return [str(value)]
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise BadInputError(f'{key} must be a list of values in quotes, like ["a", "b"].')
    return list(value)


def get_tables(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return an array of tables. A single table counts as an array of one."""
    value = document.get(find_key(document, key) or key, [])
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadInputError(f"{key} must be a table, or a list of tables.")
    return value
