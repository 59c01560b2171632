"""The orders that wait on one machine, and which of them can start without repeating work."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from envbuild.certification.run.build_job import BuildJob, StepEvent
from envbuild.image.disk_space import shared_layers
from envbuild.image.render_context import Context, render

# Orders further back share fewer layers with the images at hand, and each costs a rendering.
_LOOK_AHEAD = 32


@dataclass(eq=False)
class Task:
    order: BuildJob
    _tell: Callable[[StepEvent], None]
    _said: str = ""

    def say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            self._tell(StepEvent(self.order.ids, text))

    @cached_property
    def context(self) -> Context | None:
        return render(self.order.lock) if self.order.lock else None


@dataclass(frozen=True)
class Layers:
    """What an engine has, and what it is about to get."""

    stored: Sequence[list[str]]
    building: Sequence[Context]

    def would_repeat(self, context: Context | None) -> bool:
        """Whether another build is making a layer that this one needs, or the first stages."""
        if context is None:
            return False
        there = max((shared_layers(context.chain, chain) for chain in self.stored), default=-1)
        return any(
            shared_layers(context.chain, other.chain) > there or other.digest == context.digest
            for other in self.building
        )


class Backlog:
    def __init__(self, orders: Iterable[BuildJob], tell: Callable[[StepEvent], None]) -> None:
        self._tasks = deque(Task(order, tell) for order in orders)

    def __bool__(self) -> bool:
        return bool(self._tasks)

    @property
    def first(self) -> Task:
        return self._tasks[0]

    def remove(self, task: Task) -> None:
        self._tasks.remove(task)

    def ready(self, layers: Layers) -> Task | None:
        """The first that need not wait for another build."""
        near = islice(self._tasks, _LOOK_AHEAD)
        return next((task for task in near if not layers.would_repeat(task.context)), None)
