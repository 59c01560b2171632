"""Parse the TOML and YAML files that users write, and the locks that their tools write.

Decimal numbers are kept as text, because Python ``3.10`` would otherwise become ``3.1``. The size
and the depth of a document are limited, so that no file can exhaust the parser.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tomli

from envbuild.util.errors import BadInputError, quoted
from envbuild.util.nesting import is_deeper_than

MAX_YAML_BYTES = 2**20
_MAX_DEPTH = 50
_MAX_YAML_ALIASES = 20
_MAX_YAML_NODES = 20_000
_MAX_LOCK_YAML_NODES = 3_000_000
_CONFLICT_MARKER = re.compile(r"^(?:<{7}|>{7})(?: |$)|^={7}$", re.MULTILINE)
_LOCK_AGAIN = "Restore the file, or lock again with the tool that wrote it."
_TOO_DEEP = f"It is nested too deeply: the limit is {_MAX_DEPTH} levels."
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+"""
# tomli's time and memory grow with the square of the number of parts in a dotted key.
_OVERLONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_DEPTH}}}", re.MULTILINE)


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Put ``location`` before the message of any ``BadInputError`` raised in the ``with`` block.

    ``location`` is a file name or a key, so the message becomes like ``envbuild.toml: It is ...``.
    """
    try:
        yield
    except BadInputError as error:
        if error.message.startswith((f"Cannot read {location}:", f"{location} is ")):
            # An error from reading a file's text names the file already.
            raise
        raise BadInputError(f"{location}: {error}", error.hint) from error


def strip_markdown_fence(text: str) -> str:
    """Remove a Markdown code fence that was pasted with the text. Lines keep their numbers."""
    if not (text.lstrip().startswith("```") and text.rstrip().endswith("\n```")):
        return text
    return re.sub(r"```.*", "", text.rstrip().removesuffix("```"), count=1)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse a TOML document, with its floats as strings."""
    if _OVERLONG_KEY.search(text):
        raise BadInputError(_TOO_DEEP)
    try:
        document = tomli.loads(strip_markdown_fence(text), parse_float=str)
    except ValueError as error:
        hint = 'Text and versions go in straight quotes, like "3.10.4".'
        raise BadInputError(f"It is not valid TOML: {error}.", hint) from error
    except RecursionError as error:
        raise BadInputError(_TOO_DEEP) from error
    if is_deeper_than(document, _MAX_DEPTH):
        raise BadInputError(_TOO_DEEP)
    return document


def parse_yaml(text: str, max_nodes: int = _MAX_YAML_NODES) -> dict[str, Any]:
    """Parse a YAML mapping, with its scalars as strings and its top-level keys in lower case.

    A document that is not a mapping gives an empty dictionary.
    """
    # Imported here, because most commands read no YAML.
    import yaml

    class LimitedLoader(yaml.BaseLoader):
        alias_count = 0
        node_count = 0
        depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.check_event(yaml.AliasEvent):
                self.alias_count += 1
            self.node_count += 1
            self.depth += 1
            if self.alias_count > _MAX_YAML_ALIASES:
                message = f"It has more YAML aliases than the limit, {_MAX_YAML_ALIASES}."
                raise BadInputError(message)
            if self.node_count > max_nodes:
                raise BadInputError(f"It has more YAML values than the limit, {max_nodes:,}.")
            if self.depth > _MAX_DEPTH:
                raise BadInputError(_TOO_DEEP)
            node = super().compose_node(parent, index)
            self.depth -= 1
            if isinstance(node, yaml.MappingNode):
                keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
                _refuse_duplicate_keys(keys)
            return node

        def fetch_flow_collection_start(self, token_class: Any) -> None:
            # The scanner runs ahead of compose_node, and revisits every open bracket per token.
            if self.flow_level > _MAX_DEPTH:
                raise BadInputError(_TOO_DEEP)
            super().fetch_flow_collection_start(token_class)

    text = strip_markdown_fence(text).expandtabs(4)
    try:
        documents = [document for document in yaml.load_all(text, LimitedLoader) if document]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "bad text"
        place = f" on line {mark.line + 1}" if mark else ""
        raise BadInputError(f"It is not valid YAML{place}: {problem}.") from error
    if len(documents) > 1:
        raise BadInputError("It holds several YAML documents.", "Give each in a file of its own.")
    if not documents or not isinstance(documents[0], dict):
        return {}
    return {key.lower(): value for key, value in documents[0].items()}


def _refuse_duplicate_keys(key_nodes: list[Any]) -> None:
    """Raise if a mapping repeats a key, because PyYAML would silently drop the first value."""
    seen = set()
    for node in key_nodes:
        key = node.value
        # The conda reader accepts these two in any letter case.
        if key.lower() in ("dependencies", "pip"):
            key = key.lower()
        if key in seen:
            line = node.start_mark.line + 1
            raise BadInputError(f"{quoted(node.value)} is given twice, again on line {line}.")
        seen.add(key)


def parse_lock_toml(text: str) -> dict[str, Any]:
    """Parse another tool's lock that is written in TOML."""
    refuse_merge_conflict(text)
    try:
        return parse_toml(text)
    except BadInputError as error:
        raise broken_lock_error(error.message) from error


def parse_lock_json(text: str) -> dict[str, Any]:
    """Parse another tool's lock that is written in JSON."""
    refuse_merge_conflict(text)
    try:
        document = json.loads(strip_markdown_fence(text), object_pairs_hook=_to_unique_keys)
    except ValueError as error:
        raise broken_lock_error(f"It is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise BadInputError(_TOO_DEEP) from error
    if not isinstance(document, dict):
        raise broken_lock_error("It is not a JSON object.")
    if is_deeper_than(document, _MAX_DEPTH):
        raise BadInputError(_TOO_DEEP)
    return document


def parse_lock_yaml(text: str) -> dict[str, Any]:
    """Parse another tool's lock that is written in YAML, with its scalars as strings."""
    refuse_merge_conflict(text)
    try:
        return parse_yaml(text, _MAX_LOCK_YAML_NODES)
    except BadInputError as error:
        raise broken_lock_error(error.message) from error


def broken_lock_error(message: str) -> BadInputError:
    """Return the error for a lock that its tool cannot have written in this form."""
    return BadInputError(message, _LOCK_AGAIN)


def refuse_merge_conflict(text: str) -> None:
    """Raise if a lock still has the markers of a merge conflict."""
    marker = _CONFLICT_MARKER.search(text)
    if marker:
        line = text.count("\n", 0, marker.start()) + 1
        raise BadInputError(
            f"It has an unresolved merge conflict on line {line}.",
            "Check out one side of the merge, and lock again with the tool that wrote it.",
        )


def _to_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object. Raise if it repeats a key, as it may after a merge by hand."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise broken_lock_error(f"{quoted(key)} is given twice.")
        mapping[key] = value
    return mapping
