"""A scheduler and its workers, as ``certify`` sees them."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress

from distributed import Client

from envbuild.certification.fleet.dispatch import FETCH_SECONDS, POLL, Dispatch
from envbuild.certification.fleet.project_archive import write_parcel
from envbuild.certification.fleet.protocol import SchedulerLink, declared_gpus, job_resource
from envbuild.certification.fleet.routing import Member, Workers
from envbuild.certification.run.build_job import BuildJob, JobEvent
from envbuild.model.target import Machine
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress


@contextmanager
def connect_to_fleet(
    link: SchedulerLink, wanted: int, patience: float, progress: Progress
) -> Iterator["FleetExecutor"]:
    """Connect, and wait for that many workers."""
    try:
        client = Client(
            link.address, security=link.security, timeout=patience, set_as_default=False
        )
    except OSError as error:
        raise UnavailableError(
            f"No scheduler answers at {link.address}: {error.__cause__ or error}",
            "Start `dask scheduler` there, and check the address and the TLS files.",
        ) from error
    try:
        fleet = FleetExecutor(client, patience, progress)
        fleet.wait_for(wanted)
        yield fleet
    finally:
        with suppress(OSError):
            client.close(timeout=FETCH_SECONDS)


class FleetExecutor:
    engine = None

    def __init__(self, client: Client, patience: float, progress: Progress) -> None:
        self._client, self._patience, self._progress = client, patience, progress
        self._strangers: set[str] = set()
        self._first: Workers = {}
        """Those that were there at the start."""

    def workers(self) -> Workers:
        """Raises OSError if the scheduler does not answer."""
        if self._client.status != "running" or self._client.scheduler is None:
            raise ConnectionError("the connection was lost")
        patience = max(self._patience, FETCH_SECONDS)
        identity = self._client.sync(
            self._client.scheduler.identity, n_workers=-1, callback_timeout=patience
        )
        found = {}
        for address, worker in identity["workers"].items():
            if jobs := worker["resources"].get(job_resource()):
                found[address] = Member(declared_gpus(worker["resources"]), int(jobs))
            elif address not in self._strangers:
                self._strangers.add(address)
                self._progress.note(
                    f"The worker {worker['name']} is left out: it is no `envbuild worker`, or "
                    "runs another version of envbuild."
                )
        return found

    def wait_for(self, wanted: int) -> None:
        deadline = time.monotonic() + self._patience
        while len(found := self.workers()) < wanted:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"After {self._patience:g} s the scheduler has {len(found)} usable "
                    f"worker{'s' * (len(found) != 1)}, and --min-workers is {wanted}.",
                    "Run `envbuild worker ADDRESS` on each node.",
                )
            time.sleep(POLL)
        self._first = found

    def gpus(self) -> list[Machine]:
        return [gpu for member in self._first.values() for gpu in member.gpus]

    def run(self, orders: Sequence[BuildJob]) -> Generator[JobEvent | None, None, None]:
        if not orders:
            return
        with home.scratch() as folder:
            parcel = folder / "parcel.tar"
            write_parcel(orders, parcel)
            dispatch = Dispatch(self._client, orders, parcel, self._first, self._patience)
            yield from dispatch.events(self.workers)


Fleet = FleetExecutor  # ALIAS
open_fleet = connect_to_fleet  # ALIAS
