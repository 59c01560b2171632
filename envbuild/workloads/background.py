"""Run jobs in a background process, and print their results later."""

import os
import signal
import sys
import tempfile
import time
import traceback

from .isolation import STDERR, STDOUT, exit_with_parent

MYPY = False
if MYPY:
    from typing import Callable, Optional

_CHUNK_BYTES = 65536
_POLL_SECONDS = 0.01


class BackgroundJobs(object):
    """Runs jobs in a child process, and holds back their output until ``wait`` is called.

    The child first calls ``prepare``, for example to import a framework, and discards what that
    prints. It then calls ``run_jobs``, which must return whether the jobs succeeded.
    """

    def __init__(self, run_jobs, prepare=lambda: None):
        # type: (Callable[[], bool], Callable[[], None]) -> None
        sys.stdout.flush()
        # Store the output in a file. A pipe would fill up before ``wait`` reads it, and an import
        # could start a process that keeps the pipe open.
        with tempfile.NamedTemporaryFile() as output_file:
            self._output_fd = os.open(output_file.name, os.O_RDONLY)
            parent_pid = os.getpid()
            self._pid = os.fork()
            if self._pid == 0:
                try:
                    exit_with_parent(parent_pid)
                    _call_silently(prepare)
                    os.dup2(output_file.fileno(), STDOUT)
                    os._exit(0 if run_jobs() else 1)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)

    def wait(self):
        # type: () -> Optional[bool]
        """Print the child's output until the child ends, and return whether its jobs succeeded.

        Return None if the child failed before it printed anything.
        """
        has_output = False
        while True:
            ended_pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if self._print_new_output():
                has_output = True
            if ended_pid:
                break
            time.sleep(_POLL_SECONDS)
        os.close(self._output_fd)
        if wait_status == 0:
            return True
        return False if has_output else None

    def cancel(self):
        # type: () -> None
        """Kill the child and discard its output."""
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._output_fd)

    def _print_new_output(self):
        # type: () -> bool
        """Print what the child has written since the last call. Return whether there was any."""
        has_output = False
        while True:
            chunk = os.read(self._output_fd, _CHUNK_BYTES)
            if not chunk:
                return has_output
            has_output = True
            while chunk:
                bytes_written = os.write(STDOUT, chunk)
                chunk = chunk[bytes_written:]


def _call_silently(function):
    # type: (Callable[[], None]) -> None
    """Call a function, and discard what it writes to stdout and stderr.

    Afterwards stderr is restored, but the caller must redirect stdout again. If the function
    raises, stderr stays discarded, so the traceback is not shown. That is safe, because the jobs
    will meet the same error and report it.
    """
    saved_stderr = os.dup(STDERR)
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, STDOUT)
    os.dup2(devnull, STDERR)
    function()
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(saved_stderr, STDERR)
