"""A machine's GPUs: which cells each can answer for, and one workload at a time on each."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from msgspec import Struct

from envbuild.engines.engine import Engine
from envbuild.engines.gpu.pass_through import pass_through, smi_in
from envbuild.image.base_image import ensure_base
from envbuild.indexes.settings import Sources
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import local_gpus, local_machines
from envbuild.nvidia.host.smi_query import query_gpus, query_machines
from envbuild.util import home
from envbuild.util.progress import Progress
from envbuild.verification.gpu_choice import same_model


class Slot(Struct, frozen=True):
    machine: Machine
    device: str
    """Its UUID, or else its index."""


def find_slots(
    engine: Engine, selection: Selection, sources: Sources, progress: Progress
) -> list[Slot]:
    """The selected GPUs of the engine's machine."""
    if not engine.is_remote:
        machines = local_machines(selection)
        gpus = local_gpus(selection) if machines else None
    else:
        base = ensure_base(engine, sources, progress).id
        if (request := pass_through(engine, base, selection).request) is None:
            return []
        ask = smi_in(engine, base, request)
        machines, gpus = query_machines(ask), query_gpus(ask, Selection())
    pairs = zip(machines, gpus or (), strict=False)
    return [Slot(machine, gpu.uuid or gpu.index) for machine, gpu in pairs]


@cache
def answers_for(target: Machine | None, gpu: Machine) -> bool:
    """Another model or driver proves nothing of the target, so such a GPU is left unused."""
    return target is None or same_model(target, gpu)


@contextmanager
def reserved(slots: Sequence[Slot], on_wait: Callable[[], None]) -> Iterator[Slot]:
    """The first of these GPUs that no other cell has, in any envbuild with the same home."""
    import filelock

    folder = home.cache_dir("mutexes")
    mutexes = [filelock.FileLock(folder / f"gpu-{re.sub(r'[/:]', '-', s.device)}") for s in slots]
    for attempt in itertools.count():
        for slot, mutex in zip(slots, mutexes, strict=True):
            try:
                mutex.acquire(timeout=0)
            except filelock.Timeout:
                continue
            try:
                yield slot
            finally:
                mutex.release()
            return
        if attempt == 0:
            on_wait()
        time.sleep(0.2)
