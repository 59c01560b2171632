"""Running one job in a process of its own, so that a crash or a hang is just a result."""

import json
import os
import select
import signal
import sys
import tempfile
import time
import traceback

MYPY = False
if MYPY:
    from typing import IO, Any, Callable, Dict, Optional, Tuple

OUTPUT_SHOWN = 3000
_OUTPUT_KEPT = 65536
_PR_SET_PDEATHSIG = 1
_TERMINAL_STOPS = (signal.SIGTTIN, signal.SIGTTOU)
_CRASHES = ("ABRT", "BUS", "FPE", "ILL", "SEGV")


class Skip(Exception):
    """The job cannot be done here, for the reason given."""


def isolated(job, time_limit):
    # type: (Callable[[], Dict[str, Any]], float) -> Dict[str, Any]
    """Return {"status", "detail", "facts", "output", "seconds", "peak_memory"} for a job.

    The job returns its facts. Only a failure has output.
    """
    return abridged(recorded(job, time_limit))


def abridged(result):
    # type: (Dict[str, Any]) -> Dict[str, Any]
    """A recorded result with only as much output as is worth showing."""
    failed = result["status"] == "failed"
    return dict(result, output=result["output"][-OUTPUT_SHOWN:] if failed else "")


def recorded(job, time_limit):
    # type: (Callable[[], Dict[str, Any]], float) -> Dict[str, Any]
    """As ``isolated``, with more of the output, and however the job ends."""
    started, waiter = time.time(), os.getpid()
    sys.stdout.flush()
    with tempfile.TemporaryFile() as answer:
        group, lifeline = _guarded_group()
        output = _Output()
        try:
            pid = os.fork()
            if pid == 0:
                _child(job, answer, lambda: _settle(waiter, group, lifeline, output))
            status, peak = _wait(pid, started + time_limit, output)
        finally:
            os.close(lifeline)
            os.killpg(group, signal.SIGKILL)
            os.waitpid(group, 0)
            said = output.finish()
        answer.seek(0)
        text = answer.read().decode("utf-8")
    if status == 0 and text:
        result = dict(json.loads(text))
    else:
        result = {"status": "failed", "detail": _ending(status, time_limit)}
    return dict(result, output=said, seconds=round(time.time() - started, 2), peak_memory=peak)


def end_with(parent):
    # type: (int) -> None
    """Have the kernel kill this process, just forked, when the one that forked it ends."""
    try:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    except (ImportError, OSError, AttributeError):
        pass
    if os.getppid() != parent:
        os._exit(1)


def _guarded_group():
    # type: () -> Tuple[int, int]
    """A new process group, and a descriptor whose closing kills everything in the group.

    The kernel closes it however this process ends. ``end_with`` alone would leave a job's own
    children running, such as a compiler or MATLAB.
    """
    watched, lifeline = os.pipe()
    guard = os.fork()
    if guard == 0:
        try:
            os.setpgid(0, 0)
            os.close(lifeline)
            for number in _TERMINAL_STOPS:
                signal.signal(number, signal.SIG_IGN)
            os.read(watched, 1)
            os.killpg(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.setpgid(guard, guard)
    os.close(watched)
    return guard, lifeline


class _Output(object):
    """A pipe of which only the end is kept, so that a flood fills neither disk nor memory."""

    def __init__(self):
        # type: () -> None
        self.reader, self.writer = os.pipe()
        self.kept = b""

    def take(self, patience):
        # type: (float) -> bool
        """Read once. Return whether there was anything."""
        if not select.select([self.reader], [], [], patience)[0]:
            return False
        self.kept = (self.kept + os.read(self.reader, _OUTPUT_KEPT))[-_OUTPUT_KEPT:]
        return True

    def finish(self):
        # type: () -> str
        # Bounded, since a process that has left the group may write for ever.
        for _ in range(16):
            if not self.take(0):
                break
        os.close(self.reader)
        os.close(self.writer)
        return self.kept.decode("utf-8", "replace")


def _settle(waiter, group, lifeline, output):
    # type: (int, int, int, _Output) -> None
    """Make this process a job's."""
    os.setpgid(0, group)
    os.close(lifeline)
    end_with(waiter)
    os.close(output.reader)
    os.dup2(output.writer, 1)
    os.dup2(output.writer, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        # The kernel's first choice when memory runs out.
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    except EnvironmentError:
        pass


def _child(job, answer, settle):
    # type: (Callable[[], Dict[str, Any]], IO[bytes], Callable[[], None]) -> None
    code = 1
    try:
        settle()
        own = os.getpid()
        try:
            result = {"status": "passed", "facts": job()}  # type: Dict[str, Any]
        except Skip as reason:
            result = {"status": "skipped", "detail": str(reason)}
        except BaseException as error:
            traceback.print_exc()
            result = {"status": "failed", "detail": _sentence(error)}
        # A job that forks may come back here twice.
        if os.getpid() == own:
            answer.write(json.dumps(result).encode("utf-8"))
            answer.flush()
        code = 0
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _sentence(error):
    # type: (BaseException) -> str
    """An error on one line of bounded length, in characters that JSON can carry."""
    try:
        text = str(error)  # type: Any
    except UnicodeError:
        text = repr(error)
    raw = text if isinstance(text, bytes) else text.encode("utf-8", "replace")
    message = " ".join(word for word in raw.decode("utf-8", "replace").split() if word.strip("=-*"))
    if len(message) > 400:
        message = message[:200] + " ... " + message[-200:]
    return "%s: %s" % (type(error).__name__, message)


def _wait(pid, deadline, output):
    # type: (int, float, _Output) -> Tuple[Optional[int], int]
    """The child's status, or None if it ran past the deadline; and its peak memory in bytes."""
    while True:
        changed, status, usage = os.wait4(pid, os.WNOHANG | os.WUNTRACED)
        if changed and not os.WIFSTOPPED(status):
            return status, usage.ru_maxrss * 1024
        # One that wants the terminal would only stop again.
        stuck = changed and os.WSTOPSIG(status) in _TERMINAL_STOPS
        if stuck or time.time() >= deadline:
            os.kill(pid, signal.SIGKILL)
            return status if stuck else None, os.wait4(pid, 0)[2].ru_maxrss * 1024
        if changed:
            os.kill(pid, signal.SIGCONT)
        output.take(0.005)


def _ending(status, time_limit):
    # type: (Optional[int], float) -> str
    if status is None:
        return "no end after %g s" % time_limit
    if os.WIFSTOPPED(status):
        return "the process stopped to wait for a terminal"
    if not os.WIFSIGNALED(status):
        return "the process exited with code %d before it had a result" % os.WEXITSTATUS(status)
    if os.WTERMSIG(status) == signal.SIGKILL:
        return "the process was killed, most likely for lack of memory"
    number = os.WTERMSIG(status)
    names = ["SIG" + name for name in _CRASHES if getattr(signal, "SIG" + name) == number]
    return "the process crashed with %s" % (names[0] if names else "signal %d" % number)
