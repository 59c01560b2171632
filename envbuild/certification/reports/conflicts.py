"""Finding results that cannot stand in one report, since they speak of different code or locks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.results import ResultsFolder
from envbuild.model.lock import Lock

# Each continues "The results come from".
_PLANS = "different plans"
_COMMITS = "different commits of the project"
_LOCKS = "different locks"
_IMAGES = "different images"
_PACKAGE = "different copies of {}"


class _Claim(NamedTuple):
    """A cell's result takes ``value`` for ``subject``. All results must agree on that."""

    reason: str
    subject: Hashable
    value: str
    cell_id: str


def find_conflicts(
    folders: Sequence[ResultsFolder], runs: Sequence[Sequence[Cell]]
) -> dict[str, str]:
    """Return the ids of the cells whose results disagree, each with the reason.

    Nothing says which side is the current one, so the cells of both sides are returned.
    """
    by_subject = defaultdict(list)
    for results, cells in zip(folders, runs, strict=True):
        for claim in _claims(results, cells):
            by_subject[claim.reason, claim.subject].append(claim)
    reasons = defaultdict(set)
    for claims in by_subject.values():
        if len({claim.value for claim in claims}) > 1:
            for claim in claims:
                reasons[claim.cell_id].add(claim.reason)
    return {cell_id: " and ".join(sorted(found)) for cell_id, found in sorted(reasons.items())}


def _claims(results: ResultsFolder, cells: Sequence[Cell]) -> Iterator[_Claim]:
    # A row's cells share one image and one lock, unless the plan gave them different stacks.
    plan = results.read_plan()
    images = defaultdict(list)
    for planned in plan:
        images[planned.row, str(planned.stack)].append(planned.id)
    locks: dict[str, Lock | None] = {}

    for planned, cell in zip(plan, cells, strict=True):
        yield _Claim(_PLANS, cell.id, cell.question, cell.id)
        if cell.files:
            yield _Claim(_COMMITS, cell.row, cell.files, cell.id)
        if cell.status not in ("passed", "failed"):
            continue
        if cell.lock_file is None:
            if cell.certificate:
                image_id = cell.certificate.image.id.removeprefix("sha256:")
                yield _Claim(_IMAGES, cell.row, image_id, cell.id)
            continue
        # With no target, each machine locks for its own GPU.
        machine = None if cell.target else cell.gpu
        for ids in ([cell.id], images[planned.row, str(planned.stack)]):
            yield _Claim(_LOCKS, (*ids, machine), cell.lock_file, cell.id)
        if cell.lock_file not in locks:
            locks[cell.lock_file] = results.read_lock(cell.lock_file)
        if lock := locks[cell.lock_file]:
            yield from _package_claims(lock, cell)


def _package_claims(lock: Lock, cell: Cell) -> Iterator[_Claim]:
    """Rows have locks of their own, but one file or one local folder is the same in all."""
    for package in lock.distributions:
        is_direct = package.recipe is not None and package.recipe.origin != "index"
        subject = package.name if is_direct else package.file
        yield _Claim(_PACKAGE.format(package.name), subject, package.sha256, cell.id)
