"""Send the project archive from ``certify`` to a worker in chunks, to keep memory use low.

Passing the archive as a task's argument would keep all of it in the memory of ``certify``, the
scheduler and each worker. Instead, a task asks for the archive, and ``certify`` sends it one chunk
at a time. The worker appends each chunk to a file.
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

_CHUNK_SIZE = 4 * 2**20
_MAX_SILENCE_SECONDS = 300
_POLL_SECONDS = 0.2


class ArchiveRequest(Struct, frozen=True, tag=True):
    """The event by which a task asks ``certify`` for the project archive."""

    worker_address: str
    download_id: str


class _ArchiveDownload:
    """A download in progress on a worker."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished = threading.Event()
        self.last_chunk_time = time.monotonic()


_downloads: dict[str, _ArchiveDownload] = {}
"""This worker's downloads in progress, by id."""


def download_archive(
    worker: Worker, topic: str, path: Path, should_stop: Callable[[], bool]
) -> bool:
    """On a worker, ask ``certify`` for the project archive, and wait until it is at ``path``.

    ``topic`` names the Dask event channel that ``certify`` listens to. Return False if
    ``should_stop`` returns true before the download is complete.
    """
    download_id = uuid.uuid4().hex
    download = _ArchiveDownload(path)
    _downloads[download_id] = download
    try:
        worker.log_event(topic, msgspec.json.encode(ArchiveRequest(worker.address, download_id)))
        while not download.finished.wait(_POLL_SECONDS):
            if should_stop():
                return False
            if time.monotonic() - download.last_chunk_time > _MAX_SILENCE_SECONDS:
                raise UnavailableError("The project's files did not arrive from certify.")
        return True
    finally:
        del _downloads[download_id]


def start_upload(client: Client, path: Path, request: ArchiveRequest) -> None:
    """Start sending the archive to the worker that requested it, in a background thread.

    The thread keeps an unresponsive worker from blocking the caller.
    """
    threading.Thread(target=_upload_archive, args=(client, path, request), daemon=True).start()


def _upload_archive(client: Client, path: Path, request: ArchiveRequest) -> None:
    # The dispatcher notices a lost worker, and a task that gets no more chunks fails by itself.
    with suppress(Exception), path.open("rb") as file:
        while True:
            chunk = file.read(_CHUNK_SIZE)
            client.run(receive_chunk, request.download_id, chunk, workers=[request.worker_address])
            if not chunk:
                return


def receive_chunk(download_id: str, chunk: bytes) -> None:
    """On a worker, append a chunk to a download. An empty chunk ends the download."""
    download = _downloads[download_id]
    with download.path.open("ab") as file:
        file.write(chunk)
    download.last_chunk_time = time.monotonic()
    if not chunk:
        download.finished.set()
