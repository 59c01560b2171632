"""Finding a Debian mirror, trusting only what Debian signed, and getting files that it dropped."""

import hashlib
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pysequoia
import pytest

from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.debian import default_mirror, release
from envbuild.indexes.debian.downloads import download_debian_files
from envbuild.indexes.debian.mirrors import find_debian_mirror
from envbuild.indexes.http import HashMismatchError
from envbuild.indexes.settings import Sources
from envbuild.locking.debian.debian_lock import add_debian_packages
from envbuild.util.errors import UnavailableError
from envbuild.util.paths import cache_dir
from tests.support.debian import trusted_mirror
from tests.support.registries import serving

SOURCES = Sources(mirrors_only=True)
APT_GET = shutil.which("apt-get")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with trusted_mirror(tmp_path, monkeypatch) as found:
        yield found


def test_the_shipped_keys_are_those_of_debian_12():
    assert {
        key.fingerprint.upper() for key in pysequoia.Cert.split_file(str(release._KEYRING))
    } == {
        "B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8",
        "05AB90340C0C5E797F44A8C8254CF3B5AEC0A8F0",
        "4D64FEC119C2029067D6E791F8D2585B8783D481",
    }


def test_without_apt_the_mirror_is_the_variables_or_none(mirror, monkeypatch):
    assert find_debian_mirror(SOURCES) == DebianMirror(mirror.url, f"{mirror.url}-security")
    monkeypatch.delenv("ENVBUILD_APT_MIRROR")
    assert find_debian_mirror(SOURCES) == DebianMirror()


@pytest.mark.skipif(not APT_GET, reason="needs apt")
@pytest.mark.parametrize("suite", ["stable", "bookworm"])
def test_a_vendors_source_is_no_debian_mirror(mirror, monkeypatch, tmp_path, suite):
    mirror.publish(key=pysequoia.Tsk.generate("vendor"))
    shutil.copytree(mirror.server.folder / "debian", mirror.server.folder / "vendor/debian")
    mirror.publish()
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}";')
    listed = tmp_path / "etc/apt/sources.list"
    listed.parent.mkdir(parents=True)
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("PATH", os.path.dirname(APT_GET))
    monkeypatch.delenv("ENVBUILD_APT_MIRROR")
    vendor = f"deb {mirror.server.url}/vendor/debian {suite} main\n"
    listed.write_text(vendor)
    assert find_debian_mirror(SOURCES, configured_only=True).main is None

    # Ubuntu says where Debian is in a file of python-apt.
    (tmp_path / "debian.info").write_text(f"Suite: {{series}}\nBaseURI: {mirror.url}/\n")
    pattern = f"{tmp_path.relative_to('/')}/{Path(default_mirror._PYTHON_APT_TEMPLATE).name}"
    monkeypatch.setattr(default_mirror, "_PYTHON_APT_TEMPLATE", pattern)
    assert find_debian_mirror(SOURCES) == DebianMirror(mirror.url, f"{mirror.url}-security")

    listed.write_text(f"{vendor}deb {mirror.url} bookworm main\n")
    assert find_debian_mirror(SOURCES, configured_only=True).main == mirror.url


