"""``envbuild.toml``."""

import datetime
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.request import Request
from envbuild.model.target import Machine
from envbuild.projects.documents import parse_toml
from envbuild.projects.files.file_selection import PROJECT_FILE
from envbuild.projects.requirements_syntax import located, split_editable
from envbuild.util.errors import BadInputError, did_you_mean, quoted
from envbuild.util.textfile import read_text

DEFAULT_NAME = PROJECT_FILE
SCHEMA = 1

_BUILDING = ("devel", "build-env", "build-network")
_NO_AXES = ("requires", "override", "apt", "base", *_BUILDING)
_KEYS = ("schema", "python", "cuda", "cudnn", "as-of", "include", *_NO_AXES)
_WRITTEN = {"requirements": "requires", "overrides": "override"}
_TABLES = ("targets", "matrix", "checks")
_CHECK_KEYS = ("name", "run", "needs-gpu", "time-limit", "network")
_TIME_LIMIT, _MAX_TIME_LIMIT = 900, 86400
_MAX_NAME, _MAX_COMMAND = 200, 30_000


class ProjectCheck(Struct, frozen=True):
    """One of the project's ``[[checks]]``."""

    name: str
    run: str
    needs_gpu: bool = False
    time_limit: float = _TIME_LIMIT
    network: bool = False


@dataclass(frozen=True)
class Project:
    request: Request = field(default_factory=Request)
    machines: tuple[Machine, ...] = ()
    checks: tuple[ProjectCheck, ...] = ()
    required: frozenset[Machine] = frozenset()
    matrix: Mapping[str, object] = field(default_factory=dict)
    """As written. Only ``certify`` reads it, so a mistake in it stops nothing else."""
    path: Path = Path(DEFAULT_NAME)


@contextmanager
def prefix_errors(key: object) -> Iterator[None]:
    """Say where in the file a mistake is."""
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{key}: {error}", error.hint) from error


def read_project(path: Path, matrix: Matrix = GLOBAL) -> Project:
    """Read the file, or the one in this folder."""
    path = path / DEFAULT_NAME if path.is_dir() else path
    text = read_text(path)
    with prefix_errors(path):
        return _project(parse_toml(text), path)


def _project(document: dict[str, Any], path: Path) -> Project:
    # Before the keys are checked: a later format has keys that this one lacks.
    schema = _text({key.lower(): value for key, value in document.items()}, "schema")
    if schema not in (None, str(SCHEMA)):
        raise BadInputError(
            f"It is in format {schema}, and this envbuild reads format {SCHEMA}.",
            "Upgrade envbuild.",
        )
    fields = _known_keys(document, _KEYS + _TABLES, "")
    _check_matrix(fields.get("matrix", {}))
    targets = []
    for place, table in _tables(fields, "targets", ("gpu", "driver", "required")):
        with prefix_errors(place):
            targets.append((_machine(table), _flag(table, "required")))
    checks = []
    for place, table in _tables(fields, "checks", _CHECK_KEYS):
        with prefix_errors(place):
            checks.append(_check(table))
    return Project(
        _request(fields, path.parent),
        tuple(machine for machine, _ in targets),
        tuple(checks),
        frozenset(machine for machine, required in targets if required),
        fields.get("matrix", {}),
        path,
    )


def _request(fields: dict[str, Any], folder: Path) -> Request:
    day = fields.get("as-of")
    given: dict[str, Any] = {
        "requirements": [_beside(folder, text) for text in _texts(fields, "requires")],
        "overrides": [_beside(folder, text) for text in _texts(fields, "override")],
        "apt": _texts(fields, "apt"),
        "devel": _flag(fields, "devel"),
        "build_env": _texts(fields, "build-env"),
        "build_network": _texts(fields, "build-network"),
        "include": [folder / text for text in _texts(fields, "include")],
        "as_of": day if isinstance(day, datetime.date) else _text(fields, "as-of"),
        **{key: _text(fields, key) for key in ("python", "cuda", "cudnn", "base")},
    }
    for name, value in given.items():
        with prefix_errors(_WRITTEN.get(name, name.replace("_", "-"))):
            Request.parse(**{name: value})
    return Request.parse(**given)


