"""Running a plan: keep the results that still stand, and order the rest."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from msgspec import structs

from envbuild.certification.cell import Cell
from envbuild.certification.plan.build_matrix import CellSettings, ImageGroup, Plan
from envbuild.certification.results import ResultsFolder
from envbuild.certification.run.build_job import (
    BuildJob,
    Executor,
    JobIndexes,
    ResultEvent,
    RunProgress,
)
from envbuild.certification.run.gpu_scheduling import answers_for
from envbuild.certification.run.plan_locks import lock_all, rebuild_command, unlocked
from envbuild.certification.run.project_changes import Changes
from envbuild.image.render_context import Context, digest_of, render
from envbuild.model.lock import Lock
from envbuild.model.target import Machine
from envbuild.projects.files.missing_files import missing_file_hint
from envbuild.projects.project_file import Project
from envbuild.util.errors import quoted
from envbuild.verification.certificate_cache import judges_digest
from envbuild.verification.ignored_files import (
    find_left_out,
    note_left_out,
    with_missing_file_advice,
)


def record_plan(whole: Plan, project: Project, results: ResultsFolder) -> Changes | None:
    """With the state of the project's files, so that results for another state are not reported."""
    changes = Changes(project.path, results.folder) if project.checks else None
    results.begin([_with_digests(cell, changes) for cell in whole.cells])
    return changes


def _with_digests(cell: Cell, changes: Changes | None) -> Cell:
    return structs.replace(cell, files=changes.revision, data=changes.digest) if changes else cell


@dataclass
class Run:
    project: Project
    terms: CellSettings
    places: JobIndexes
    crew: Executor
    results: ResultsFolder
    watcher: RunProgress
    upgrade: bool = False
    reuse: bool = True
    pull: bool = False
    _answers: dict[str, Cell] = field(default_factory=dict)
    _outdated: list[Cell] = field(default_factory=list)

    def carry_out(self, whole: Plan, part: Plan) -> list[Cell]:
        """Answer the cells of ``part``, writing each result as it arrives."""
        changes = record_plan(whole, self.project, self.results)
        for cell in part.cells:
            if cell.status == "incompatible":
                self._show(cell)
        if changes:
            changes.begin()
        if changes and not changes.is_complete:
            self.watcher.note("The project has too many files to compare, so no result is kept.")
        elif changes and changes.example:
            self.watcher.note(f"{quoted(changes.example)} has changed, so the checks run again.")
        note_left_out(find_left_out(self.project.request, self._copied_project), self.watcher)
        try:
            self._follow(self._orders(part.groups, changes), changes)
        finally:
            if changes:
                changes.end()
        return [self._answers[cell.id] for cell in part.cells]

    def _follow(self, orders: Sequence[BuildJob], changes: Changes | None) -> None:
        with closing(self.crew.run(orders)) as events:
            for event in events:
                # Not before the crew has taken the work, so that a refusal loses nothing.
                while self._outdated:
                    self.results.forget(self._outdated.pop())
                if isinstance(event, ResultEvent):
                    is_sure = changes is None or changes.still_hold()
                    cell = self._with_missing_file_advice(event.cell)
                    self._keep(cell if is_sure else structs.replace(cell, inputs=None))
                elif event:
                    self.watcher.moved(event)
                if changes:
                    changes.tick()

    @property
    def _copied_project(self) -> Project | None:
        """The project, if its checks run on a copy of its folder and not on the folder itself."""
        engine = self.crew.engine
        return self.project if engine is None or engine.is_remote else None

    def _with_missing_file_advice(self, cell: Cell) -> Cell:
        """Add how to include a left-out file that a failure misses. No worker can know that."""
        if cell.status not in ("failed", "error"):
            return cell
        request, copied = self.project.request, self._copied_project
        texts = [cell.reason, cell.log]
        if cell.certificate:
            texts += [check.output for check in cell.certificate.checks if check.status == "failed"]
            certificate = with_missing_file_advice(cell.certificate, request, copied)
            cell = structs.replace(cell, certificate=certificate)
        if hint := missing_file_hint(
            "\n".join(filter(None, texts)), find_left_out(request, copied)
        ):
            cell = structs.replace(cell, reason=f"{(cell.reason or '').rstrip('.')}. {hint}")
        return cell

    def _orders(self, groups: Sequence[ImageGroup], changes: Changes | None) -> list[BuildJob]:
        """One for each image that has cells left, with neighbours in layers next to each other."""
        orders: dict[str | None, tuple[list[str], BuildJob]] = {}
        gpus, judges = self.crew.gpus(), judges_digest().encode()
        for cells, order in self._prepared(groups, changes):
            context = render(order.lock) if order.lock else None
            image = self._identity(context)
            inputs = image and digest_of({"image": image.encode(), "judges": judges})[:16]
            cells = [structs.replace(cell, inputs=inputs) for cell in cells]
            if left := [cell for cell in cells if not self._resumed(cell, gpus)]:
                layers = context.chain if context else []
                order = orders.get(image, (layers, order))[1]
                orders[image] = layers, order.of([*order.cells, *left])
        return [order for _, order in sorted(orders.values(), key=lambda pair: pair[0])]

    def _prepared(
        self, groups: Sequence[ImageGroup], changes: Changes | None
    ) -> Iterator[tuple[list[Cell], BuildJob]]:
        """Each group's cells, and an order for its image that has none yet."""
        stamped = [[_with_digests(cell, changes) for cell in g.cells] for g in groups]
        if self.terms.image:
            yield from ((cells, self._order(None, self.places)) for cells in stamped)
            return
        sources, engine = self.places.sources(), self.crew.engine
        locks = lock_all(groups, sources, engine, self.upgrade, self.watcher)
        for cells, found in zip(stamped, locks, strict=True):
            if isinstance(found, Exception):
                for cell in cells:
                    self._keep(unlocked(cell, found))
                continue
            path, stack = self.results.keep_lock(found.lock), found.lock.stack
            cells = [
                structs.replace(cell, stack=stack, rebuild=rebuild_command(path, cell.target))
                for cell in cells
            ]
            places = structs.replace(self.places, wheel_urls=found.sources.wheel_urls)
            yield cells, self._order(found.lock, places)

    def _order(self, lock: Lock | None, places: JobIndexes) -> BuildJob:
        checks = self.project.checks
        folder = str(self.project.path.parent.resolve()) if checks else ""
        include = self.project.request.include
        return BuildJob(
            (), self.terms, lock, checks, folder, places, self.reuse, self.pull, include
        )

    def _identity(self, context: Context | None) -> str | None:
        """What the image will hold, as far as that can be known here."""
        if context is None:
            return self._image_id(self.terms.image)
        return f"{context.digest} {self._image_id(context.lock.base)}"

    def _image_id(self, ref: str | None) -> str | None:
        """A fleet's engines are out of sight, so there only a digest says what a name means."""
        if ref and self.crew.engine:
            found = self.crew.engine.image(ref)
            return found.id if found else None
        return ref if ref and "@sha256:" in ref else None

    def _resumed(self, cell: Cell, gpus: Sequence[Machine]) -> bool:
        """Whether its result has the same inputs, and running it here could say no more."""
        earlier = self.results.earlier(cell)
        if not (earlier and cell.inputs and earlier.inputs == cell.inputs):
            self._outdated.append(cell)
            return False
        fitting = [gpu for gpu in gpus if answers_for(cell.target, gpu)]
        if earlier.status == "passed":
            stands = not fitting or earlier.gpu in fitting
        else:
            # A pass on the CPU must not wipe out a failure on the GPU.
            stands = earlier.status == "failed" and earlier.gpu is not None and not fitting
        if stands and self.reuse:
            self._show(structs.replace(earlier, resumed=True))
        return stands and self.reuse

    def _keep(self, cell: Cell) -> None:
        self.results.keep(cell)
        self._show(cell)

    def _show(self, cell: Cell) -> None:
        self._answers[cell.id] = cell
        self.watcher.answered(cell)
