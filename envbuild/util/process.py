"""Running other programs: always from an argument list, never through a shell."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_GRACE_SECONDS = 15
# Its input ends without a line only if this process was killed. The text is fixed; $0 is a number.
_WATCHER = ("/bin/sh", "-c", 'read -r _ || kill -s TERM -- "-$0"')


def capture(
    command: Sequence[str | Path],
    env: Mapping[str, str] | None = None,
    *,
    timeout: float | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run to the end. A program that is missing or too slow looks like one that failed."""
    try:
        return subprocess.run(
            command,
            env=env,
            cwd=cwd,
            timeout=timeout,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 124, "", f"no answer in {timeout:g} s")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")


@contextmanager
def streamed(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, *, fed: bool = False
) -> Iterator[subprocess.Popen[str]]:
    """Start a program with both outputs on one pipe, and stop it and its children on leaving.

    It gets its own session, so that Ctrl-C reaches it once, from here, and it has time to tidy up.
    It is stopped even if this process is killed. One that is ``fed`` sees its input end instead.
    """
    with (
        subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE if fed else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process,
        ExitStack() as stack,
    ):
        stack.callback(stop, process)
        if not fed:
            stack.enter_context(_watched(process))
        yield process


@contextmanager
def _watched(process: subprocess.Popen[str]) -> Iterator[None]:
    with subprocess.Popen(
        [*_WATCHER, str(process.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"\n")


def stop(process: subprocess.Popen[str]) -> None:
    """End a program that leads its own session: politely, then not."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)


def last_line(text: str) -> str:
    """Where a failed program usually says why."""
    lines = text.strip().splitlines()
    return lines[-1].strip() if lines else "no message"
