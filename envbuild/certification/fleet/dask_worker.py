"""A Dask worker that declares its GPUs and driver, and carries out orders."""

import asyncio
import os
import socket

import dask
import msgspec
from distributed import Reschedule, Worker, get_worker
from distributed.core import Status
from msgspec import structs

from envbuild.certification.fleet.project_archive import unpack_parcel
from envbuild.certification.fleet.protocol import SchedulerLink, declare
from envbuild.certification.fleet.transfer import download_parcel
from envbuild.certification.run.build_job import BuildJob, JobEvent, ResultEvent
from envbuild.certification.run.local_executor import LocalExecutor
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress

_HERE = "envbuild"


def run_worker(
    link: SchedulerLink, node: LocalExecutor, name: str | None, patience: float, progress: Progress
) -> None:
    """Work until the scheduler ends."""
    name = name or f"{socket.gethostname()}-{os.getpid()}"
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        asyncio.run(_serve(link, node, name, patience, progress))


async def _serve(
    link: SchedulerLink, node: LocalExecutor, name: str, patience: float, progress: Progress
) -> None:
    worker = Worker(
        link.address,
        name=name,
        nthreads=node.jobs,
        resources=declare(node.jobs, node.gpus()),
        security=link.security,
        death_timeout=patience,
        # The work is in other processes, and no page of Dask's is to be served to the network.
        memory_limit=0,
        dashboard_address="127.0.0.1:0",
        local_directory=str(home.cache_dir("work")),
    )
    worker.extensions[_HERE] = node, progress
    try:
        await worker
    except (OSError, RuntimeError, ValueError) as error:
        reason = error.__cause__ or error
        raise UnavailableError(
            f"Cannot join the scheduler at {link.address}: "
            + (
                f"no answer in {patience:g} s." if isinstance(reason, TimeoutError) else f"{reason}"
            ),
            "Start `dask scheduler` there, and check the address, --name and the TLS files.",
        ) from error
    gpus = "; ".join(map(str, node.gpus())) or "no GPU"
    progress.note(f"Joined {link.address} as {name}, with {gpus}.")
    try:
        await worker.finished()
    finally:
        await worker.close(executor_wait=False)


def carry_out(encoded: bytes, topic: str) -> list[bytes]:
    """The task. Each event is sent at once, and the answers again at the end."""
    worker = get_worker()
    key = worker.get_current_task()
    node, progress = worker.extensions[_HERE]
    answers = []

    def tell(event: JobEvent) -> None:
        if isinstance(event, ResultEvent):
            event = ResultEvent(
                structs.replace(event.cell, worker=str(worker.name)), worker.address
            )
            answers.append(msgspec.json.encode(event))
            progress.note(f"{event.cell.id}: {event.cell.status}")
        else:
            event = structs.replace(event, worker=str(worker.name))
        worker.log_event(topic, msgspec.json.encode(event))

    def stopped() -> bool:
        # Dask cannot end a thread, and only marks its task.
        task = worker.state.tasks.get(key)
        return task is None or task.state == "cancelled" or worker.status is not Status.running

    order = msgspec.json.decode(encoded, type=BuildJob)
    progress.note(f"Working on {', '.join(order.ids)}")
    with home.scratch() as folder:
        parcel = folder / "parcel.tar"
        if download_parcel(worker, topic, parcel, stopped):
            order = unpack_parcel(parcel, order, folder)
            parcel.unlink()
            node.serve(order, tell, stopped)
    if len(answers) < len(order.cells):
        raise Reschedule
    return answers


serve = run_worker  # ALIAS
