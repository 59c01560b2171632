"""``[matrix]``: its axes, and the request that each combination of their values makes."""

import difflib
import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from msgspec import structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuild.certification.cell import MAX_CELLS
from envbuild.compatibility.requested_frameworks import owner
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import parse_series, series
from envbuild.model.request import Request, parse_requirement
from envbuild.projects.project_file import at_key
from envbuild.util.errors import BadInputError, did_you_mean, quoted

# The label, the start of an id's part, and an example.
_PINS = {
    "cuda": ("CUDA", "cuda", "12.8"),
    "cudnn": ("cuDNN", "cudnn", "9"),
    "python": ("Python", "py", "3.12"),
}
_NOT_AXES = {
    r"gpus?|drivers?|targets?": "Each GPU and driver is a table that starts with [[targets]].",
    r"checks?": "Each check is a table that starts with [[checks]].",
    r"include": "Add the values to their axes, and exclude the combinations that are not wanted.",
    r"as-of|schema": "It belongs at the top of the file, before the first table.",
    r"os|platform": "Every image is Debian on linux/amd64, unless base names another.",
}
_LATEST = "latest"
_MAX_AXES = 50
# What exclude may leave out on top of the cells themselves, so that a count is never slow.
_MAX_COMBINATIONS = 10 * MAX_CELLS

_Exclusions = dict[tuple[int, ...], set[tuple[str, ...]]]
"""The excluded values, by the places of the axes that they are on."""


class Value(NamedTuple):
    text: str
    label: str
    slug: str
    requirement: str | None = None


class Axis(NamedTuple):
    name: str
    values: tuple[Value, ...]

    @property
    def is_package(self) -> bool:
        return self.name not in _PINS


class Row(NamedTuple):
    """One combination."""

    values: tuple[Value, ...]
    request: Request


class Axes:
    """In an order of their own, so that moving a line of the file changes no id."""

    def __init__(self, table: Mapping[str, object], targets: int) -> None:
        if len(table) > _MAX_AXES:
            raise BadInputError(f"[matrix] has more axes than the limit, {_MAX_AXES}.")
        lists: dict[str, object] = {}
        for written, values in table.items():
            key = _key(written)
            if any(_subject(key) == _subject(other) for other in lists):
                raise BadInputError(f"matrix.{key} is given twice.")
            lists[key] = values
        exclude = lists.pop("exclude", [])
        listed = {key: _listed(key, values) for key, values in lists.items()}
        if (count := math.prod(map(len, listed.values())) * targets) > _MAX_COMBINATIONS:
            raise too_many(f"{count:,}" if count < 10**18 else "far too many")
        self.axes = sorted((_axis(key, values) for key, values in listed.items()), key=_place)
        owners = (owner(axis.name) for axis in self.axes if axis.is_package)
        self.frameworks = {framework.name for framework in owners if framework}
        self.combinations = self._without(self._exclusions(exclude))
        if (count := len(self.combinations) * targets) > MAX_CELLS:
            raise too_many(f"{count:,}")
        if not self.combinations:
            raise BadInputError("matrix.exclude leaves no cell.")

    def _without(self, excluded: _Exclusions) -> list[tuple[Value, ...]]:
        found = product(*(axis.values for axis in self.axes))
        return [
            values
            for values in found
            if not any(
                tuple(values[place].text for place in places) in banned
                for places, banned in excluded.items()
            )
        ]

    def rows(self, request: Request) -> Iterator[Row]:
        """An axis replaces the version that the rest of the file gives for the same thing."""
        subjects = {_subject(axis.name) for axis in self.axes if axis.is_package}
        kept = []
        for item in map(Requirement, request.requirements):
            if _subject(item.name) in subjects:
                if item.url:
                    raise BadInputError(
                        f"matrix.{item.name}: requires names one file for it, and so one version.",
                        "Leave either out. --find-links names a folder with several wheels.",
                    )
                item.specifier = SpecifierSet()
                if not item.extras and any(axis.name == item.name for axis in self.axes):
                    continue
            kept.append(str(item))
        fixed = (t for t in request.overrides if _subject(Requirement(t).name) not in subjects)
        request = structs.replace(request, overrides=tuple(fixed))
        for values in self.combinations:
            pairs = zip(self.axes, values, strict=True)
            pins = {
                axis.name: None if value.text == _LATEST else value.text
                for axis, value in pairs
                if not axis.is_package
            }
            added = (value.requirement for value in values if value.requirement)
            yield Row(values, structs.replace(request, requirements=(*added, *kept), **pins))

    def _exclusions(self, given: object) -> _Exclusions:
        tables = [given] if isinstance(given, dict) else given
        if not isinstance(tables, list) or not all(isinstance(t, dict) and t for t in tables):
            raise BadInputError('matrix.exclude must be a list like [{ python = "3.11" }].')
        places = {_subject(axis.name): place for place, axis in enumerate(self.axes)}
        texts = [{value.text for value in axis.values} for axis in self.axes]
        found: _Exclusions = {}
        for table in tables:
            rule = {}
            for written, value in table.items():
                key = canonicalize_name(written.strip())
                if (place := places.get(_subject(key))) is None:
                    names = [axis.name for axis in self.axes]
                    raise BadInputError(
                        f"matrix.exclude: {quoted(written)} is no axis of the matrix.",
                        did_you_mean(key, names) if names else None,
                    )
                with at_key(f"matrix.exclude.{key}"):
                    rule[place] = _value(self.axes[place].name, value).text
                    if rule[place] not in texts[place]:
                        raise BadInputError(
                            f"{quoted(rule[place])} is not among the axis's values.",
                            did_you_mean(rule[place], texts[place]),
                        )
            found.setdefault(tuple(sorted(rule)), set()).add(
                tuple(map(rule.__getitem__, sorted(rule)))
            )
        return found


