"""Finding and reading the folders that a report is made from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from envbuild.certification.cell import Cell
from envbuild.certification.reports.conflicts import find_conflicts
from envbuild.certification.reports.merge import merge
from envbuild.certification.reports.safe_text import counted, start_of
from envbuild.certification.results import PLAN, ResultsFolder
from envbuild.util.errors import BadInputError

_DEPTH = 4
_CONFLICT_HINT = "Leave out the outdated results, or certify them again."
_HINT = "Give the folder that `envbuild certify -o` wrote, or a folder of such folders."


class Runs(NamedTuple):
    cells: list[Cell]
    baseline: list[Cell]
    notes: list[str]


def read_merged_results(folders: Sequence[Path], baseline: Sequence[Path] = ()) -> Runs:
    """Where one side lies within a folder of the other, it is not counted for both."""
    now, before = _open(folders, baseline), _open(baseline, folders)
    runs, earlier_runs = [r.read() for r in now], [r.read() for r in before]
    conflicts = find_conflicts(now, runs)
    notes = list(_conflict_notes(conflicts, "The results"))
    notes += _conflict_notes(find_conflicts(before, earlier_runs), "The baseline's results")
    cells = [_without_pass(cell, conflicts.get(cell.id)) for cell in merge(runs)]
    return Runs(cells, merge(earlier_runs), notes)


def _without_pass(cell: Cell, conflict: str | None) -> Cell:
    """Turn a pass into an error if it may be for other code or another lock."""
    if conflict is None or cell.status != "passed":
        return cell
    reason = f"The results come from {conflict}. {_CONFLICT_HINT}"
    return structs.replace(cell, status="error", reason=reason, certificate=None)


def _open(folders: Sequence[Path], others: Sequence[Path]) -> list[ResultsFolder]:
    apart = {folder.resolve() for folder in others if folder.exists()}
    found = {path.resolve(): path for folder in folders for path in _find(folder, apart)}
    return [ResultsFolder(path) for path in found.values()]


def _find(folder: Path, apart: Collection[Path]) -> list[Path]:
    try:
        found = list(_search(folder, apart, _DEPTH))
    except OSError as error:
        raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.", _HINT) from error
    if not found:
        raise BadInputError(f"There are no results in {folder}: it has no {PLAN}.", _HINT)
    return found


def _search(folder: Path, apart: Collection[Path], depth: int) -> Iterator[Path]:
    if (folder / PLAN).exists():
        yield folder
    elif depth:
        for path in sorted(folder.iterdir()):
            if path.is_dir() and path.resolve() not in apart:
                yield from _search(path, apart, depth - 1)


def _conflict_notes(conflicts: Mapping[str, str], whose: str) -> Iterator[str]:
    for reason in sorted(set(conflicts.values())):
        ids = [cell_id for cell_id in conflicts if conflicts[cell_id] == reason]
        yield (
            f"{whose} come from {reason}, and so may say different things of "
            f"{counted(len(ids), 'cell')}: {start_of(', '.join(ids), 300)}."
        )


read_runs = read_merged_results  # ALIAS
