"""Queue one machine's jobs, and pick the next job so that no layer is built twice."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from envbuild.certification.run.build_job import BuildJob, StepEvent
from envbuild.image.disk_space import count_shared_layers
from envbuild.image.render_context import BuildContext, render
from envbuild.matrix.tables import Matrix

# How many waiting jobs to consider. Considering a job means rendering its build context, and jobs
# later in the queue share fewer layers with the images that are already built.
_LOOK_AHEAD = 32


class QueuedJob:
    """A job that has not started yet."""

    def __init__(self, job: BuildJob, emit: Callable[[StepEvent], None], matrix: Matrix) -> None:
        self.job = job
        self._emit = emit
        self._matrix = matrix
        self._status = ""

    def report_status(self, text: str) -> None:
        """Report what the job is waiting for, unless the text is the same as last time."""
        if text != self._status:
            self._status = text
            self._emit(StepEvent(self.job.cell_ids, text))

    @cached_property
    def context(self) -> BuildContext | None:
        """The job's build context, or None if it uses an existing image."""
        return render(self.job.lock, matrix=self._matrix) if self.job.lock else None


@dataclass(frozen=True)
class EngineLayers:
    """The layers that an engine has, and the builds that are adding more."""

    stored: Sequence[list[str]]
    """For each image that the engine has, the digests of its layers, lowest first."""
    building: Sequence[BuildContext]

    def would_repeat_work(self, context: BuildContext | None) -> bool:
        """Return whether building ``context`` now would repeat the work of a running build.

        That is so if a running build makes the same image. It is also so if both images need the
        same layer, and the engine does not have that layer yet.
        """
        if context is None:
            return False
        # With no stored image, even builds with no common layer share the installer stages.
        # The default of -1 makes them wait for the first build.
        cached = max(
            (count_shared_layers(context.layer_digests, chain) for chain in self.stored), default=-1
        )
        return any(
            count_shared_layers(context.layer_digests, other.layer_digests) > cached
            or other.digest == context.digest
            for other in self.building
        )


class JobQueue:
    """The jobs that are waiting to run on one machine, in order.

    The queue is not thread-safe, so callers must hold a mutex while they use it.
    """

    def __init__(
        self, jobs: Iterable[BuildJob], emit: Callable[[StepEvent], None], matrix: Matrix
    ) -> None:
        self._waiting = deque(QueuedJob(job, emit, matrix) for job in jobs)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def first(self) -> QueuedJob:
        """The job at the front of the queue."""
        return self._waiting[0]

    def remove(self, queued: QueuedJob) -> None:
        """Take a job out of the queue."""
        self._waiting.remove(queued)

    def find_ready(self, layers: EngineLayers) -> QueuedJob | None:
        """Return the first job that does not have to wait for another build."""
        for queued in islice(self._waiting, _LOOK_AHEAD):
            if not layers.would_repeat_work(queued.context):
                return queued
        return None
