"""Run other programs, always from an argument list and never through a shell."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_GRACE_SECONDS = 15
# A watchdog that stops the process group $0 if its input ends without a line, which happens only
# if envbuild was killed. It then removes the folders in its other arguments.
_WATCHDOG = ("/bin/sh", "-c", 'read -r _ || { kill -s TERM -- "-$0"; rm -rf -- "$@"; }')


def run_captured(
    command: Sequence[str | Path],
    env: Mapping[str, str] | None = None,
    *,
    timeout: float | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a program and capture its output.

    A program that times out gives exit code 124, and one that cannot start gives 127.
    """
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
def run_streaming(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, *, fed: bool = False
) -> Iterator[subprocess.Popen[str]]:
    """Start a program, and stop it and its children when the ``with`` block ends.

    The program's standard output and standard error both go to the ``stdout`` pipe of the yielded
    process. The program runs in a new session, so Ctrl-C reaches only envbuild, which then gives
    the program time to clean up.

    If envbuild is killed, a small watchdog process stops the program. Pass ``fed=True`` to write to
    the program's standard input through a pipe. There is then no watchdog, so the program must exit
    by itself when that pipe closes.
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
        stack.callback(stop_process_group, process)
        if not fed:
            stack.enter_context(stop_if_envbuild_dies(process))
        yield process


@contextmanager
def stop_if_envbuild_dies(process: subprocess.Popen[str], *folders: Path) -> Iterator[None]:
    """If envbuild is killed during the ``with`` block, stop a program and remove its folders.

    The program must have been started with ``start_new_session=True``.
    """
    with subprocess.Popen(
        [*_WATCHDOG, str(process.pid), *folders],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.communicate(b"\n")


def stop_process_group(process: subprocess.Popen[str]) -> None:
    """Stop a program and its children with SIGTERM, and with SIGKILL if it does not exit in time.

    The program must have been started with ``start_new_session=True``.
    """
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop_signal)
                process.wait(_GRACE_SECONDS)


def last_line(text: str) -> str:
    """Return the last line of a program's output, which usually says why it failed."""
    lines = text.strip().splitlines()
    return lines[-1].strip() if lines else "no message"
