"""Each order runs in a process of its own, so that whatever ends it ends nothing else."""

import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct, structs

from envbuild.certification.run.build_job import BuildJob, ResultEvent, StepEvent, errored
from envbuild.certification.run.gpu_scheduling import Slot
from envbuild.util.process import stop, streamed

# -P, or a project's own yaml.py or envbuild/ would be imported.
_PROGRAM = (sys.executable, "-P", "-m", "envbuild.certification.run.run_job")
_TIDYING_SECONDS = 30


class Assignment(Struct, frozen=True):
    """An order, with what the machine adds to it."""

    order: BuildJob
    engine: str
    slots: tuple[Slot, ...] = ()
    gpus: str | None = None


class Built(Struct, frozen=True, tag=True):
    image: str
    fresh: bool
    """Whether the engine lacked it before."""


Message = StepEvent | ResultEvent | Built


def supervise(assignment: Assignment, stopped: Callable[[], bool]) -> Iterator[Message]:
    """Answers every cell. A crash costs those in hand, and a new process takes the rest."""
    left = {cell.id: cell for cell in assignment.order.cells}
    while left and not stopped():
        in_hand, stray = tuple(left), deque[str](maxlen=40)
        with streamed(_PROGRAM, fed=True) as process:
            rest = structs.replace(assignment, order=assignment.order.of(left.values()))
            for message in _messages(process, rest, stopped, stray):
                if isinstance(message, StepEvent):
                    in_hand = message.ids
                elif isinstance(message, ResultEvent):
                    del left[message.cell.id]
                yield message
        lost = [name for name in in_hand if name in left]
        for name in () if stopped() else lost:
            reason = f"The process that ran it {_ending(process.returncode)}."
            yield ResultEvent(errored(left.pop(name), reason, log="".join(stray).strip()))


def _messages(
    process: subprocess.Popen[str],
    assignment: Assignment,
    stopped: Callable[[], bool],
    stray: deque[str],
) -> Iterator[Message]:
    ended = threading.Event()
    keeper = threading.Thread(target=_keep, args=[process, assignment, stopped, ended], daemon=True)
    keeper.start()
    try:
        for line in process.stdout or ():
            try:
                yield msgspec.json.decode(line, type=Message)
            except msgspec.MsgspecError:
                stray.extend([line[:1000]] if line.strip() else [])
    finally:
        ended.set()
        keeper.join()


def _keep(
    process: subprocess.Popen[str],
    assignment: Assignment,
    stopped: Callable[[], bool],
    ended: threading.Event,
) -> None:
    """Hand over the work, which holds credentials and so is no argument, and end it if asked."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        print(msgspec.json.encode(assignment).decode(), file=process.stdin, flush=True)
        while not ended.wait(0.2) and not stopped():
            pass
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TIDYING_SECONDS)
    stop(process)


def _ending(status: int) -> str:
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-status).name}"
    return f"ended early, with exit code {status}"
