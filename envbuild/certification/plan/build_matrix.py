"""A project file as cells, and the images that they share. Pure, and offline."""

import hashlib
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct, structs

from envbuild.certification.cell import MAX_CELLS, Cell
from envbuild.certification.plan.axes import Axes, Row, Value, short_hash, too_many
from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.resolver import Fitting
from envbuild.matrix.causes import Problem
from envbuild.matrix.versions import version
from envbuild.model.certificate import Level
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target
from envbuild.projects.project_file import Project, at_key
from envbuild.util.errors import BadInputError

_MAX_ID = 64


class CellSettings(Struct, frozen=True):
    """What the command line asks of every cell."""

    require: Level | None = None
    workloads: Literal["quick", "full"] = "quick"
    image: str | None = None
    """A finished image, which takes the matrix's place."""
    python_path: str | None = None
    ignore_lock: bool = False


class ImageGroup(NamedTuple):
    """The cells that share an image."""

    cells: tuple[Cell, ...]
    request: Request | None = None
    target: Target = Target()
    """All that the image must serve, even where only some of its cells are run."""


class Plan(NamedTuple):
    cells: tuple[Cell, ...]
    groups: tuple[ImageGroup, ...]
    """Of the cells that can run."""
    notes: tuple[str, ...] = ()


def make_plan(
    project: Project,
    terms: CellSettings,
    *,
    vendor: bool,
    command: Sequence[str] = ("envbuild", "certify"),
    here: Sequence[Machine] = (),
) -> Plan:
    """``here`` are the GPUs to fit the stacks to where the project names no target."""
    targets: list[Machine | None] = [*dict.fromkeys(project.machines)] or [None]
    cells = _Cells(project, terms, targets, shlex.join(command))
    if terms.image:
        if len(targets) > MAX_CELLS:
            raise too_many(f"{len(targets):,}")
        whole = Value(terms.image, terms.image, "image")
        found = tuple(cells.of(Row((whole,), Request())))
        return Plan(found, (ImageGroup(found),))
    with at_key(project.path):
        axes = parse_axes(project)
        if not (axes.axes or project.checks) and project.request == Request():
            raise BadInputError("It names nothing to certify.", "Add requires, or a [matrix].")
        planned: list[Cell] = []
        groups: list[ImageGroup] = []
        runnable: set[Value] = set()
        for row in axes.rows(project.request):
            request = _at_newest(row.request, axes.frameworks, vendor)
            judged, shared = _judged(list(cells.of(row)), request, here, vendor)
            planned += judged
            groups += shared
            runnable.update(row.values if shared else ())
    notes = [
        f"matrix.{axis.name}: no cell with {value.label} can run."
        for axis in axes.axes
        for value in axis.values
        if groups and value not in runnable
    ]
    stacks = (cell.stack for cell in planned if cell.stack)
    if {"cuda", "cudnn"} & {axis.name for axis in axes.axes} and not all(s.cuda for s in stacks):
        notes.append("cuda and cudnn choose a framework's build: some package must need one.")
    return Plan(tuple(planned), tuple(groups), tuple(notes))


def parse_axes(project: Project) -> Axes:
    return Axes(project.matrix, len(set(project.machines)) or 1)


def refused(cell: Cell, problems: Sequence[Problem]) -> Cell:
    reason = " ".join(problem.message for problem in problems)
    cause = problems[0].cause
    return structs.replace(cell, status="incompatible", stack=None, reason=reason, cause=cause)


class _Cells:
    """Makes a row's cells. An id depends on the cell's own values, and on no other cell."""

    def __init__(
        self, project: Project, terms: CellSettings, targets: Sequence[Machine | None], command: str
    ) -> None:
        self._required, self._command = project.required, command
        self._targets = [(t, _target_slug(t), msgspec.json.encode(t)) for t in targets]
        self._asked = hashlib.sha256(msgspec.json.encode((terms, project.checks))).digest()

    def of(self, row: Row) -> Iterator[Cell]:
        label = ", ".join(value.label for value in row.values) or _label(row.request)
        # A wheel's folder differs between checkouts, and its content is in the lock.
        request = re.sub(rb'file://[^"]*/', b"", msgspec.json.encode(row.request.identity))
        for target, target_slug, encoded in self._targets:
            name = "-".join([*(value.slug for value in row.values), *target_slug]) or "default"
            if len(name) > _MAX_ID:
                name = f"{name[: _MAX_ID - 9].rstrip('.-')}-{short_hash(name)}"
            yield Cell(
                id=name,
                status="planned",
                stack=None,
                reason=None,
                certificate=None,
                row=label,
                target=target,
                required=target in self._required,
                question=hashlib.sha256(self._asked + request + encoded).hexdigest()[:16],
                command=f"{self._command} --cell {name}",
            )


def _label(request: Request) -> str:
    names = [text.partition("@")[0].strip() for text in request.requirements]
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3) or "Python"


def _target_slug(machine: Machine | None) -> list[str]:
    if machine is None:
        return []
    name = re.sub(r"^(geforce|tesla) |[^a-z0-9]", "", (machine.gpu or "driver").lower())
    return [name, *filter(None, [machine.driver])]


def _at_newest(request: Request, frameworks: set[str], vendor: bool) -> Request:
    """A series means its newest release. An old GPU must not take the whole row back with it."""
    best = Fitting(request, vendor=vendor).best(()) if frameworks else None
    releases = best.stack().frameworks.items() if best else ()
    pins = (f"{name}=={version(release)}" for name, release in releases if name in frameworks)
    return structs.replace(request, requirements=(*dict.fromkeys([*pins, *request.requirements]),))


def _judged(
    cells: list[Cell], request: Request, here: Sequence[Machine], vendor: bool
) -> tuple[list[Cell], list[ImageGroup]]:
    """A row's cells as the rules see them, in as few images as serve them all: mostly one."""
    fitting = Fitting(request, vendor=vendor)

    def machines(some: Sequence[Cell]) -> list[Machine]:
        return [cell.target for cell in some if cell.target] or [*here]

    judged = {cell.id: cell for cell in cells}
    fit = []
    for cell in cells:
        if fitting.best(machines([cell])):
            fit.append(cell)
        else:
            judged[cell.id] = refused(cell, fitting.problems(machines([cell])))
    groups = []
    for members, best in _shares(fit, lambda some: fitting.best(machines(some))):
        stack = best.stack()
        staffed = tuple(structs.replace(cell, stack=stack) for cell in members)
        judged |= {cell.id: cell for cell in staffed}
        target = Target.of(machines(members), "given" if members[0].target else "detected")
        groups.append(ImageGroup(staffed, request, target))
    return list(judged.values()), groups


def _shares(
    cells: list[Cell], best: Callable[[Sequence[Cell]], Candidate | None]
) -> list[tuple[list[Cell], Candidate]]:
    """Cells that each have a stack, in sets that have one in common."""
    # Adding them one by one would judge every earlier target again.
    if cells and (for_all := best(cells)):
        return [(cells, for_all)]
    shares: list[tuple[list[Cell], Candidate]] = []
    for cell in cells:
        for place, (others, _) in enumerate(shares):
            if together := best([*others, cell]):
                shares[place] = [*others, cell], together
                break
        else:
            alone = best([cell])
            assert alone
            shares.append(([cell], alone))
    return shares


Terms = CellSettings  # ALIAS
Group = ImageGroup  # ALIAS
axes_of = parse_axes  # ALIAS
