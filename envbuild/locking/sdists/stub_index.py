"""Serve a package index on localhost that lets uv choose releases that have only an sdist.

If uv were allowed to use sdists, it would run their ``setup.py`` on this machine. If it saw only
wheels, it would fall back to old releases whose dependencies all have wheels. So uv is limited to
wheels, and this index lists each sdist as a stub wheel, which has only metadata. That metadata is
read from the sdist when uv asks for it.
"""

import hashlib
import json
import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.indexes.python_index import JSON_PAGE, IndexFile, find_pytorch_index_url
from envbuild.locking.sdists.alias_stubs import PackageAliases
from envbuild.locking.sdists.index_sdists import SdistReader
from envbuild.locking.sdists.stub_wheels import (
    format_stub_header,
    format_stub_requirements,
    stub_file_name,
)
from envbuild.locking.solvers.catalog import PackageCatalog
from envbuild.locking.solvers.interface import (
    ChosenFile,
    ChosenFiles,
    Solution,
    SolverQuery,
    reading_indexes,
)
from envbuild.projects.metadata.requirement_lists import parse_requirements

# This host is added to no_proxy. Using "127.0.0.1" would also turn off the proxy for any index that
# the user has at that address.
_HOST = "localhost"
_KEEP_ALIVE_SECONDS = 0.5
_SHUTDOWN_POLL_SECONDS = 0.005


class _ListedSdist(NamedTuple):
    package: str
    file: IndexFile
    real_name: str | None = None
    """For an alias, the distribution that it stands for. ``file`` is then one of that one's."""


