"""Progress on standard error: a live line on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from envbuild.cli.output.printing import plain
from envbuild.util.progress import Progress, human_size


def is_live() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress_display() -> Iterator[Progress]:
    if not is_live():
        yield Lines()
        return
    live = _Live()
    try:
        yield live
        live.pause()
    finally:
        live.bar.stop()


class Lines(Progress):
    def step(self, title: str) -> None:
        self.note(title)

    def downloaded(self, name: str, done: int, total: int) -> None:
        self.note(f"  downloaded {name} ({human_size(done)} of {human_size(total)})")

    def note(self, text: str) -> None:
        print(plain(text), file=sys.stderr, flush=True)


class _Live(Progress):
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
        self._title, self._started = "", 0.0

    def step(self, title: str) -> None:
        self.finish_step()
        self._title, self._started = plain(title), time.monotonic()
        self._task = self.bar.add_task(self._title, total=None, detail="")
        self.bar.start()

    def finish_step(self) -> None:
        if self._task is not None:
            self.bar.remove_task(self._task)
            self._task = None
            seconds = time.monotonic() - self._started
            self.bar.console.print(f"  {self._title} ({seconds:.0f} s)", style="dim")

    def pause(self) -> None:
        self.finish_step()
        self.bar.stop()

    def downloaded(self, name: str, done: int, total: int) -> None:
        if self._task is not None:
            # One byte short, since a finished bar would stop the clock while the step goes on.
            detail = f"{human_size(done)} of {human_size(total)}"
            self.bar.update(self._task, completed=done, total=total + 1, detail=detail)

    def detail(self, text: str) -> None:
        if self._task is not None:
            self.bar.update(self._task, detail=plain(text))

    def note(self, text: str) -> None:
        self.bar.console.print(plain(text), soft_wrap=True)
