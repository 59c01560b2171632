"""Read and write the results folder of ``certify``: the plan, cell results, locks and reports."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from envbuild.certification.cell import Cell
from envbuild.model.lock import Lock, read_lock
from envbuild.projects.files.reserved_names import PLAN_FILE, REPORT_FILES, RESULT_ENTRIES
from envbuild.util.errors import BadInputError, is_disk_full
from envbuild.util.file_writing import write_atomic
from envbuild.util.output_folder import OutputFolder
from envbuild.util.output_manifest import MANIFEST_NAME
from envbuild.util.textfile import decode_versioned_json, read_text

SCHEMA: Final = 1
# A stored result counts for a planned cell only if these fields are equal in both.
_MUST_MATCH_PLAN = ("id", "question", "files", "data")
_MAX_FILE_SIZE = 64 * 2**20
_REPORT_TITLE = re.compile(rb'\A## envbuild: |<title>envbuild: |<testsuites name="envbuild"')


class _PlanFile(Struct):
    """The content of ``envbuild-plan.json``."""

    schema: Literal[1]
    cells: Sequence[Cell]


class _CellFile(Struct):
    """The content of ``cells/ID.json``."""

    schema: Literal[1]
    cell: Cell


_Document = TypeVar("_Document", _PlanFile, _CellFile)


class ResultsFolder:
    """Reads and writes the results folder, which ``certify -o`` names.

    A shard stores the list of all planned cells, even though it runs only some of them. A report
    can then tell which cells have no result, for example because a CI job was lost.
    """

    def __init__(self, folder: Path, *, force: bool = False) -> None:
        self.folder = folder
        self._output = OutputFolder(folder, force)

    def check_writable(self) -> None:
        """Raise ``BadInputError`` if writing results would overwrite a file of the user's."""
        self._output.check(self._find_earlier_reports())
        if self._output.force or (self.folder / PLAN_FILE).exists():
            return
        for name in sorted(RESULT_ENTRIES - {MANIFEST_NAME}):
            if os.path.lexists(self.folder / name):
                raise BadInputError(
                    f"{self.folder / name} exists, and envbuild did not write it.",
                    "Choose another folder with -o, or add --force to write there anyway.",
                )

    def write_plan(self, cells: Sequence[Cell]) -> None:
        """Start a run: create the folder, remove earlier reports, and write the planned cells."""
        self._output.remove(self._find_earlier_reports())
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The plan is written first, because it marks the folder as envbuild's.
            _write_document(self.folder / PLAN_FILE, _PlanFile(SCHEMA, cells))
            for name in ("cells", "locks"):
                (self.folder / name).mkdir(exist_ok=True)
        except OSError as error:
            if is_disk_full(error):
                raise
            message = f"Cannot write to {self.folder}: {error.strerror}."
            raise BadInputError(message, "Choose another folder with -o.") from error

    def write_cell(self, cell: Cell) -> None:
        """Store the result of a cell."""
        _write_document(self._cell_path(cell), _CellFile(SCHEMA, cell))

    def write_reports(self, reports: Mapping[str, str]) -> None:
        """Write reports into the folder. ``reports`` maps each file name to the report's text."""
        self._output.write({name: text.encode() for name, text in reports.items()})

    def write_lock(self, lock: Lock) -> str:
        """Store a lock, and return its path relative to the folder."""
        name = f"locks/{lock.digest[:16]}.lock"
        write_atomic(self.folder / name, lock.dumps())
        return name

    def remove_cell(self, cell: Cell) -> None:
        """Delete the stored result of a cell, if there is one."""
        self._cell_path(cell).unlink(missing_ok=True)

    def read_earlier_result(self, planned: Cell) -> Cell | None:
        """Return the stored result for a planned cell, or None if it is missing or damaged."""
        try:
            return self._read_result(planned)
        except BadInputError:
            return None

    def read_cells(self) -> list[Cell]:
        """Return every cell of the plan in order, each with its result if it has one."""
        return [self._read_result(cell) or cell for cell in self.read_plan()]

    def read_plan(self) -> Sequence[Cell]:
        """Return the cells as they were planned, without results."""
        return _read_document(self.folder / PLAN_FILE, _PlanFile).cells

    def read_lock(self, name: str) -> Lock | None:
        """Return the lock at ``name``, a path relative to the folder, or None if it is missing."""
        path = self.folder / name
        return read_lock(path) if path.exists() else None

    def _find_earlier_reports(self) -> dict[str, Path | None]:
        """Find the reports that envbuild 0.1.0 wrote in this folder, so that they can be replaced.

        Return a mapping from each report's file name to its path, or to None if there is no such
        report. envbuild normally recognises its own files by the checksums in
        ``envbuild-files.json``. Release 0.1.0 did not write that file, so its reports are
        recognised by their titles.
        """
        reports: dict[str, Path | None] = dict.fromkeys(REPORT_FILES.values())
        if (self.folder / PLAN_FILE).exists() and not (self.folder / MANIFEST_NAME).exists():
            for name in reports:
                path = self.folder / name
                if path.is_file() and _REPORT_TITLE.search(path.read_bytes()[:2000]):
                    reports[name] = path
        return reports

    def _read_result(self, planned: Cell) -> Cell | None:
        path = self._cell_path(planned)
        if planned.status == "incompatible" or not path.exists():
            return None
        cell = _read_document(path, _CellFile).cell
        if any(getattr(cell, key) != getattr(planned, key) for key in _MUST_MATCH_PLAN):
            return None
        # These two can change in the plan without making the result invalid.
        return structs.replace(cell, required=planned.required, command=planned.command)

    def _cell_path(self, cell: Cell) -> Path:
        return self.folder / "cells" / f"{cell.id}.json"


def _write_document(path: Path, document: _PlanFile | _CellFile) -> None:
    write_atomic(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def _read_document(path: Path, kind: type[_Document]) -> _Document:
    try:
        text = read_text(path, _MAX_FILE_SIZE, typed=False)
        return msgspec.convert(decode_versioned_json(text, str(path), "results", SCHEMA), kind)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise BadInputError(
            f"{path} is not a valid result: {error}.", "Run `envbuild certify` to write it again."
        ) from error
