"""Work that goes on beside the runner's, and whose reports are held back until they are wanted."""

import os
import signal
import sys
import tempfile
import time
import traceback

from .isolation import end_with

MYPY = False
if MYPY:
    from typing import Callable, Optional


class Aside(object):
    """A process that silently calls ``prepare``, and then ``work``, which says if all passed."""

    def __init__(self, work, prepare=lambda: None):
        # type: (Callable[[], bool], Callable[[], None]) -> None
        sys.stdout.flush()
        # A file, since a pipe would fill up, and an import may start something that keeps it open.
        with tempfile.NamedTemporaryFile() as reports:
            self.reader = os.open(reports.name, os.O_RDONLY)
            runner, self.pid = os.getpid(), os.fork()
            if self.pid == 0:
                try:
                    end_with(runner)
                    _silently(prepare)
                    os.dup2(reports.fileno(), 1)
                    os._exit(int(not work()))
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)

    def join(self):
        # type: () -> Optional[bool]
        """Print its reports as they come. Whether all passed, or None if it failed before any."""
        has_reported, ended, status = False, 0, 0
        while not ended:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            for chunk in iter(lambda: os.read(self.reader, 65536), b""):
                has_reported = True
                while chunk:
                    chunk = chunk[os.write(1, chunk) :]
            time.sleep(0 if ended else 0.01)
        os.close(self.reader)
        return status == 0 if has_reported or status == 0 else None

    def abandon(self):
        # type: () -> None
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self.reader)


def _silently(prepare):
    # type: (Callable[[], None]) -> None
    """What goes wrong here will go wrong again in a job, which reports it."""
    errors, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    prepare()
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(errors, 2)
