"""An index that misbehaves on demand, a proxy before it, and a disk that can fill."""

import base64
import hashlib
import os
import re
import select
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from tests.support.daemons import need
from tests.support.wheels import Handler, Index

# Each fault of a source, and words of the hint that it must get.
ADVICE = {
    "drop": "connection broke",
    "stall": "UV_HTTP_TIMEOUT",
    401: "login",
    429: "Wait",
    503: "later",
}


class FaultyIndex(Index):
    """Its pages state each file's hash, as the large indexes do."""

    def __init__(self, folder, password=None):
        super().__init__(folder, password)
        self.RequestHandlerClass = partial(_Faulty, directory=folder)
        self.fault, self.pattern, self.times, self.struck = None, "", 0, 0
        self.hung_up = threading.Event()
        """Set once a client has left a stalled download."""

    @contextmanager
    def failing(self, fault, pattern="", times=float("inf")):
        """Answer the paths that match with a status, or with ``drop``, ``stall`` or ``garble``."""
        self.fault, self.pattern, self.times, self.struck = fault, pattern, times, 0
        self.held.clear()
        self.released.clear()
        try:
            yield
            assert self.struck, "nothing asked for what was to fail"
        finally:
            self.fault = None
            self.released.set()

    def encrypt(self, folder):
        """Speak TLS under an authority of its own. Gives the authority's certificate."""
        authority, own = folder / "authority.pem", folder / "own.pem"
        new = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-days", "1"]
        signs = ["-addext", "keyUsage=critical,keyCertSign", "-keyout", folder / "authority.key"]
        serves = ["-CA", authority, "-CAkey", folder / "authority.key", "-keyout", folder / "key"]
        serves += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        for flags, path in ((signs, authority), (serves, own)):
            command = [*new, *flags, "-subj", f"/CN={path.stem}", "-out", path]
            subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(own, folder / "key")
        self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        return authority


class _Faulty(Handler):
    fault = None

    def send_head(self):
        index = self.server
        if index.fault and re.search(index.pattern, self.path) and index.struck < index.times:
            index.struck += 1
            self.fault = index.fault
        if isinstance(self.fault, int):
            return self.send_error(self.fault)
        return super().send_head()

    def list_directory(self, path):
        hashes = {f.name: hashlib.sha256(f.read_bytes()) for f in Path(path).glob("*.*")}
        links = (f'<a href="{n}#sha256={h.hexdigest()}">{n}</a>' for n, h in hashes.items())
        page = "\n".join(links).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self._send(page)

    def copyfile(self, source, outputfile):
        self._send(source.read())

    def _send(self, whole):
        content = whole
        if self.fault == "garble":
            # The time of a zip file's first member: it still unpacks, and only the hash tells.
            content = content[:10] + bytes([content[10] ^ 1]) + content[11:]
        elif self.fault:
            content = content[: min(len(content) // 2, 100)]
        self.wfile.write(content)
        if self.fault == "stall":
            self.server.held.set()
            while not self.server.released.wait(0.02):
                if select.select([self.connection], [], [], 0)[0]:
                    return self.server.hung_up.set()
            self.wfile.write(whole[len(content) :])
        return None


class Proxy(ThreadingHTTPServer):
    """It alone finds a server at ``hidden``, and it leads nowhere else."""

    def __init__(self, server, login):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.behind, self.login = server.server_address, login
        self._refusing = socket.socket()
        self._refusing.bind(("127.0.0.1", 0))
        self.hidden = f"127.0.0.1:{self._refusing.getsockname()[1]}"
        self.url = f"http://{login}@127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self._refusing.close()


class _Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        login = base64.b64encode(self.server.login.encode()).decode()
        if self.headers.get("Proxy-Authorization") != f"Basic {login}":
            return self.send_error(407)
        if self.path != self.server.hidden:
            return self.send_error(403)
        with socket.create_connection(self.server.behind) as far:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=_relay, args=[self.connection, far], daemon=True).start()
            return _relay(far, self.connection)

    def log_message(self, *_):
        pass


def _relay(source, destination):
    with suppress(OSError):
        while data := source.recv(2**16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


def own_hosts():
    """Those of this machine's package sources that a small image is locked from."""
    from rattler import Channel

    sources = Sources.discover()
    urls = [sources.conda_channel or Channel("conda-forge").base_url]
    urls += [
        *PackageIndexes(sources).index_urls,
        *(file.url for file in PackageIndexes(sources).list_files("pip")[-1:]),
    ]
    return sorted({host for url in urls if (host := urlsplit(url).hostname)})


def leftovers(user):
    """Containers, mounts and temporary files that no envbuild of this user's should leave."""
    home = Path(user.env["ENVBUILD_HOME"])
    external = ["--external"] if user.env["ENVBUILD_ENGINE"] == "embedded" else []
    found = user.engine("ps", "--all", "--quiet", *external).split()
    found += [
        *home.glob("cache/envbuild/work/scratch-*"),
        *home.glob("data/engine/tmp/buildah[0-9]*"),
    ]
    table = Path("/proc/self/mounts").read_text().replace("\\040", " ")
    return found + re.findall(rf"{re.escape(str(home))}/\S+", table)


def damage_all(folder, damage):
    """Spoil every file of envbuild's folder but its engine's. Gives the folders that had some."""
    kept = [folder / "data" / name for name in ("engine", "tools")]
    found = set()
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink() and not set(kept) & set(path.parents):
            path.write_bytes(damage(path.read_bytes()))
            found.update(path.relative_to(folder).parts[1:3])
    return found


@contextmanager
def mounted(folder, options):
    """A file system in memory, with options such as ``size=8m``."""
    folder.mkdir(exist_ok=True)
    command = ["/bin/mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
    need(subprocess.run(command, capture_output=True).returncode == 0, "the right to mount")
    try:
        yield folder
    finally:
        subprocess.run(["/bin/umount", "--lazy", folder], check=True)


@contextmanager
def filled(folder, leaving=0):
    """The folder's disk with only this many bytes free. It must be one from :func:`mounted`."""
    assert os.path.ismount(folder)
    with (folder / "ballast").open("wb") as ballast:
        # An engine may be writing too, so the room is measured again.
        while (room := shutil.disk_usage(folder).free - leaving) >= 4096:
            with suppress(OSError):
                os.posix_fallocate(ballast.fileno(), ballast.seek(0, os.SEEK_END), room)
    try:
        yield
    finally:
        (folder / "ballast").unlink()
