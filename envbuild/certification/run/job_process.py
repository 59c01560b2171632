"""Run a build job in a child process, so that a crash cannot end the other jobs.

The parent writes a ``JobAssignment`` to the child's standard input. The child replies with JSON
messages on its standard output, one per line. Closing standard input tells the child to stop.
"""

import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct, structs

from envbuild.certification.run.build_job import BuildJob, ResultEvent, StepEvent, mark_error
from envbuild.certification.run.gpu_scheduling import GpuSlot
from envbuild.util.process import run_streaming, stop_process_group

# Without -P, Python would import a yaml.py or envbuild/ from the project's folder.
_CHILD_COMMAND = (sys.executable, "-P", "-m", "envbuild.certification.run.run_job")
_CLEANUP_SECONDS = 30
_MAX_OUTPUT_LINES = 40


class JobAssignment(Struct, frozen=True):
    """A job, together with the engine and the GPUs that the child process is to use."""

    job: BuildJob
    engine_name: str
    slots: tuple[GpuSlot, ...] = ()
    gpus: str | None = None
    """The value of ``--gpus``."""


class ImageReadyEvent(Struct, frozen=True, tag=True):
    """Reports that the job's image exists, so that other builds can use its layers."""

    image_id: str
    is_new: bool
    """Whether the engine did not have the image before this job."""


ChildMessage = StepEvent | ResultEvent | ImageReadyEvent


def run_in_child_process(
    assignment: JobAssignment, should_stop: Callable[[], bool]
) -> Iterator[ChildMessage]:
    """Run a job, and yield its messages until every cell has a result.

    If the child crashes, the cells that it was working on end with an error, and a new child
    process takes the remaining cells.
    """
    remaining = {cell.id: cell for cell in assignment.job.cells}
    while remaining and not should_stop():
        current_ids = tuple(remaining)
        other_output = deque[str](maxlen=_MAX_OUTPUT_LINES)
        assignment = structs.replace(assignment, job=assignment.job.with_cells(remaining.values()))
        with run_streaming(_CHILD_COMMAND, fed=True) as process:
            for message in _read_messages(process, assignment, should_stop, other_output):
                if isinstance(message, StepEvent):
                    current_ids = message.ids
                elif isinstance(message, ResultEvent):
                    del remaining[message.cell.id]
                yield message
        if should_stop():
            return
        for cell_id in current_ids:
            if cell_id in remaining:
                reason = f"The process that ran the cell {_describe_exit(process.returncode)}."
                log = "".join(other_output).strip()
                yield ResultEvent(mark_error(remaining.pop(cell_id), reason, log=log))


def _read_messages(
    process: subprocess.Popen[str],
    assignment: JobAssignment,
    should_stop: Callable[[], bool],
    other_output: deque[str],
) -> Iterator[ChildMessage]:
    """Yield the child's messages, and add any other line that it prints to ``other_output``."""
    output_ended = threading.Event()
    controller = threading.Thread(
        target=_control_child, args=[process, assignment, should_stop, output_ended], daemon=True
    )
    controller.start()
    try:
        for line in process.stdout or ():
            try:
                yield msgspec.json.decode(line, type=ChildMessage)
            except msgspec.MsgspecError:
                if line.strip():
                    other_output.append(line[:1000])
    finally:
        output_ended.set()
        controller.join()


def _control_child(
    process: subprocess.Popen[str],
    assignment: JobAssignment,
    should_stop: Callable[[], bool],
    output_ended: threading.Event,
) -> None:
    """Send the job to the child, wait until the child is done or must stop, and end its process."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        # The assignment is sent on standard input because it can contain credentials, which other
        # users could read in a command-line argument.
        print(msgspec.json.encode(assignment).decode(), file=process.stdin, flush=True)
        while not output_ended.wait(0.2) and not should_stop():
            pass
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CLEANUP_SECONDS)
    stop_process_group(process)


def _describe_exit(return_code: int) -> str:
    try:
        return f"was ended by {signal.Signals(-return_code).name}"
    except ValueError:
        return f"ended early, with exit code {return_code}"
