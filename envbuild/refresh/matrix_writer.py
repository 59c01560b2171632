"""Writing rows into a matrix folder, and leaving every other line of it as it is."""

import csv
import datetime
import io
import json
import re
import stat
import tomllib
from pathlib import Path

from envbuild.matrix.schema import Build, Cudnn, Framework
from envbuild.matrix.tables import Additions, Matrix, Overlay, paired, rank
from envbuild.matrix.versions import version
from envbuild.refresh.rows import fields_of
from envbuild.util import home
from envbuild.util.errors import BadInputError

# The comments right above a table belong to it.
_TABLE = re.compile(r"^(?:#.*\n)*\[\[builds\]\]", re.MULTILINE)


def open_folder(folder: Path) -> Matrix:
    needed = ("frameworks", "cuda.csv", "cudnn.csv", "python.csv")
    if missing := next((name for name in needed if not (folder / name).exists()), None):
        raise BadInputError(
            f"{folder} is not a matrix: it has no {missing}.",
            "Name the folder matrices/ of a checkout of envbuild.",
        )
    return Matrix(folder)


def write_rows(rows: Overlay, matrix: Matrix) -> None:
    """Every file is prepared before the first is written."""
    texts = {}
    for name, additions in rows.frameworks.items():
        if additions.builds or additions.pairings:
            path = matrix.folder / "frameworks" / f"{name}.toml"
            texts[path] = _with_builds(path, matrix.frameworks[name], additions)
    if rows.cudnn:
        path = matrix.folder / "cudnn.csv"
        texts[path] = _with_cudnn(path.read_text("utf-8"), rows.cudnn)
    for path, text in texts.items():
        home.write_atomic(path.resolve(), text.encode(), stat.S_IMODE(path.stat().st_mode))


def _with_builds(path: Path, framework: Framework, additions: Additions) -> str:
    text = path.read_text("utf-8").rstrip("\n") + "\n\n"
    starts = [found.start() for found in _TABLE.finditer(text)]
    if len(starts) != len(framework.builds):
        raise BadInputError(f"{path} must start each build with a line [[builds]].")
    tables = []
    for build, start, stop in zip(framework.builds, starts, [*starts[1:], None], strict=True):
        table, amended = text[start:stop], paired(build, additions.pairings)
        tables.append((build, table if amended == build else _with_companions(table, amended)))
    for build in additions.builds:
        lower = (n for n, (other, _) in enumerate(tables) if rank(other) < rank(build))
        lines = "".join(f"{key} = {_toml(value)}\n" for key, value in fields_of(build).items())
        tables.insert(next(lower, len(tables)), (build, f"[[builds]]\n{lines}\n"))
    text = (text[: starts[0]] + "".join(table for _, table in tables)).rstrip("\n") + "\n"
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInputError(f"{path} must give each build's companions on one line.") from error
    return text


def _with_companions(table: str, build: Build) -> str:
    value = _toml(build.companions)
    table, replaced = re.subn(r"(?m)^(companions *= *)\{[^}]*\}", rf"\g<1>{value}", table)
    return table if replaced else re.sub(r"(?m)^(?=source\b)", f"companions = {value}\n", table)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return str(value) if isinstance(value, datetime.date) else json.dumps(value)


def _with_cudnn(text: str, rows: tuple[Cudnn, ...]) -> str:
    header, *lines = filter(None, text.splitlines())
    columns = header.split(",")

    def place(line: str) -> list[object]:
        cells = next(csv.DictReader([line], columns))
        return [version(cells["cudnn"]), version(cells["cuda"])]

    for row in rows:
        cells = (getattr(row, name) for name in columns)
        buffer = io.StringIO()
        csv.writer(buffer).writerow(json.dumps(c) if isinstance(c, bool) else c for c in cells)
        new = buffer.getvalue().rstrip()
        later = (n for n, line in enumerate(lines) if place(line) > place(new))
        lines.insert(next(later, len(lines)), new)
    return "\n".join([header, *lines]) + "\n"
