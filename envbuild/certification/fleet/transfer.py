"""Sending a parcel from ``certify`` to a worker in pieces, so that neither holds it in memory.

Data that is handed to Dask stays in the memory of the client, the scheduler and each worker.
Instead, a task asks for the parcel, and the client has the worker append each piece to a file.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from distributed import Client, Worker
from msgspec import Struct

from envbuild.util.errors import UnavailableError

_PIECE_SIZE = 4 * 2**20
_MAX_SILENCE_SECONDS = 300
_POLL_SECONDS = 0.2


class ParcelRequest(Struct, frozen=True, tag=True):
    """A worker's task is waiting for the parcel."""

    address: str
    download: str


class _Download:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished = threading.Event()
        self.last_piece = time.monotonic()


_downloads: dict[str, _Download] = {}
"""On a worker, those under way."""


def download_parcel(worker: Worker, topic: str, path: Path, stopped: Callable[[], bool]) -> bool:
    """On a worker: ask for the parcel and wait for it. Return False if the task was stopped."""
    name = uuid.uuid4().hex
    download = _downloads[name] = _Download(path)
    try:
        worker.log_event(topic, msgspec.json.encode(ParcelRequest(worker.address, name)))
        while not download.finished.wait(_POLL_SECONDS):
            if stopped():
                return False
            if time.monotonic() - download.last_piece > _MAX_SILENCE_SECONDS:
                raise UnavailableError("The project's files did not arrive from certify.")
        return True
    finally:
        del _downloads[name]


def start_upload(client: Client, path: Path, request: ParcelRequest) -> None:
    """Send the parcel from another thread, since a worker that has gone silent would block."""
    threading.Thread(target=_upload, args=(client, path, request), daemon=True).start()


def _upload(client: Client, path: Path, request: ParcelRequest) -> None:
    # The dispatcher notices a lost worker, and a task that gets no more pieces fails by itself.
    with suppress(Exception), path.open("rb") as file:
        while True:
            piece = file.read(_PIECE_SIZE)
            client.run(receive_piece, request.download, piece, workers=[request.address])
            if not piece:
                return


def receive_piece(name: str, piece: bytes) -> None:
    """On a worker: append a piece to a download. An empty one ends it."""
    download = _downloads[name]
    with download.path.open("ab") as file:
        file.write(piece)
    download.last_piece = time.monotonic()
    if not piece:
        download.finished.set()