def test_the_default_mirror_is_read_from_the_base_image_without_an_engine(monkeypatch):
    text = b"# http://old.example/archive/debian/20260801T000000Z\nURIs: http://a.example/debian\n"
    text += b"\nURIs: http://b.example/debian-security\n"
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w:gz") as archive:
        info = tarfile.TarInfo("etc/apt/sources.list.d/debian.sources")
        info.size = len(text)
        archive.addfile(info, io.BytesIO(text))
    blobs = {}

    def store(content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        blobs[digest] = content
        return digest

    manifest = store(json.dumps({"layers": [{"digest": store(layer.getvalue())}]}).encode())
    entries = [
        {"platform": {"architecture": name}, "digest": digest}
        for name, digest in (("arm64", "sha256:0"), ("amd64", manifest))
    ]
    index = store(json.dumps({"manifests": entries}).encode())

    def answer(request):
        if request.path == "/token?scope=pull":
            return 200, {}, b'{"token": "anyone"}'
        if request.headers["Authorization"] != "Bearer anyone":
            return (
                401,
                {"WWW-Authenticate": f'Bearer realm="http://{host}/token",scope="pull"'},
                b"",
            )
        return 200, {}, blobs[request.path.rpartition("/")[2]]

    with serving(answer) as host:
        ref = f"{host}/library/debian:bookworm-slim@{index}"
        monkeypatch.setattr(default_mirror, "default_base_image", lambda: ref)
        assert default_mirror.read_base_image_mirror(SOURCES) == DebianMirror()
        blobs[manifest] += b" "
        assert default_mirror.read_base_image_mirror(Sources()) == DebianMirror()
        blobs[manifest] = blobs[manifest].strip()
        found = find_debian_mirror(Sources())
    assert found == DebianMirror("http://a.example/debian", "http://b.example/debian-security")
    assert default_mirror.read_base_image_mirror(Sources()).snapshot == "http://old.example/archive"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"key": pysequoia.Tsk.generate("stranger")}, "not signed by Debian"),
        ({"extra": "Valid-Until: 2 Jan 2026 10:00:00 UTC\n"}, "expired on 2026-01-02"),
        ({"codename": "bookworm-backports"}, "bookworm-backports in place of bookworm"),
    ],
)
def test_a_wrong_release_is_refused(mirror, sample_lock, fault, message):
    mirror.publish(**fault)
    with pytest.raises(UnavailableError, match=message):
        add_debian_packages(sample_lock, SOURCES)


@pytest.mark.parametrize(
    ("file", "message"),
    [("InRelease", "not signed"), ("main/binary-amd64/Packages.xz", "not the one that Debian")],
)
def test_a_changed_index_is_refused(mirror, sample_lock, file, message):
    path = mirror.server.folder / "debian/dists/bookworm" / file
    path.write_bytes(path.read_bytes().replace(b"Jan", b"Feb").replace(b"7zXZ", b"7zXY"))
    with pytest.raises(UnavailableError, match=message):
        add_debian_packages(sample_lock, SOURCES)


def test_a_missing_security_archive_is_noted(mirror, sample_lock):
    shutil.rmtree(mirror.server.folder / "debian-security")
    assert "lack security updates" in add_debian_packages(sample_lock, SOURCES).notes[-1]


def test_a_dropped_file_comes_from_the_cache_or_a_snapshot(mirror, sample_lock, monkeypatch):
    mirror.add("g++", "4:12.2.0-3+deb12u1", "debian-security")
    mirror.publish()
    packages = add_debian_packages(sample_lock, SOURCES).apt
    root = mirror.server.folder
    shutil.copytree(root / "debian-security", root / "old/debian-security/20260102T100000Z")
    paths = download_debian_files(packages, SOURCES)

    mirror.add("g++", "4:12.2.0-3+deb12u2", "debian-security")
    assert download_debian_files(packages, SOURCES) == paths

    shutil.rmtree(cache_dir("files"))
    with pytest.raises(UnavailableError, match=r"pins g\+\+ 4:12.2.0-3\+deb12u1, which") as error:
        download_debian_files(packages, SOURCES)
    assert "lock --upgrade" in error.value.hint

    monkeypatch.setenv("ENVBUILD_APT_SNAPSHOT", f"{mirror.server.url}/old/")
    assert download_debian_files(packages, SOURCES) == paths


def test_a_file_with_other_content_is_refused(mirror, sample_lock):
    package = add_debian_packages(sample_lock, SOURCES).apt[0]
    Path(mirror.server.folder, "debian", package.path).write_bytes(b"x" * package.size)
    with pytest.raises(HashMismatchError, match=package.file):
        download_debian_files([package], SOURCES)
