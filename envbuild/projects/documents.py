"""TOML and YAML as people write them. Numbers stay text, or Python 3.10 would be 3.1."""

import re
import tomllib
from typing import Any

from envbuild.util.errors import BadInputError, quoted

MAX_DEPTH = 50
MAX_YAML_BYTES = 2**20
_MAX_ALIASES = 20
_MAX_NODES = 20_000
_TOO_DEEP = f"It is nested too deeply: the limit is {MAX_DEPTH} levels."
_PART = r"""[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+"""
# tomllib's time and memory grow with the square of a dotted key's parts.
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)


def unfenced(text: str) -> str:
    """Without the Markdown fence that was copied along with it. Lines keep their numbers."""
    if not (text.lstrip().startswith("```") and text.rstrip().endswith("\n```")):
        return text
    return re.sub(r"```.*", "", text.rstrip().removesuffix("```"), count=1)


def parse_toml(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise BadInputError(_TOO_DEEP)
    try:
        document = tomllib.loads(unfenced(text), parse_float=str)
    except ValueError as error:
        hint = 'Text and versions go in straight quotes, like "3.10.4".'
        raise BadInputError(f"It is not valid TOML: {error}.", hint) from error
    except RecursionError as error:
        raise BadInputError(_TOO_DEEP) from error
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise BadInputError(_TOO_DEEP)
    return document


def yaml_document(text: str) -> dict[str, Any]:
    """With the keys at its top in lower case. It is empty unless it is a mapping."""
    import yaml

    class Loader(yaml.BaseLoader):
        aliases = nodes = depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            self.aliases += self.check_event(yaml.AliasEvent)
            self.nodes, self.depth = self.nodes + 1, self.depth + 1
            if self.aliases > _MAX_ALIASES:
                raise BadInputError(f"It has more YAML aliases than the limit, {_MAX_ALIASES}.")
            if self.nodes > _MAX_NODES:
                raise BadInputError(f"It has more YAML values than the limit, {_MAX_NODES:,}.")
            if self.depth > MAX_DEPTH:
                raise BadInputError(_TOO_DEEP)
            node = super().compose_node(parent, index)
            self.depth -= 1
            if isinstance(node, yaml.MappingNode):
                _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return node

        def fetch_flow_collection_start(self, kind: Any) -> None:
            # The scanner runs ahead, and looks back over every open bracket for each token.
            if self.flow_level > MAX_DEPTH:
                raise BadInputError(_TOO_DEEP)
            super().fetch_flow_collection_start(kind)

    try:
        documents = [*filter(None, yaml.load_all(unfenced(text).expandtabs(4), Loader))] or [{}]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f" on line {mark.line + 1}" if mark else ""
        raise BadInputError(f"It is not valid YAML{place}: {problem or 'bad text'}.") from error
    if len(documents) > 1:
        raise BadInputError("It holds several YAML documents.", "Give each in a file of its own.")
    return {k.lower(): v for k, v in documents[0].items()} if isinstance(documents[0], dict) else {}


def _check_keys(keys: list[Any]) -> None:
    """YAML's readers keep the last of two, and lose the first without a word."""
    seen = set()
    for key in keys:
        name = key.value.lower() if key.value.lower() in ("dependencies", "pip") else key.value
        if name in seen:
            line = key.start_mark.line + 1
            raise BadInputError(f"{quoted(key.value)} is given twice, again on line {line}.")
        seen.add(name)


toml_document = parse_toml  # ALIAS
