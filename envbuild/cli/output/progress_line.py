"""Show progress on standard error: as a live line on a terminal, or else as plain lines."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from envbuild.cli.output.printing import mask_control_characters
from envbuild.util.progress import Progress, human_size

_SECONDS_BETWEEN_ACTIVITY_LINES = 3


def can_redraw_terminal() -> bool:
    """Return whether standard error is a terminal on which a line can be updated in place."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yield a progress display: a live line on a terminal, or else plain lines."""
    if not can_redraw_terminal():
        yield PlainProgress()
        return
    progress = _LiveProgress()
    try:
        yield progress
        # After an error, the last step is not listed as finished.
        progress.pause()
    finally:
        progress.bar.stop()


class PlainProgress(Progress):
    """Prints one line for each step, download and note, and now and then for a slow step."""

    _last_line_time = 0.0

    def activity(self, text: str) -> None:
        if time.monotonic() - self._last_line_time >= _SECONDS_BETWEEN_ACTIVITY_LINES:
            self.note(f"  {text}")

    def step(self, title: str) -> None:
        self.note(title)

    def downloaded(self, name: str, done: int, total: int) -> None:
        self.note(f"  downloaded {name} ({human_size(done)} of {human_size(total)})")

    def note(self, text: str) -> None:
        self._last_line_time = time.monotonic()
        print(mask_control_characters(text), file=sys.stderr, flush=True)


class _LiveProgress(Progress):
    """Shows the current step with a spinner, and lists each finished step with its duration."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self.bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[detail]}", style="dim", markup=False),
            console=Console(stderr=True, highlight=False, markup=False, emoji=False),
            transient=True,
            redirect_stdout=False,
        )
        self._task: progress.TaskID | None = None
        self._title = ""
        self._start_time = 0.0

    def step(self, title: str) -> None:
        self._finish_step()
        self._title = mask_control_characters(title)
        self._start_time = time.monotonic()
        self._task = self.bar.add_task(self._title, total=None, detail="")
        self.bar.start()

    def pause(self) -> None:
        self._finish_step()
        self.bar.stop()

    def downloaded(self, name: str, done: int, total: int) -> None:
        if self._task is not None:
            detail = f"{human_size(done)} of {human_size(total)}"
            # The bar stays one byte short. A full one would stop the clock before the step ends.
            self.bar.update(self._task, completed=done, total=total + 1, detail=detail)

    def detail(self, text: str) -> None:
        if self._task is not None:
            self.bar.update(self._task, detail=mask_control_characters(text))

    def note(self, text: str) -> None:
        self.bar.console.print(mask_control_characters(text), soft_wrap=True)

    def _finish_step(self) -> None:
        if self._task is not None:
            self.bar.remove_task(self._task)
            self._task = None
            seconds = time.monotonic() - self._start_time
            self.bar.console.print(f"  {self._title} ({seconds:.0f} s)", style="dim")
