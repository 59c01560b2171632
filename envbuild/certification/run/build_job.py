"""What a machine is asked to do for one image, and what it says while doing it.

Both travel as JSON: to a child process, and to a worker.
"""

import traceback
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol

from msgspec import Struct, structs

from envbuild.certification.cell import Cell
from envbuild.certification.plan.build_matrix import CellSettings
from envbuild.engines.engine import Engine
from envbuild.indexes.settings import Sources
from envbuild.model.lock import Lock
from envbuild.model.target import Machine
from envbuild.projects.project_file import OwnCheck
from envbuild.util.errors import EnvbuildError
from envbuild.util.progress import Progress


class JobIndexes(Struct, frozen=True):
    """The package sources that the command names. Each machine adds its own settings."""

    index_url: str | None = None
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    torch_index: str | None = None
    mirrors_only: bool = False
    wheel_urls: tuple[str, ...] = ()

    def sources(self) -> Sources:
        flags = structs.asdict(self)
        wheels = flags.pop("wheel_urls")
        return replace(Sources.discover(**flags), wheel_urls=wheels)


class BuildJob(Struct, frozen=True):
    cells: tuple[Cell, ...]
    terms: CellSettings
    lock: Lock | None
    """There is none for a finished image."""
    checks: tuple[OwnCheck, ...]
    folder: str
    places: JobIndexes
    reuse: bool = True
    pull: bool = False
    include: tuple[str, ...] = ()
    """Absolute paths of ignored files that the checks' copy of the folder holds all the same."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(cell.id for cell in self.cells)

    def of(self, cells: Iterable[Cell]) -> "BuildJob":
        return structs.replace(self, cells=tuple(cells))


class StepEvent(Struct, frozen=True, tag=True):
    """These cells are now at this step."""

    ids: tuple[str, ...]
    text: str
    """Empty where they go back to waiting."""
    detail: str = ""
    worker: str | None = None


class ResultEvent(Struct, frozen=True, tag=True):
    cell: Cell
    address: str | None = None
    """Of the worker that gave it."""


JobEvent = StepEvent | ResultEvent


class RunProgress(Progress):
    """Receives a run's progress and shows nothing."""

    def moved(self, step: StepEvent) -> None:
        """Some cells have come to another step."""

    def answered(self, cell: Cell) -> None:
        """A cell has its result."""


class Executor(Protocol):
    """One machine, or a fleet."""

    @property
    def engine(self) -> Engine | None:
        """The one that all orders run on, if there is one."""

    def gpus(self) -> Sequence[Machine]: ...

    def run(self, orders: Sequence[BuildJob]) -> Generator[JobEvent | None, None, None]:
        """Answer every cell. None says that time has passed, and closing it stops the work."""


def errored(cell: Cell, reason: str, hint: str | None = None, log: str | None = None) -> Cell:
    """A cell for which no certificate could be had."""
    told = "\n".join(filter(None, (log, reason, hint)))
    # An error may name a file whose name is not UTF-8.
    told, reason = (text.encode(errors="backslashreplace").decode() for text in (told, reason))
    reason = " ".join(reason.split())[:1000]
    return structs.replace(cell, status="error", reason=reason, log=told, finished=now())


def explained(error: Exception) -> tuple[str, str | None]:
    """A reason and a hint. For a fault of envbuild's own, that is its traceback."""
    if isinstance(error, EnvbuildError):
        return error.message, error.hint
    trace = None if isinstance(error, OSError) else "".join(traceback.format_exception(error))
    return f"{type(error).__name__}: {error}", trace


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


Places = JobIndexes  # ALIAS
Order = BuildJob  # ALIAS
Step = StepEvent  # ALIAS
Answer = ResultEvent  # ALIAS
Event = JobEvent  # ALIAS
Watcher = RunProgress  # ALIAS
Crew = Executor  # ALIAS
