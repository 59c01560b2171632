"""Coordinate the envbuild processes on one machine with mutexes, which are named file locks."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from envbuild.util.paths import cache_dir
from envbuild.util.progress import Progress

_PRUNE_MUTEX = "in-use"


@contextmanager
def block_pruning() -> Iterator[None]:
    """Make ``envbuild prune --all`` wait until the ``with`` block ends.

    Several processes can block pruning at the same time.
    """
    with hold_mutex(_PRUNE_MUTEX, fcntl.LOCK_SH):
        yield


@contextmanager
def pruning_mutex(progress: Progress) -> Iterator[None]:
    """Wait until ``envbuild prune --all`` may safely delete things, then run the ``with`` block.

    Pruning is safe when no process is inside :func:`block_pruning`. While the ``with`` block runs,
    any process that calls :func:`block_pruning` waits.
    """
    with _wait_for_mutex(
        _PRUNE_MUTEX, progress, "Waiting for another envbuild to finish its build"
    ):
        yield


@contextmanager
def exclusive_mutex(name: str, progress: Progress) -> Iterator[None]:
    """Hold the mutex ``name`` during the ``with`` block, so that no other process can hold it.

    This also makes ``envbuild prune --all`` wait.
    """
    message = "Waiting for another envbuild that is doing the same work"
    with block_pruning(), _wait_for_mutex(name, progress, message):
        yield


@contextmanager
def shared_mutex(name: str, clean_up: Callable[[], None]) -> Iterator[None]:
    """Hold the mutex ``name`` in shared mode, which several processes can do at the same time.

    The last process to release the mutex calls ``clean_up``.
    """
    try:
        with hold_mutex(name, fcntl.LOCK_SH):
            yield
    finally:
        run_if_mutex_is_free(name, clean_up)


def run_if_mutex_is_free(name: str, work: Callable[[], None]) -> None:
    """Call ``work`` while holding the mutex ``name``. Do nothing if the mutex is already held."""
    with _open_mutex(name) as mutex:
        if try_lock_file(mutex):
            work()


@contextmanager
def hold_mutex(name: str, operation: int) -> Iterator[None]:
    """Hold the mutex ``name`` during the ``with`` block. Wait for it without showing a message.

    ``operation`` is ``fcntl.LOCK_SH`` to share the mutex, or ``fcntl.LOCK_EX`` to hold it alone.
    """
    with _open_mutex(name) as mutex:
        fcntl.flock(mutex, operation)
        yield


def try_lock_file(file: IO[str]) -> bool:
    """Try to lock an open file exclusively, without waiting. Return whether that succeeded."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _wait_for_mutex(name: str, progress: Progress, message: str) -> Iterator[None]:
    with _open_mutex(name) as mutex:
        if not try_lock_file(mutex):
            progress.step(message)
            fcntl.flock(mutex, fcntl.LOCK_EX)
        yield


def _open_mutex(name: str) -> IO[str]:
    # NFS grants a shared lock only on a file that is open for reading.
    return (cache_dir("mutexes") / name).open("a+")