def _machine(table: dict[str, Any]) -> Machine:
    gpu, driver = _text(table, "gpu"), _text(table, "driver")
    if gpu is None and driver is None:
        raise BadInputError("It needs a gpu or a driver.")
    with prefix_errors("driver"):
        Machine.parse(None, driver)
    with prefix_errors("gpu"):
        return Machine.parse(gpu, driver)


def _check(table: dict[str, Any]) -> ProjectCheck:
    if not (command := (_text(table, "run") or "").strip()):
        raise BadInputError('It needs a command, like run = "pytest -q".')
    if len(command) > _MAX_COMMAND or "\0" in command:
        raise BadInputError(f"run must be text of at most {_MAX_COMMAND:,} characters.")
    name = ((_text(table, "name") or "").strip() or command)[:_MAX_NAME]
    limit = _text({"time-limit": _TIME_LIMIT} | table, "time-limit") or ""
    if not limit.replace(".", "", 1).isdecimal() or not 0 < float(limit) <= _MAX_TIME_LIMIT:
        raise BadInputError(f"time-limit must be seconds, above 0 and at most {_MAX_TIME_LIMIT}.")
    return ProjectCheck(
        name, command, _flag(table, "needs-gpu"), float(limit), _flag(table, "network")
    )


def _beside(folder: Path, requirement: str) -> str:
    """A relative path starts at the project file, wherever the command is run."""
    is_editable, text = split_editable(requirement)
    return "-e " * is_editable + located(text, folder)


def _check_matrix(table: object) -> None:
    if not isinstance(table, dict):
        raise BadInputError("matrix must be a table that starts with [matrix].")
    # Any package can be an axis, so a line added at the end of the file would pass for one.
    if misplaced := next((k for k in _NO_AXES if k in table), None):
        raise BadInputError(f"Unknown key {quoted(misplaced)} in [matrix].", _move_up(misplaced))


def _flag(fields: dict[str, Any], key: str) -> bool:
    if not isinstance(value := fields.get(key, False), bool):
        raise BadInputError(f"{key} must be true or false, with no quotes.")
    return value


def _move_up(key: str) -> str:
    return f"{key} belongs at the top of the file, before the first table."


def _known_keys(table: dict[str, Any], known: Collection[str], where: str) -> dict[str, Any]:
    fields = {}
    for written, value in table.items():
        key = written.strip().lower().replace("_", "-")
        if key not in known:
            hint = did_you_mean(key, known)
            if "time-limit" in known and key.startswith("timeout"):
                hint = "Did you mean time-limit? It is in seconds."
            elif where and key in _KEYS:
                hint = _move_up(key)
            elif not where and key in ("gpu", "driver"):
                hint = f"{key} belongs in a table that starts with [[targets]]."
            raise BadInputError(f"Unknown key {quoted(written)}{where}.", hint)
        if key in fields:
            raise BadInputError(f"The key {key}{where} is given twice.")
        fields[key] = value
    return fields


def _text(fields: dict[str, Any], key: str) -> str | None:
    value = fields.get(key)
    if value is not None and type(value) not in (str, int):
        raise BadInputError(f"{key} must be a single value in quotes.")
    return None if value is None else str(value)


def _texts(fields: dict[str, Any], key: str) -> list[str]:
    value = fields.get(key, [])
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise BadInputError(f'{key} must be a list of values in quotes, like ["a", "b"].')
    return items


def _tables(
    fields: dict[str, Any], key: str, known: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    value = fields.get(key, [])
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadInputError(f"{key} must be tables that each start with [[{key}]].")
    for number, item in enumerate(items, 1):
        place = f"[[{key}]] number {number}" if len(items) > 1 else f"[[{key}]]"
        yield place, _known_keys(item, known, f" in {place}")


OwnCheck = ProjectCheck  # ALIAS
at_key = prefix_errors  # ALIAS
