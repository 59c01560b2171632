"""A folder of results: the whole plan, and a file for each cell that has been answered."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from envbuild.certification.cell import Cell
from envbuild.model.lock import Lock, read_lock
from envbuild.projects.files.file_selection import PLAN as PLAN
from envbuild.projects.files.file_selection import REPORTS, RESULTS
from envbuild.util import home
from envbuild.util.errors import BadInputError, is_disk_full
from envbuild.util.output_files import MANIFEST, OutputFolder
from envbuild.util.textfile import read_text, versioned_json

SCHEMA: Final = 1
_MUST_MATCH_PLAN = ("id", "question", "files", "data")
_MAX_BYTES = 64 * 2**20
_REPORT_TITLE = re.compile(rb'\A## envbuild: |<title>envbuild: |<testsuites name="envbuild"')


class _PlanFile(Struct):
    schema: Literal[1]
    cells: Sequence[Cell]


class _CellFile(Struct):
    schema: Literal[1]
    cell: Cell


T = TypeVar("T", _PlanFile, _CellFile)


class ResultsFolder:
    """Every shard writes the same plan, so a report can tell which cells never came back."""

    def __init__(self, folder: Path, *, force: bool = False) -> None:
        self.folder = folder
        self._output = OutputFolder(folder, force)

    def check(self) -> None:
        """Refuse a folder in which the results would overwrite something of the user's."""
        self._output.check(self._earlier_reports())
        if self._output.force or (self.folder / PLAN).exists():
            return
        for name in sorted(RESULTS - {MANIFEST}):
            if os.path.lexists(self.folder / name):
                raise BadInputError(
                    f"{self.folder / name} exists, and envbuild did not write it.",
                    "Choose another folder with -o, or add --force to write there anyway.",
                )

    def _earlier_reports(self) -> dict[str, Path | None]:
        """The reports' names, each with the file itself if it is known without a checksum.

        Release 0.1.0 wrote no manifest, so its reports are recognised by their titles.
        """
        reports: dict[str, Path | None] = dict.fromkeys(REPORTS.values())
        if (self.folder / PLAN).exists() and not (self.folder / MANIFEST).exists():
            for name in reports:
                path = self.folder / name
                if path.is_file() and _REPORT_TITLE.search(path.read_bytes()[:2000]):
                    reports[name] = path
        return reports

    def begin(self, plan: Sequence[Cell]) -> None:
        self._output.remove(self._earlier_reports())
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The plan goes first, since it is what marks a folder as ours.
            _write(self.folder / PLAN, _PlanFile(SCHEMA, plan))
            for name in ("cells", "locks"):
                (self.folder / name).mkdir(exist_ok=True)
        except OSError as error:
            if is_disk_full(error):
                raise
            message = f"Cannot write to {self.folder}: {error.strerror}."
            raise BadInputError(message, "Choose another folder with -o.") from error

    def keep(self, cell: Cell) -> None:
        _write(self._path(cell), _CellFile(SCHEMA, cell))

    def keep_reports(self, reports: Mapping[str, str]) -> None:
        """Write the reports, given by file name."""
        self._output.write({name: text.encode() for name, text in reports.items()})

    def keep_lock(self, lock: Lock) -> str:
        """Returns its path within the folder."""
        name = f"locks/{lock.digest[:16]}.lock"
        home.write_atomic(self.folder / name, lock.dumps())
        return name

    def forget(self, cell: Cell) -> None:
        self._path(cell).unlink(missing_ok=True)

    def earlier(self, planned: Cell) -> Cell | None:
        """The answer kept for this very question. A damaged file counts as none."""
        with suppress(BadInputError):
            return self._answer(planned)
        return None

    def read(self) -> list[Cell]:
        """Every cell of the plan, in its order, with its answer if it has one."""
        return [self._answer(cell) or cell for cell in self.read_plan()]

    def read_plan(self) -> Sequence[Cell]:
        return _read(self.folder / PLAN, _PlanFile).cells

    def read_lock(self, name: str) -> Lock | None:
        """Read a lock by its path within the folder. A copy of the results may lack it."""
        path = self.folder / name
        return read_lock(path) if path.exists() else None

    def _answer(self, planned: Cell) -> Cell | None:
        path = self._path(planned)
        if planned.status == "incompatible" or not path.exists():
            return None
        cell = _read(path, _CellFile).cell
        if any(getattr(cell, key) != getattr(planned, key) for key in _MUST_MATCH_PLAN):
            return None
        return structs.replace(cell, required=planned.required, command=planned.command)

    def _path(self, cell: Cell) -> Path:
        return self.folder / "cells" / f"{cell.id}.json"


def _write(path: Path, document: _PlanFile | _CellFile) -> None:
    home.write_atomic(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def _read(path: Path, kind: type[T]) -> T:
    try:
        text = read_text(path, _MAX_BYTES, typed=False)
        return msgspec.convert(versioned_json(text, str(path), "results", SCHEMA), kind)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise BadInputError(
            f"{path} is not a valid result: {error}.", "`envbuild certify` writes it again."
        ) from error


Results = ResultsFolder  # ALIAS
