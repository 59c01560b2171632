"""A run's progress on standard error: a live table on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from envbuild.certification.cell import Cell
from envbuild.certification.reports.summary import tally
from envbuild.certification.run.build_job import Step, Watcher
from envbuild.cli.output.cell_listing import result_of
from envbuild.cli.output.printing import one_line, plain
from envbuild.cli.output.progress_line import is_live

if TYPE_CHECKING:
    from rich.console import RenderableType


@contextmanager
def board(total: int) -> Iterator[Watcher]:
    if not is_live():
        yield _Lines(total)
        return
    table = _Table(total)
    with table.live:
        yield table


class _Lines(Watcher):
    def __init__(self, total: int) -> None:
        self._total = total
        self._done: dict[str, Cell] = {}

    def step(self, title: str) -> None:
        self.note(title)

    def note(self, text: str) -> None:
        print(f"{plain(text)}\n", end="", file=sys.stderr, flush=True)

    def moved(self, step: Step) -> None:
        if step.ids and step.text and not step.detail:
            self.note(f"{_cells(step)}: {step.text}" + f" (on {step.worker})" * bool(step.worker))

    def answered(self, cell: Cell) -> None:
        self._done[cell.id] = cell
        self.note(f"[{len(self._done)}/{self._total}] {cell.id}: {result_of(cell)}")


class _Table(_Lines):
    def __init__(self, total: int) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(total)
        self._running: dict[str, tuple[Step, float]] = {}
        console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._console = console
        self.live = Live(
            console=console, get_renderable=self._render, transient=True, redirect_stdout=False
        )

    def note(self, text: str) -> None:
        self._console.print(plain(text), soft_wrap=True)

    def moved(self, step: Step) -> None:
        for name in (name for name in step.ids if name not in self._done):
            since = self._running.get(name, (step, time.monotonic()))[1]
            self._running[name] = step, since
            if not step.text:
                del self._running[name]

    def answered(self, cell: Cell) -> None:
        self._running.pop(cell.id, None)
        super().answered(cell)

    def _render(self) -> "RenderableType":
        from rich.console import Group
        from rich.table import Table

        table = Table(box=None, pad_edge=False)
        for title in ("Cell", "Time", "Worker", "Step"):
            table.add_column(title, no_wrap=True)
        running, done = list(self._running.items()), list(self._done.values())
        for name, (step, since) in running[: max(self._console.height - 4, 1)]:
            minutes, seconds = divmod(int(time.monotonic() - since), 60)
            width = max(self._console.width - len(name) - len(step.worker or "here") - 14, 20)
            text = one_line(": ".join(filter(None, (step.text, step.detail))), width)
            table.add_row(name, f"{minutes}:{seconds:02}", plain(step.worker or "here"), text)
        waiting = self._total - len(done) - len(running)
        counts = [f"{len(running)} running", f"{waiting} waiting", *[tally(done)] * bool(done)]
        return Group(table if running else "", ", ".join(counts))


def _cells(step: Step) -> str:
    return step.ids[0] + f" and {len(step.ids) - 1} more" * (len(step.ids) > 1)
