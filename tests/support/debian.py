"""A small Debian mirror on loopback, signed with a key that the test makes envbuild trust."""

import hashlib
import io
import lzma
import shutil
import tarfile
from contextlib import contextmanager

import pysequoia

from envbuild.indexes.debian import release
from envbuild.util.paths import cache_dir
from tests.support.wheels import Index

SUITES = {"debian": "bookworm", "debian-security": "bookworm-security"}


def deb_content(members):
    """A .deb file with these members: ``{path: content}``, or a TarInfo for a link."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:xz") as archive:
        for name, content in members.items():
            info = content if isinstance(content, tarfile.TarInfo) else tarfile.TarInfo()
            info.name, info.gid = name, 42
            if info is content:
                archive.addfile(info)
            else:
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    parts = {"debian-binary": b"2.0\n", "control.tar.xz": b"odd", "data.tar.xz": data.getvalue()}
    result = b"!<arch>\n"
    for name, body in parts.items():
        result += f"{name:48}{len(body):<10}`\n".encode() + body + b"\n" * (len(body) % 2)
    return result


class Mirror:
    def __init__(self, server):
        self.server = server
        self.key = pysequoia.Tsk.generate("test mirror")
        self.paragraphs = {archive: {} for archive in SUITES}
        self.url = f"{server.url}/debian"
        self.add("libc6", "2.36-9", Priority="required")
        for name in ("apt", "ca-certificates", "usr-is-merged"):
            self.add(name, "1", Depends="libc6 (>= 2.34)")
        self.add("g++", "4:12.2.0-3", Depends="libc6-dev")
        self.add("libc6-dev", "2.36-9", Depends="libc6 (= 2.36-9)")

    def add(self, name, version, archive="debian", **fields):
        """Put a package on the mirror, in place of its other version in that archive."""
        pool = "pool/updates/main" if archive == "debian-security" else "pool/main"
        folder = self.server.folder / archive / pool / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        file = f"{name}_{version.rpartition(':')[2]}_amd64.deb"
        content = f"{name} {version}".encode()
        (folder / file).write_bytes(content)
        fields = {"Package": name, "Version": version, **fields}
        fields |= {"Filename": f"{pool}/{name}/{file}", "Size": len(content)}
        fields["SHA256"] = hashlib.sha256(content).hexdigest()
        self.paragraphs[archive][name] = "".join(f"{k}: {v}\n" for k, v in fields.items())

    def publish(self, day=1, key=None, extra="", codename=None):
        """Write and sign the indexes, and make envbuild forget the earlier ones."""
        for archive, suite in SUITES.items():
            folder = self.server.folder / archive / "dists" / suite
            (folder / "main/binary-amd64").mkdir(parents=True, exist_ok=True)
            index = lzma.compress("\n".join(self.paragraphs[archive].values()).encode())
            (folder / "main/binary-amd64/Packages.xz").write_bytes(index)
            text = (
                f"Codename: {codename or suite}\nDate: {day} Jan 2026 10:00:00 UTC\n"
                f"{extra}SHA256:\n"
                f" {hashlib.sha256(index).hexdigest()} {len(index)} main/binary-amd64/Packages.xz\n"
            )
            signer = (key or self.key).signer()
            signed = pysequoia.sign(signer, text.encode(), mode=pysequoia.SignatureMode.CLEAR)
            (folder / "InRelease").write_bytes(signed)
        for path in cache_dir("apt").glob("release-*"):
            path.unlink()


@contextmanager
def trusted_mirror(folder, monkeypatch):
    with Index(folder / "mirror") as server:
        mirror = Mirror(server)
        (folder / "keys.asc").write_text(str(mirror.key.extract_certificate()))
        monkeypatch.setattr(release, "_KEYRING", folder / "keys.asc")
        monkeypatch.setenv("ENVBUILD_APT_MIRROR", mirror.url)
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        mirror.publish()
        yield mirror
