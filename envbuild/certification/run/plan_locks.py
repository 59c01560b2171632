"""Locking all of a plan's images, before any is built."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from envbuild import pipeline
from envbuild.certification.cell import Cell
from envbuild.certification.plan.build_matrix import ImageGroup, refused
from envbuild.certification.run.build_job import RunProgress, StepEvent, errored, explained
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.engines.discovery import existing_engine
from envbuild.engines.engine import Engine
from envbuild.image.base_image import ensure_own_base
from envbuild.indexes.settings import Sources
from envbuild.locking.solvers.query import ConflictError
from envbuild.model.target import Machine
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress

_THREADS = 3
_EXCLUDE_HINT = "If this combination is not meant to work, add it to exclude in [matrix]."


class _Notes(Progress):
    """Says each thing once, however many images it is true of."""

    def __init__(self, watcher: RunProgress) -> None:
        self._watcher, self._said = watcher, set[str]()

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._watcher.note(text)


def lock_all(
    groups: Sequence[ImageGroup],
    sources: Sources,
    engine: Engine | None,
    upgrade: bool,
    watcher: RunProgress,
) -> list[pipeline.Locked | Exception]:
    """Each group's lock, or why it has none. Raises if the sources fail for all of them."""
    notes = _Notes(watcher)

    def lock(group: ImageGroup, engine: Engine | None = None) -> pipeline.Locked | Exception:
        ids = tuple(cell.id for cell in group.cells)
        watcher.moved(StepEvent(ids, "Locking packages"))
        try:
            return _lock(group, sources, engine, upgrade, notes)
        except Exception as error:
            return error
        finally:
            watcher.moved(StepEvent(ids, ""))

    if base := next((group.request.base for group in groups if group.request), None):
        # Its glibc decides the wheels. An engine's connection serves one thread.
        with (None if engine else existing_engine(None, watcher)) or nullcontext(engine) as near:
            if near:
                ensure_own_base(near, base, watcher)
            found = [lock(group, near) for group in groups]
    else:
        pool = ThreadPoolExecutor(_THREADS)
        try:
            found = list(pool.map(lock, groups))
        finally:
            pool.shutdown(cancel_futures=True)
    unreachable = [error for error in found if isinstance(error, UnavailableError)]
    if unreachable and len(unreachable) == len(found):
        raise unreachable[0]
    return found


def _lock(
    group: ImageGroup, sources: Sources, engine: Engine | None, upgrade: bool, notes: Progress
) -> pipeline.Locked:
    request = group.request
    assert request
    found = pipeline.locked(request, group.target, sources, engine, upgrade=upgrade, progress=notes)
    if (request.cuda or request.cudnn) and not found.lock.stack.frameworks:
        raise BadInputError(
            "cuda and cudnn choose a framework's build, and none of these packages needs one.",
            "Add the framework to requires, or leave those keys out.",
        )
    return found


def unlocked(cell: Cell, error: Exception) -> Cell:
    if isinstance(error, IncompatibleError):
        return refused(cell, error.resolution.problems)
    reason, hint = explained(error)
    return errored(cell, reason, _EXCLUDE_HINT if isinstance(error, ConflictError) else hint)


def rebuild_command(lock: str, target: Machine | None) -> str:
    words = ["envbuild", "make", "--lock", lock]
    words += ["--gpu", target.gpu] if target and target.gpu else []
    words += ["--driver", target.driver] if target and target.driver else []
    return shlex.join(words)
