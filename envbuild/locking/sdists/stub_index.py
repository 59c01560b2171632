"""An index on loopback through which uv sees the releases that have no wheel.

Given an sdist, uv would run its ``setup.py`` on this machine. Told to use only wheels, it goes back
to whichever old release has wheels all the way down. So uv stays limited to wheels, and this index
offers each such release as a stub wheel, whose metadata is read from the sdist when uv asks for it.
"""

import hashlib
import json
import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import quote, unquote

from envbuild.compatibility.requested_frameworks import owner
from envbuild.indexes.python_index import JSON_PAGE, File, vendor_index
from envbuild.locking.sdists.index_sdists import Sdists
from envbuild.locking.sdists.stub_wheels import stub_header, stub_name, stub_requirements
from envbuild.locking.solvers.query import Found, Query
from envbuild.locking.solvers.resolvelib_solver import parsed

# Not 127.0.0.1, so that the proxy settings for a user's own index at that address stay as they are.
_HOST = "localhost"
_KEEP_ALIVE_SECONDS = 0.5


class SdistIndex(ThreadingHTTPServer):
    """Serves one solve, for the length of a ``with`` block."""

    request_queue_size = 128

    def __init__(self, sdists: Sdists, query: Query) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._sdists = sdists
        self._query = query
        # Other users of this machine can reach the port, and must not see a private index.
        self.prefix = f"/{secrets.token_urlsafe()}/"
        self.url = f"http://{_HOST}:{self.server_port}{self.prefix}"
        self.offered: dict[str, tuple[str, File]] = {}
        """The package and the sdist behind each stub, by the stub's file name."""
        self.page_errors: list[Exception] = []
        self.metadata_errors: dict[str, Exception] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def server_bind(self) -> None:
        # The base class would also look up this machine's name, which can take seconds.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def sdist_of(self, found: Found) -> File | None:
        """Return the sdist behind a chosen stub, or None for a real wheel."""
        if not found.url.startswith(self.url):
            return None
        return self.offered[found.file][1]

    def page(self, name: str) -> list[dict[str, Any]]:
        """Return the files to list for a package."""
        entries = []
        for sdist in self._sdists.without_wheel(name, self._query):
            stub = stub_name(name, str(sdist.version))
            self.offered[stub] = (name, sdist)
            # uv downloads a wheel that has no hash in order to compute one.
            hashes = {"sha256": hashlib.sha256(stub.encode()).hexdigest()}
            ours = {"filename": stub, "url": self.url + quote(stub), "hashes": hashes}
            entries.append(_entry(sdist) | ours | {"core-metadata": True})
        index = self._sdists.index
        if index.sources.first_index and not index.sources.no_index:
            # uv will look no further than this page, so it must list the wheels too.
            files = index.files(name) + self._vendors_files(name)
            if entries or self._query.variant:
                entries += [_entry(file) for file in files if file.tags]
        return entries

    def metadata(self, stub: str) -> str:
        """Return a stub's requirements. A failure counts only if that release is chosen."""
        try:
            python, texts = self._sdists.requirements_of(*self.offered[stub])
        except Exception as error:
            self.metadata_errors[stub] = error
            return ""
        # uv follows no URL that a package of an index names. It refuses, unless the user gives one.
        given = {item.name for item in parsed(self._query.requirements) if item.url}
        requires = parsed(texts)
        for item in requires:
            if item.name in given:
                item.url = None
        return stub_requirements(python, requires)

    def _vendors_files(self, name: str) -> list[File]:
        """PyTorch's index adds the stack's own builds, and packages that no other index has."""
        index, query = self._sdists.index, self._query
        is_of_stack = owner(name) or name in query.undated
        if query.variant is None or (index.files(name) and not is_of_stack):
            return []
        return index.files_on_index(vendor_index(index.sources, query.variant), name)


def _entry(file: File) -> dict[str, Any]:
    """A file as the JSON form of the simple API lists it."""
    entry = {
        "filename": file.name,
        "url": file.url,
        "hashes": {"sha256": file.sha256} if file.sha256 else {},
        "size": file.size,
        "requires-python": file.requires_python,
        "upload-time": f"{file.uploaded}T00:00:00Z" if file.uploaded else None,
        "yanked": file.yanked,
    }
    return {key: value for key, value in entry.items() if value is not None}


class _Handler(BaseHTTPRequestHandler):
    server: SdistIndex

    def do_GET(self) -> None:
        wanted = unquote(self.path.removeprefix(self.server.prefix))
        stub = wanted.removesuffix(".metadata")
        # uv hangs up on what it fetched ahead and no longer needs.
        with suppress(ConnectionError):
            if not self.path.startswith(self.server.prefix):
                self.send_error(404)
            elif stub != wanted and stub in self.server.offered:
                self._send_metadata(stub)
            else:
                self._send_page(wanted.rstrip("/"))

    def _send_page(self, name: str) -> None:
        try:
            files = self.server.page(name)
        except Exception as error:
            self.server.page_errors.append(error)
            files = []
        if not files:
            self.send_error(404)
            return
        self._start(JSON_PAGE)
        self.wfile.write(json.dumps({"name": name, "files": files}).encode())

    def _send_metadata(self, stub: str) -> None:
        name, sdist = self.server.offered[stub]
        self._start("text/plain")
        self.wfile.write(stub_header(name, str(sdist.version)).encode())
        rest: Future[str] = Future()
        reader = threading.Thread(
            target=lambda: rest.set_result(self.server.metadata(stub)), daemon=True
        )
        reader.start()
        reader.join(_KEEP_ALIVE_SECONDS)
        while reader.is_alive():
            # A large sdist takes longer to download than uv waits for a silent server.
            self.wfile.write(b"Keywords: waiting\n")
            reader.join(_KEEP_ALIVE_SECONDS)
        self.wfile.write(rest.result().encode())

    def _start(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        # The URL is new for each solve, so anything cached under it would be waste.
        self.send_header("Cache-Control", "no-store")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Keep requests off the terminal."""
