"""Run build jobs in parallel on one machine, where they share image layers and disk space."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.run.build_job import (
    BuildJob,
    JobEvent,
    ResultEvent,
    describe_error,
    mark_error,
)
from envbuild.certification.run.gpu_scheduling import find_gpu_slots
from envbuild.certification.run.job_process import (
    ImageReadyEvent,
    JobAssignment,
    run_in_child_process,
)
from envbuild.certification.run.job_queue import EngineLayers, JobQueue, QueuedJob
from envbuild.engines.images import Image
from envbuild.image import disk_space, inventory, pruning
from envbuild.image.base_image import BASE_REPOSITORY
from envbuild.image.render_context import BuildContext
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.pipeline import Session
from envbuild.util.errors import EnvbuildError, UnavailableError
from envbuild.util.progress import human_size

EmitEvent = Callable[[JobEvent], None]
ShouldStop = Callable[[], bool]

_WAITING_FOR_LAYERS = "Waiting for layers that another job is building"


class LocalExecutorOptions(NamedTuple):
    """How much of a machine ``certify`` or a worker may use."""

    jobs: int
    """The number of jobs that run at the same time."""
    gpus: str | None
    """The value of ``--gpus``."""
    min_free: int
    """The disk space to keep free, in bytes.

    If a build would leave less, images whose cells have all been verified are removed first.
    """


class _RunningBuild(NamedTuple):
    """A build in progress, and the bytes of disk that it was expected to take."""

    context: BuildContext
    expected_size: float


class LocalExecutor:
    """An ``Executor`` that runs build jobs in parallel on one machine's container engine.

    ``certify`` uses it directly for a local run. In a fleet, each Dask worker uses one.
    """

    def __init__(self, session: Session, options: LocalExecutorOptions) -> None:
        self.engine = session.require_engine()
        self.options = options
        self._matrix = session.matrix
        self._slots = tuple(find_gpu_slots(session, GpuSelection.parse(options.gpus)))
        # This guards the two attributes below, the job queue and the engine's connection.
        self._state_changed = threading.Condition()
        self._builds: list[_RunningBuild] = []
        self._image_users = Counter[str]()
        """The number of running jobs that use each image, by image id."""

    def list_gpus(self) -> list[Machine]:
        """Return the GPUs that cells can run on."""
        return [slot.machine for slot in self._slots]

    def run_jobs(self, jobs: Sequence[BuildJob]) -> Generator[JobEvent | None, None, None]:
        """Run the jobs in a pool of threads, and yield their events."""
        events: queue.SimpleQueue[JobEvent] = queue.SimpleQueue()
        stopping = threading.Event()
        job_queue = JobQueue(jobs, events.put, self._matrix)
        with ThreadPoolExecutor(self.options.jobs) as pool:
            try:
                futures = [
                    pool.submit(self._drain_queue, job_queue, events.put, stopping.is_set)
                    for _ in range(self.options.jobs)
                ]
                while not (all(future.done() for future in futures) and events.empty()):
                    try:
                        yield events.get(timeout=0.2)
                    except queue.Empty:
                        yield None
                for future in futures:
                    future.result()
            finally:
                stopping.set()

    def run_one_job(self, job: BuildJob, emit: EmitEvent, should_stop: ShouldStop) -> None:
        """Run one job, and pass each of its events to ``emit``. Return when the job has ended.

        The job ends early if ``should_stop`` returns true. Several threads may call this at the
        same time.
        """
        self._drain_queue(JobQueue([job], emit, self._matrix), emit, should_stop)

    def _drain_queue(self, job_queue: JobQueue, emit: EmitEvent, should_stop: ShouldStop) -> None:
        while job_queue and not should_stop():
            self._run_next_job(job_queue, emit, should_stop)

    def _run_next_job(self, job_queue: JobQueue, emit: EmitEvent, should_stop: ShouldStop) -> None:
        unfinished: dict[str, Cell] = {}
        try:
            with ExitStack() as during_job, ExitStack() as during_build:
                with self._state_changed:
                    queued = self._take_ready_job(job_queue, should_stop)
                    if queued is None:
                        return
                    unfinished = {cell.id: cell for cell in queued.job.cells}
                    # The containers of a killed process may still use a GPU or an image.
                    self._remove_orphan_containers()
                    during_job.callback(self._remove_orphan_containers)
                    during_build.enter_context(self._reserve_build(queued, should_stop))

                assignment = JobAssignment(
                    queued.job, self.engine.name, self._slots, self.options.gpus
                )
                for message in run_in_child_process(assignment, should_stop):
                    if isinstance(message, ImageReadyEvent):
                        if queued.context:
                            during_job.enter_context(self._protect_image(message))
                            during_build.close()
                        continue
                    if isinstance(message, ResultEvent):
                        del unfinished[message.cell.id]
                    emit(message)
        except (EnvbuildError, OSError) as error:
            reason, hint = describe_error(error)
            for cell in unfinished.values():
                emit(ResultEvent(mark_error(cell, reason, hint)))

    def _take_ready_job(self, job_queue: JobQueue, should_stop: ShouldStop) -> QueuedJob | None:
        """Wait for a job that can start, and take it from the queue. Return None if none is left.

        Jobs that wait for another build's layers are skipped, so they delay no other job. None is
        also returned if the run is stopped.
        """
        while job_queue and not should_stop():
            try:
                queued = job_queue.find_ready(self._inspect_layers())
            except (EnvbuildError, OSError):
                # Take the first job anyway. Starting it raises the same error, which then becomes
                # the result of its cells.
                queued = job_queue.first
            if queued:
                job_queue.remove(queued)
                return queued
            job_queue.first.report_status(_WAITING_FOR_LAYERS)
            self._wait_for_change(should_stop)
        return None

    def _inspect_layers(self) -> EngineLayers:
        building = [build.context for build in self._builds]
        return EngineLayers(disk_space.list_stored_layer_digests(self.engine), building)

    def _wait_for_change(self, should_stop: ShouldStop) -> None:
        while not self._state_changed.wait(0.5) and not should_stop():
            pass

    def _remove_orphan_containers(self) -> None:
        # Podman can fail to list containers while another job removes one.
        with self._state_changed, suppress(UnavailableError):
            self.engine.remove_leftover_containers(stopped=False)

    @contextmanager
    def _reserve_build(self, queued: QueuedJob, should_stop: ShouldStop) -> Iterator[None]:
        """Wait until the job's build may start, and count it as running during the ``with`` block.

        A build waits while another build is making layers that both need, or while disk space is
        short.
        """
        context = queued.context
        if context is None:
            yield
            return
        while not should_stop():
            if self._inspect_layers().would_repeat_work(context):
                queued.report_status(_WAITING_FOR_LAYERS)
            elif self._free_disk_space(context, queued.report_status):
                break
            elif not self._builds and not any(self._image_users.values()):
                # No other job is running, so waiting would not free any more space.
                break
            else:
                queued.report_status("Waiting for disk space")
            self._wait_for_change(should_stop)
        build = _RunningBuild(context, self._estimate_size(context))
        self._builds.append(build)
        try:
            yield
        finally:
            with self._state_changed:
                self._builds.remove(build)
                self._state_changed.notify_all()

    @contextmanager
    def _protect_image(self, event: ImageReadyEvent) -> Iterator[None]:
        """While a job uses an image, prevent the image from being removed to free disk space."""
        with self._state_changed:
            inventory.mark_in_use(event.image_id, fresh=event.is_new)
            self._image_users[event.image_id] += 1
        try:
            yield
        finally:
            with self._state_changed:
                self._image_users[event.image_id] -= 1
                self._state_changed.notify_all()
                if not self._image_users[event.image_id]:
                    inventory.mark_spare(event.image_id)

    def _estimate_size(self, context: BuildContext) -> float:
        return disk_space.estimate_build_space(self.engine, context, no_cache=False)

    def _free_disk_space(self, context: BuildContext, report_status: Callable[[str], None]) -> bool:
        """Free disk space for building ``context``, and return whether there is then enough.

        Images whose cells have all been verified are removed, oldest first, until the build fits.
        ``report_status`` is called with a message for each removal.
        """
        reserved = self.options.min_free + sum(build.expected_size for build in self._builds)
        base_image = self._find_base_image()
        # The final None measures the space once more, after the last image was removed.
        for spare in [*inventory.list_spare_images(self.engine), None]:
            free = disk_space.measure_free_space(self.engine, base_image)
            needed = self._estimate_size(context)
            if free is None or not needed or free >= needed + reserved:
                return True
            if spare:
                report_status(
                    f"Removing the finished image {spare.ref}: only {human_size(free)} are free"
                )
                pruning.remove_with_layers(self.engine, spare.id)
        return False

    def _find_base_image(self) -> Image | None:
        """Return any envbuild base image, or None.

        It is used to start the container that measures the engine's free disk space.
        """
        for image in self.engine.images():
            if any(tag.startswith(BASE_REPOSITORY) for tag in image.tags):
                return image
        return None
