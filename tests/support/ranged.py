"""An index on loopback that answers in JSON and honours range requests, as the large ones do."""

import hashlib
import io
import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

JSON = "application/vnd.pypi.simple.v1+json"


def wheel_bytes(name, version, requires=(), members=None):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {text}" for text in requires]
    metadata = {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines) + "\n"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in ((members or {}) | metadata).items():
            archive.writestr(member, content)
    return buffer.getvalue()


class RangedIndex(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.listings, self.requests = {}, {}, []
        self.ranges = True
        self.bytes_sent = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def put(self, name, content):
        self.files[f"/files/{name}"] = content
        return f"{self.url}/files/{name}"

    def add(self, name, version, *, tags=("py3-none-any",), day="2099-01-02", **details):
        """A release. ``requires`` and ``members`` go in its wheels, the rest in the listing."""
        content = wheel_bytes(
            name, version, details.pop("requires", ()), details.pop("members", None)
        )
        for tag in tags:
            file = f"{name.replace('-', '_')}-{version}-{tag}.whl"
            self.put(file, content)
            entry = {
                "filename": file,
                "url": f"../files/{file}",
                "size": len(content),
                "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
                "upload-time": day and f"{day}T10:00:00Z",
            }
            given = {key.replace("_", "-"): value for key, value in details.items()}
            self.listings.setdefault(name, []).append(entry | given)

    def handle_error(self, request, address):
        """Clients that hang up are part of the tests."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, package = self.server, self.path.strip("/")
        index.requests.append(self.path)
        if package in index.listings:
            page = json.dumps({"files": index.listings[package]}).encode()
            return self._answer(200, page, {"Content-Type": JSON})
        if (content := index.files.get(self.path)) is None:
            return self._answer(404, b"", {})
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and index.ranges):
            return self._answer(200, content, {"Accept-Ranges": "bytes"} if index.ranges else {})
        first, last = map(int, wanted.groups())
        span = f"bytes {first}-{last}/{len(content)}"
        return self._answer(206, content[first : last + 1], {"Content-Range": span})

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass
