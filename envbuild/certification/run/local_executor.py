"""One machine: several orders at a time, with their layers and its disk shared between them."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from envbuild.certification.cell import Cell
from envbuild.certification.run.build_job import BuildJob, JobEvent, ResultEvent, errored, explained
from envbuild.certification.run.gpu_scheduling import find_slots
from envbuild.certification.run.job_process import Assignment, Built, supervise
from envbuild.certification.run.job_queue import Backlog, Layers, Task
from envbuild.engines.engine import Engine
from envbuild.image import disk_space, inventory
from envbuild.image.base_image import REPOSITORY
from envbuild.image.render_context import Context
from envbuild.indexes.settings import Sources
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.util.errors import EnvbuildError, UnavailableError
from envbuild.util.progress import Progress, human_size

Tell = Callable[[JobEvent], None]
_WAITING = "Waiting for layers that another image is building"


class LocalExecutor:
    def __init__(
        self,
        engine: Engine,
        sources: Sources,
        progress: Progress,
        *,
        jobs: int,
        gpus: str | None,
        min_free: int,
    ) -> None:
        self.engine, self.jobs = engine, jobs
        self._gpus, self._min_free = gpus, min_free
        self._slots = tuple(find_slots(engine, Selection.parse(gpus), sources, progress))
        # Guards what follows, and the engine's connection.
        self._changed = threading.Condition()
        self._building: list[tuple[Context, float]] = []
        """With the disk that each was expected to take."""
        self._in_use = Counter[str]()

    def gpus(self) -> list[Machine]:
        return [slot.machine for slot in self._slots]

    def run(self, orders: Sequence[BuildJob]) -> Generator[JobEvent | None, None, None]:
        events: queue.SimpleQueue[JobEvent] = queue.SimpleQueue()
        stopped, backlog = threading.Event(), Backlog(orders, events.put)
        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                work = [
                    pool.submit(self._drain, backlog, events.put, stopped.is_set)
                    for _ in range(self.jobs)
                ]
                while not (all(job.done() for job in work) and events.empty()):
                    try:
                        yield events.get(timeout=0.2)
                    except queue.Empty:
                        yield None
                for job in work:
                    job.result()
            finally:
                stopped.set()

    def serve(self, order: BuildJob, tell: Tell, stopped: Callable[[], bool]) -> None:
        """Answer an order's cells. Several threads may call this at once."""
        self._drain(Backlog([order], tell), tell, stopped)

    def _drain(self, backlog: Backlog, tell: Tell, stopped: Callable[[], bool]) -> None:
        while backlog and not stopped():
            self._serve_next(backlog, tell, stopped)

    def _serve_next(self, backlog: Backlog, tell: Tell, stopped: Callable[[], bool]) -> None:
        left: dict[str, Cell] = {}
        try:
            with ExitStack() as using, ExitStack() as building:
                with self._changed:
                    if (task := self._take(backlog, stopped)) is None:
                        return
                    left = {cell.id: cell for cell in task.order.cells}
                    # A killed process's containers may still hold a GPU, or an image.
                    self._sweep()
                    using.callback(self._sweep)
                    building.enter_context(self._admitted(task, stopped))
                assignment = Assignment(task.order, self.engine.name, self._slots, self._gpus)
                for message in supervise(assignment, stopped):
                    if isinstance(message, ResultEvent):
                        del left[message.cell.id]
                    if not isinstance(message, Built):
                        tell(message)
                    elif task.context:
                        using.enter_context(self._held(message))
                        building.close()
        except (EnvbuildError, OSError) as error:
            for cell in left.values():
                tell(ResultEvent(errored(cell, *explained(error))))

    def _take(self, backlog: Backlog, stopped: Callable[[], bool]) -> Task | None:
        """The first order that can start, so that one which must wait holds up no other."""
        while backlog and not stopped():
            try:
                task = backlog.ready(self._layers())
            except (EnvbuildError, OSError):
                # Its cells get the error, when it is met again.
                task = backlog.first
            if task:
                backlog.remove(task)
                return task
            backlog.first.say(_WAITING)
            self._wait(stopped)
        return None

    def _layers(self) -> Layers:
        return Layers(disk_space.stored_chains(self.engine), [other for other, _ in self._building])

    def _wait(self, stopped: Callable[[], bool]) -> None:
        while not self._changed.wait(0.5) and not stopped():
            pass

    def _sweep(self) -> None:
        # Podman can fail to list containers while another job removes one.
        with self._changed, suppress(UnavailableError):
            self.engine.remove_left_containers(stopped=False)

    @contextmanager
    def _admitted(self, task: Task, stopped: Callable[[], bool]) -> Iterator[None]:
        """Wait until a build would repeat no other's work, and has room or can get no more."""
        if (context := task.context) is None:
            yield
            return
        while not stopped():
            if self._layers().would_repeat(context):
                task.say(_WAITING)
            elif self._make_room(context, task.say) or not (self._building or +self._in_use):
                break
            else:
                task.say("Waiting for disk space")
            self._wait(stopped)
        self._building.append(entry := (context, self._needed(context)))
        try:
            yield
        finally:
            with self._changed:
                self._building.remove(entry)
                self._changed.notify_all()

    @contextmanager
    def _held(self, built: Built) -> Iterator[None]:
        with self._changed:
            inventory.hold(built.image, fresh=built.fresh)
            self._in_use[built.image] += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_use[built.image] -= 1
                self._changed.notify_all()
                if not self._in_use[built.image]:
                    inventory.release(built.image)

    def _needed(self, context: Context) -> float:
        return disk_space.space_needed(self.engine, context, no_cache=False)

    def _make_room(self, context: Context, say: Callable[[str], None]) -> bool:
        """Remove finished images, the longest unused first, until the build leaves enough free."""
        promised = sum(size for _, size in self._building)
        bases = (i for i in self.engine.images() if any(t.startswith(REPOSITORY) for t in i.tags))
        base = next(bases, None)
        for spare in [*inventory.spare_images(self.engine), None]:
            free = disk_space.free_space(self.engine, base)
            needed = self._needed(context)
            if free is None or not needed or free >= needed + promised + self._min_free:
                return True
            if spare:
                say(f"Removing the finished {spare.ref}, since only {human_size(free)} are free")
                inventory.remove_with_layers(self.engine, spare.id)
        return False


Node = LocalExecutor  # ALIAS