class StubIndex(ThreadingHTTPServer):
    """An index that lists sdists as metadata-only wheels ("stubs"), for one solver query.

    The server runs for the duration of a ``with`` block.
    """

    request_queue_size = 128

    def __init__(
        self,
        catalog: PackageCatalog,
        sdist_reader: SdistReader,
        aliases: PackageAliases,
        query: SolverQuery,
    ) -> None:
        super().__init__(("127.0.0.1", 0), _StubRequestHandler)
        self._catalog = catalog
        self._sdist_reader = sdist_reader
        self._aliases = aliases
        self._query = query
        # Other users of this machine can reach the port, and must not see a private index.
        self.secret_path = f"/{secrets.token_urlsafe()}/"
        self.url = f"http://{_HOST}:{self.server_port}{self.secret_path}"
        self.sdists_by_stub: dict[str, _ListedSdist] = {}
        self._page_errors: list[Exception] = []
        self._errors_by_stub: dict[str, Exception] = {}

    def __enter__(self) -> Self:
        threading.Thread(
            target=self.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True
        ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def server_bind(self) -> None:
        """Bind the socket, without the base class's host name lookup, which can take seconds."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def raise_if_page_failed(self) -> None:
        """Raise the first error that occurred while reading a page of the real indexes."""
        if self._page_errors:
            with reading_indexes():
                raise self._page_errors[0]

    def replace_stubs(self, files: ChosenFiles) -> Solution:
        """Return the files that uv chose, with each stub wheel replaced by the real sdist."""
        real_files = dict(files)
        errors = []
        for name, file in files.items():
            if not file.url.startswith(self.url):
                continue
            listed = self.sdists_by_stub[file.file]
            if listed.real_name:
                del real_files[name]
                continue
            real_files[name] = ChosenFile.from_index_file(listed.file)
            if file.file in self._errors_by_stub:
                errors.append(self._errors_by_stub[file.file])
        return Solution(real_files, tuple(errors))

    def list_files(self, name: str) -> list[dict[str, Any]]:
        """Return the files to list on a package's page.

        If an error occurs, return an empty list and save the error for ``raise_if_page_failed``.
        """
        try:
            stubs = self._list_stubs(name)
            return stubs + self._list_real_wheels(name, has_stubs=bool(stubs))
        except Exception as error:
            self._page_errors.append(error)
            return []

    def read_stub_requirements(self, stub: str) -> str:
        """Return the ``Requires-*`` lines of a stub wheel's metadata, as read from its sdist.

        If the sdist cannot be read, return "" and save the error. It is reported only if uv chooses
        this stub.
        """
        name, sdist, real_name = self.sdists_by_stub[stub]
        if real_name:
            return f"Requires-Dist: {real_name}=={sdist.version}\n"
        try:
            requires_python, lines = self._sdist_reader.read_requirements(
                name, sdist, ignore_wheels=name in self._query.no_binary
            )
        except Exception as error:
            self._errors_by_stub[stub] = error
            return ""
        # uv refuses a package from an index that has a URL dependency. If the user gave a URL for
        # that dependency, drop the package's URL so that the user's is used.
        given_by_url = {r.name for r in parse_requirements(self._query.requirements) if r.url}
        requirements = parse_requirements(lines)
        for requirement in requirements:
            if requirement.name in given_by_url:
                requirement.url = None
        return format_stub_requirements(requires_python, requirements)

    def _list_stubs(self, name: str) -> list[dict[str, Any]]:
        query = self._query
        if name in query.wheels_only:
            return []
        ignore_as_of = name in query.exempt_from_as_of
        sdists = self._catalog.sdists_without_wheel(
            name, query.python, ignore_as_of=ignore_as_of, ignore_wheels=name in query.no_binary
        )
        listed = [
            _ListedSdist(name, sdist)
            for sdist in sdists
            if not self._aliases.is_hidden(name, sdist, query.cuda_major)
        ]
        for file, real_name in self._aliases.list_real_releases(name, query.cuda_major).items():
            listed.append(_ListedSdist(name, file, real_name))

        entries = []
        for each in listed:
            sdist = each.file
            stub = stub_file_name(name, str(sdist.version))
            self.sdists_by_stub[stub] = each
            # Without a hash, uv would try to download the stub to compute one.
            made_up_hash = hashlib.sha256(stub.encode()).hexdigest()
            stub_file = sdist._replace(name=stub, url=self.url + quote(stub), sha256=made_up_hash)
            entries.append(_page_entry(stub_file) | {"core-metadata": True})
        return entries

    def _list_real_wheels(self, name: str, *, has_stubs: bool) -> list[dict[str, Any]]:
        """Return a package's wheels from the real indexes, if uv would otherwise not see them.

        With ``--index-strategy=first-index``, uv reads only the first index that has a package. The
        stub index comes first, so it must list the real wheels too. With any other strategy, the
        result is empty.
        """
        index = self._catalog.index
        variant = self._query.vendor_variant
        if not index.sources.first_index or index.sources.no_index:
            return []
        if name in self._query.no_binary:
            return []
        files = index.list_files(name)
        if variant:
            # PyTorch's index adds the stack's own builds, and packages that no other index has.
            is_in_stack = (
                find_owning_framework(name, self._catalog.matrix)
                or name in self._query.exempt_from_as_of
            )
            if is_in_stack or not files:
                files = files + index.files_on_index(
                    find_pytorch_index_url(index.sources, variant), name
                )
        elif not has_stubs:
            return []
        return [_page_entry(file) for file in files if file.tags]


def _page_entry(file: IndexFile) -> dict[str, Any]:
    """Return a file's entry for a page of the JSON simple API (PEP 691)."""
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


class _StubRequestHandler(BaseHTTPRequestHandler):
    """Answers the two requests that uv makes: for a package's page, and for a stub's metadata."""

    server: StubIndex

    def do_GET(self) -> None:
        """Send a page or a stub's metadata."""
        resource = unquote(self.path.removeprefix(self.server.secret_path))
        stub = resource.removesuffix(".metadata")
        # uv closes the connection when it does not need something that it prefetched.
        with suppress(ConnectionError):
            if not self.path.startswith(self.server.secret_path):
                self.send_error(404)
            elif resource.endswith(".metadata") and stub in self.server.sdists_by_stub:
                self._send_metadata(stub)
            else:
                self._send_page(resource.rstrip("/"))

    def _send_page(self, name: str) -> None:
        files = self.server.list_files(name)
        if not files:
            self.send_error(404)
            return
        self._send_headers(JSON_PAGE)
        self.wfile.write(json.dumps({"name": name, "files": files}).encode())

    def _send_metadata(self, stub: str) -> None:
        name, sdist, _ = self.server.sdists_by_stub[stub]
        self._send_headers("text/plain")
        self.wfile.write(format_stub_header(name, str(sdist.version)).encode())
        requirements: Future[str] = Future()
        reader = threading.Thread(
            target=lambda: requirements.set_result(self.server.read_stub_requirements(stub)),
            daemon=True,
        )
        reader.start()
        reader.join(_KEEP_ALIVE_SECONDS)
        while reader.is_alive():
            # A large sdist takes longer to download than uv waits for a silent server.
            self.wfile.write(b"Keywords: waiting\n")
            reader.join(_KEEP_ALIVE_SECONDS)
        self.wfile.write(requirements.result().encode())

    def _send_headers(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        # The URL is different for each solve, so a cached copy would never be used.
        self.send_header("Cache-Control", "no-store")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests to the terminal."""
