"""Find the results folders of any number of shards and machines, and merge their cells."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import structs

from envbuild.certification.cell import Cell
from envbuild.certification.reports.conflicts import find_conflicts
from envbuild.certification.reports.outcome import rank_level
from envbuild.certification.reports.safe_text import format_count, keep_start
from envbuild.certification.results import ResultsFolder
from envbuild.projects.files.reserved_names import PLAN_FILE
from envbuild.util.errors import BadInputError

_MAX_SEARCH_DEPTH = 4
# If a cell has several results, the status that is later in this list wins. An error says nothing
# about whether the stack works, so both a pass and a failure replace it.
_STATUS_PRECEDENCE = ("planned", "incompatible", "error", "passed", "failed")
_CONFLICT_HINT = "Leave out the outdated results, or certify them again."
_FOLDER_HINT = "Give the folder that `envbuild certify -o` wrote, or a folder of such folders."


class MergedResults(NamedTuple):
    """The cells of a report and of its baseline, and warnings about conflicting results."""

    cells: list[Cell]
    baseline: list[Cell]
    notes: list[str]


def read_merged_results(folders: Sequence[Path], baseline: Sequence[Path] = ()) -> MergedResults:
    """Read and merge the results under ``folders``, and separately those under ``baseline``.

    ``baseline`` names the results of an earlier run to compare with. If a baseline folder lies
    inside one of ``folders``, its results count only as the baseline. Likewise, one of ``folders``
    that lies inside a baseline folder counts only as current results.
    """
    current_folders = _find_results_folders(folders, excluded=baseline)
    baseline_folders = _find_results_folders(baseline, excluded=folders)
    current_runs = [folder.read_cells() for folder in current_folders]
    baseline_runs = [folder.read_cells() for folder in baseline_folders]

    conflicts = find_conflicts(current_folders, current_runs)
    baseline_conflicts = find_conflicts(baseline_folders, baseline_runs)
    notes = _describe_conflicts(conflicts, "The results")
    notes += _describe_conflicts(baseline_conflicts, "The baseline's results")

    cells = []
    for cell in merge_runs(current_runs):
        if cell.status == "passed" and cell.id in conflicts:
            # The pass may be for other code or another lock.
            reason = f"The results come from {conflicts[cell.id]}. {_CONFLICT_HINT}"
            cell = structs.replace(cell, status="error", reason=reason, certificate=None)
        cells.append(cell)
    return MergedResults(cells, merge_runs(baseline_runs), notes)


def merge_runs(runs: Iterable[Sequence[Cell]]) -> list[Cell]:
    """Merge several runs into one result for each cell id, in the plan's order.

    If several runs have a result for the same cell, a failure wins over a pass, and a pass over an
    error. The order of ``runs`` does not matter.
    """
    results_by_id = defaultdict(list)
    for run in sorted(runs, key=lambda run: (-len(run), [cell.id for cell in run])):
        for cell in run:
            results_by_id[cell.id].append(cell)
    return [max(results, key=_rank_result) for results in results_by_id.values()]


def _rank_result(cell: Cell) -> tuple[int, bool, int, str, bytes]:
    return (
        _STATUS_PRECEDENCE.index(cell.status),
        cell.fails_the_run,
        rank_level(cell),
        str(cell.finished or ""),
        # This breaks any remaining tie in the same way every time.
        msgspec.json.encode(cell),
    )


def _find_results_folders(roots: Sequence[Path], excluded: Sequence[Path]) -> list[ResultsFolder]:
    excluded_paths = {folder.resolve() for folder in excluded if folder.exists()}
    unique_folders = {}
    for root in roots:
        try:
            folders = list(_search_for_plans(root, excluded_paths, _MAX_SEARCH_DEPTH))
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            raise BadInputError(message, _FOLDER_HINT) from error
        if not folders:
            raise BadInputError(
                f"There are no results in {root}: it has no {PLAN_FILE}.", _FOLDER_HINT
            )
        for folder in folders:
            unique_folders[folder.resolve()] = folder
    return [ResultsFolder(folder) for folder in unique_folders.values()]


def _search_for_plans(folder: Path, excluded: Collection[Path], depth: int) -> Iterator[Path]:
    if (folder / PLAN_FILE).exists():
        yield folder
    elif depth:
        for path in sorted(folder.iterdir()):
            if path.is_dir() and path.resolve() not in excluded:
                yield from _search_for_plans(path, excluded, depth - 1)


def _describe_conflicts(conflicts: Mapping[str, str], subject: str) -> list[str]:
    notes = []
    for reason in sorted(set(conflicts.values())):
        cell_ids = [cell_id for cell_id in conflicts if conflicts[cell_id] == reason]
        notes.append(
            f"{subject} come from {reason}, so they may disagree about "
            f"{format_count(len(cell_ids), 'cell')}: {keep_start(', '.join(cell_ids), 300)}."
        )
    return notes
