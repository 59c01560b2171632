"""Seeing that every cell sent to a fleet comes to an end.

Dask chooses among a task's workers, and moves the task if that one is lost. But it lets a task that
no worker can have wait for ever, and knows nothing of a worker that joins later and would match.
"""

import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from distributed import Client, Future

from envbuild.certification.cell import Cell
from envbuild.certification.fleet.dask_worker import carry_out
from envbuild.certification.fleet.protocol import job_resource
from envbuild.certification.fleet.routing import Batch, Workers, batches, matching
from envbuild.certification.fleet.transfer import ParcelRequest, start_upload
from envbuild.certification.run.build_job import BuildJob, JobEvent, ResultEvent, StepEvent, errored

POLL = 0.5
FETCH_SECONDS = 10


@dataclass(eq=False)
class _Task:
    workers: frozenset[str]
    future: "Future[list[bytes]]"


@dataclass
class _Open:
    """A cell that has no answer yet."""

    cell: Cell
    order: int
    had_gpu: bool
    """Checking it without one would hide that its worker was lost."""
    task: _Task | None = None
    last_hope: float = field(default_factory=time.monotonic)
    """When it last had a worker to go to."""
    first_error: ResultEvent | None = None
    """It may have been the worker's own: a full disk, or a stopped engine."""

    def may_use(self, workers: Workers) -> Workers:
        failed = self.first_error and self.first_error.address
        return {a: member for a, member in workers.items() if a != failed} if failed else workers


class Dispatch:
    def __init__(
        self,
        client: Client,
        orders: Sequence[BuildJob],
        parcel: Path,
        first: Workers,
        patience: float,
    ) -> None:
        self._client, self._orders, self._patience = client, orders, patience
        self._topic = f"envbuild-{uuid.uuid4().hex}"
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._open = {
            cell.id: _Open(cell, number, bool(matching(cell, first)))
            for number, order in enumerate(orders)
            for cell in order.cells
        }
        self._tasks: list[_Task] = []
        self._parcel = parcel

    def events(self, look: Callable[[], Workers]) -> Iterator[JobEvent | None]:
        try:
            self._client.subscribe_topic(self._topic, lambda event: self._inbox.put(event[1]))
            while self._open:
                workers = look()
                yield from self._collect(workers)
                yield from self._give_up(workers)
                self._send(workers)
                yield from self._received(POLL)
                yield None
        except OSError as error:
            yield from self._received(0)
            reason = f"The scheduler is gone: {str(error) or 'no answer'}."
            yield from (self._end(entry, reason) for entry in list(self._open.values()))
        finally:
            # Dask cancels a task that nobody holds.
            for task in self._tasks:
                task.future.release()

    def _received(self, seconds: float) -> Iterator[JobEvent]:
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            while self._open:
                encoded = self._inbox.get(timeout=max(deadline - time.monotonic(), 0))
                event: JobEvent | ParcelRequest = msgspec.json.decode(
                    encoded, type=JobEvent | ParcelRequest
                )
                if isinstance(event, ParcelRequest):
                    start_upload(self._client, self._parcel, event)
                elif isinstance(event, StepEvent) or self._settles(event):
                    yield event

    def _settles(self, answer: ResultEvent) -> bool:
        """Each answer comes twice, and once more from a task that was moved."""
        if (entry := self._open.get(answer.cell.id)) is None:
            return False
        if answer.cell.status == "error" and entry.first_error is None:
            entry.first_error, entry.task = answer, None
        if entry.first_error and entry.first_error.address == answer.address:
            return False
        del self._open[answer.cell.id]
        return True

    def _collect(self, workers: Workers) -> Iterator[JobEvent]:
        """Take what has ended, and take back what has lost its workers."""
        for task in list(self._tasks):
            is_done = task.future.done()
            if not is_done and task.workers & workers.keys():
                continue
            entries = [entry for entry in self._open.values() if entry.task is task]
            if is_done and not task.future.cancelled():
                try:
                    for encoded in task.future.result(FETCH_SECONDS) if entries else ():
                        self._inbox.put(encoded)
                except TimeoutError:
                    continue
                except Exception as error:
                    reason = f"Its task failed: {type(error).__name__}: {error}"
                    yield from (self._end(entry, reason) for entry in entries)
            else:
                for entry in entries:
                    entry.task, entry.last_hope = None, time.monotonic()
                ids = tuple(entry.cell.id for entry in entries)
                yield StepEvent(ids, "Waiting for a worker, since its own is gone")
            self._tasks.remove(task)
            task.future.release()

    def _give_up(self, workers: Workers) -> Iterator[ResultEvent]:
        for entry in [entry for entry in self._open.values() if entry.task is None]:
            if _can_go(entry, workers):
                entry.last_hope = time.monotonic()
            elif entry.first_error:
                del self._open[entry.cell.id]
                yield entry.first_error
            elif time.monotonic() - entry.last_hope > self._patience:
                who = "Every worker" + f" with {entry.cell.target or 'a GPU'}" * entry.had_gpu
                yield self._end(entry, f"{who} is gone, and none joined in {self._patience:g} s.")

    def _send(self, workers: Workers) -> None:
        """No more than the workers can start, so that one that joins later gets its share."""
        ready: dict[tuple[int, tuple[str, ...]], list[Cell]] = {}
        for entry in self._open.values():
            if entry.task is None and _can_go(entry, workers):
                usable = entry.may_use(workers)
                entry.had_gpu |= bool(matching(entry.cell, usable))
                ready.setdefault((entry.order, (*usable,)), []).append(entry.cell)
        sent = Counter(task.workers for task in self._tasks)
        for (number, addresses), cells in ready.items():
            for batch in batches(cells, {address: workers[address] for address in addresses}):
                if sent[batch.workers] < sum(workers[address].jobs for address in batch.workers):
                    sent[batch.workers] += 1
                    self._submit(number, batch)

    def _submit(self, number: int, batch: Batch) -> None:
        future = self._client.submit(
            carry_out,
            msgspec.json.encode(self._orders[number].of(batch.cells)),
            self._topic,
            key=f"certify-{uuid.uuid4().hex}",
            workers=sorted(batch.workers),
            resources={job_resource(): 1},
            priority=-number,
        )
        self._tasks.append(task := _Task(batch.workers, future))
        for cell in batch.cells:
            self._open[cell.id].task = task

    def _end(self, entry: _Open, reason: str) -> ResultEvent:
        del self._open[entry.cell.id]
        return ResultEvent(errored(entry.cell, reason))


def _can_go(entry: _Open, workers: Workers) -> bool:
    usable = entry.may_use(workers)
    return bool(matching(entry.cell, usable) if entry.had_gpu else usable)