def too_many(count: str) -> BadInputError:
    return BadInputError(
        f"The matrix makes {count} cells, and the limit is {MAX_CELLS:,}.",
        "List fewer values or targets, or split the plan into several files.",
    )


def slug(text: str) -> str:
    """Text for an id. Where that loses something, a hash keeps it apart from others."""
    plain = re.sub(r"[^a-z0-9.]", "", text.lower())
    return plain if plain == text else f"{plain[:20].rstrip('.')}.{short_hash(text)}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _key(written: str) -> str:
    key: str = canonicalize_name(written.strip())
    known = (*_PINS, "exclude")
    hint = next((hint for names, hint in _NOT_AXES.items() if re.fullmatch(names, key)), None)
    if (stem := re.sub(r"(-versions?|s|d)$", "", key)) != key and (
        stem in known or stem in GLOBAL.frameworks
    ):
        hint = f"Did you mean {stem}?"
    elif key == "excluded" or not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,98}[a-z0-9])?", key):
        hint = "An axis is python, cuda, cudnn, or a package's name."
    if hint:
        raise BadInputError(f"Unknown key {quoted(written)} in [matrix].", hint)
    return key


def _subject(name: str) -> str:
    framework = GLOBAL.framework_named(name)
    return framework.name if framework else name


def _listed(key: str, given: object) -> list[object]:
    values = given if isinstance(given, list) else [given]
    if any(isinstance(value, dict) for value in values):
        # exclude, misspelt; or a name with a dot, which TOML reads as a table.
        near = difflib.get_close_matches(key, ["exclude"])
        hint = "Did you mean exclude?" if near else "Put a name that has a dot in quotes."
        raise BadInputError(f'matrix.{key} must be a list of versions, like ["1.2", "1.3"].', hint)
    if not values:
        raise BadInputError(f"matrix.{key} is empty, so the matrix has no cell.")
    return values


def _axis(key: str, given: Sequence[object]) -> Axis:
    if len(given) > MAX_CELLS:
        raise too_many(f"at least {len(given):,}")
    with at_key(f"matrix.{key}"):
        values = tuple(dict.fromkeys(_value(key, value) for value in given))
    if meant := _misspelt(key, {series(value.text) for value in values}):
        raise BadInputError(f"Unknown key {quoted(key)} in [matrix].", f"Did you mean {meant}?")
    return Axis(key, values)


def _misspelt(key: str, values: set[str]) -> str | None:
    """Any package can be an axis, and cython is no slip for python: so the values must agree."""
    known = GLOBAL
    if key in _PINS or known.framework_named(key):
        return None
    versions = {
        "python": known.pythons,
        "cuda": list(known.toolkits),
        "cudnn": [row.cudnn for row in known.cudnn],
        **{name: [build.version for build in f.builds] for name, f in known.frameworks.items()},
    }
    for name in difflib.get_close_matches(key, versions, cutoff=0.75):
        fitting = {part for v in versions[name] for part in (series(v), v.partition(".")[0])}
        if abs(len(name) - len(key)) <= 1 and values <= fitting - {"0", "1", "2", "3"}:
            return name
    return None


def _place(axis: Axis) -> tuple[int, str]:
    """Frameworks, then the other packages, then CUDA, cuDNN and Python."""
    if not axis.is_package:
        return 2, axis.name
    return 0 if GLOBAL.framework_named(axis.name) else 1, axis.name


def _value(key: str, given: object) -> Value:
    if type(given) not in (str, int) or not str(given).strip():
        raise BadInputError('Each value must be a version in quotes, like "1.2".')
    return _parsed(key, str(given).strip())


@cache
def _parsed(key: str, text: str) -> Value:
    label, start, example = _PINS.get(key, (key, key, ""))
    if text.lower() in (_LATEST, "*"):
        return Value(_LATEST, f"{label} {_LATEST}", f"{start}.{_LATEST}", None if example else key)
    if example:
        text = parse_series(text, label, example) or text
        return Value(text, f"{label} {text}", start + text)
    if plain := re.fullmatch(r"v?([0-9]+(?:\.[0-9]+)*)(\.[x*])?", text, re.IGNORECASE):
        is_series = plain[2] or plain[1].count(".") < 2
        text = plain[1] if plain[1].count(".") < 2 or not is_series else f"{plain[1]}.x"
        specifier = f"=={plain[1]}.*" if is_series else f"=={text}"
    elif re.fullmatch(r"[\w.*+!<>=~, -]{1,100}", text, re.ASCII):
        text = text.replace(" ", "") if text[0] in "<>=!~" else text
        specifier = text if text[0] in "<>=!~" else f"=={text}"
    else:
        specifier = "?"
    try:
        requirement = str(parse_requirement(key + specifier))
    except BadInputError as error:
        hint = 'Give a series ("2.8"), a release ("2.8.1"), a range (">=2.8,<3") or "latest".'
        raise BadInputError(f"{quoted(text)} is not a version.", hint) from error
    joint = "-" if key[-1].isdigit() else ""
    return Value(text, f"{key} {text}", key + joint + slug(text), requirement)
