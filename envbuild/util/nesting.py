"""Check how deeply a parsed JSON or TOML document is nested."""

from typing import Any


def is_deeper_than(container: dict[str, Any] | list[Any], levels: int) -> bool:
    """Return whether dicts and lists are nested more than ``levels`` deep, counting this one."""
    if levels < 1:
        return True
    values = container.values() if isinstance(container, dict) else container
    for value in values:
        if isinstance(value, (dict, list)) and is_deeper_than(value, levels - 1):
            return True
    return False
