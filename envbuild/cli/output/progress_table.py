"""Show the progress of ``certify``: as a live table on a terminal, or else as plain lines."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from envbuild.certification.cell import Cell
from envbuild.certification.reports.summary import format_tally
from envbuild.certification.run.build_job import RunProgress, StepEvent
from envbuild.cli.output.cell_listing import describe_result
from envbuild.cli.output.printing import mask_control_characters, shorten_to_line
from envbuild.cli.output.progress_line import can_redraw_terminal

if TYPE_CHECKING:
    from rich.console import RenderableType

# The terminal lines that are not available for rows, and the columns that are not available for a
# row's id, worker and step.
_RESERVED_LINES = 4
_RESERVED_COLUMNS = 14
_MIN_STEP_WIDTH = 20


@contextmanager
def run_progress_display(cell_count: int) -> Iterator[RunProgress]:
    """Yield a progress display for ``certify``: a live table on a terminal, or else plain lines."""
    if not can_redraw_terminal():
        yield _PlainRunProgress(cell_count)
        return
    progress = _LiveRunProgress(cell_count)
    with progress.live:
        yield progress


class _PlainRunProgress(RunProgress):
    """Prints a line when cells start a step, and when a cell finishes."""

    def __init__(self, cell_count: int) -> None:
        self._cell_count = cell_count
        self._finished: dict[str, Cell] = {}

    def step(self, title: str) -> None:
        self.note(title)

    def note(self, text: str) -> None:
        # One write for the text and its newline, so that lines from two threads do not mix.
        print(f"{mask_control_characters(text)}\n", end="", file=sys.stderr, flush=True)

    def show_step(self, event: StepEvent) -> None:
        if not event.ids or not event.text or event.detail:
            return
        line = event.ids[0]
        if len(event.ids) > 1:
            line += f" and {len(event.ids) - 1} more"
        line += f": {event.text}"
        if event.worker:
            line += f" (on {event.worker})"
        self.note(line)

    def show_result(self, cell: Cell) -> None:
        self._finished[cell.id] = cell
        self.note(f"[{len(self._finished)}/{self._cell_count}] {cell.id}: {describe_result(cell)}")


class _RunningCell(NamedTuple):
    """A row of the live table."""

    step: StepEvent
    start_time: float


class _LiveRunProgress(_PlainRunProgress):
    """Shows a table of the running cells, below a line for each finished one."""

    def __init__(self, cell_count: int) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(cell_count)
        self._running: dict[str, _RunningCell] = {}
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.live = Live(
            console=self._console,
            get_renderable=self._render_table,
            transient=True,
            redirect_stdout=False,
        )

    def note(self, text: str) -> None:
        self._console.print(mask_control_characters(text), soft_wrap=True)

    def show_step(self, event: StepEvent) -> None:
        for cell_id in event.ids:
            if cell_id in self._finished:
                continue
            if not event.text:
                # The cell is waiting again.
                self._running.pop(cell_id, None)
                continue
            earlier = self._running.get(cell_id)
            start_time = earlier.start_time if earlier else time.monotonic()
            self._running[cell_id] = _RunningCell(event, start_time)

    def show_result(self, cell: Cell) -> None:
        self._running.pop(cell.id, None)
        super().show_result(cell)

    def _render_table(self) -> "RenderableType":
        from rich.console import Group
        from rich.table import Table

        # Copies, because Rich calls this from a thread of its own.
        running = list(self._running.items())
        finished = list(self._finished.values())

        table = Table(box=None, pad_edge=False)
        for title in ("Cell", "Time", "Worker", "Step"):
            table.add_column(title, no_wrap=True)
        max_rows = max(self._console.height - _RESERVED_LINES, 1)
        for cell_id, (step, start_time) in running[:max_rows]:
            minutes, seconds = divmod(int(time.monotonic() - start_time), 60)
            worker = mask_control_characters(step.worker or "here")
            width = self._console.width - len(cell_id) - len(worker) - _RESERVED_COLUMNS
            text = f"{step.text}: {step.detail}" if step.detail else step.text
            text = shorten_to_line(text, max(width, _MIN_STEP_WIDTH))
            table.add_row(cell_id, f"{minutes}:{seconds:02}", worker, text)

        waiting = self._cell_count - len(finished) - len(running)
        counts = f"{len(running)} running, {waiting} waiting"
        if finished:
            counts += f", {format_tally(finished)}"
        return Group(table if running else "", counts)
