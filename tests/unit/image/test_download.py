"""The script that downloads a layer's files, run on this machine against indexes on loopback."""

import os
import subprocess
import sys

import pytest

from envbuild.indexes.local_folders import sha256_of
from envbuild.util.resources import data_path
from tests.support.faults import FaultyIndex
from tests.support.wheels import Index


@pytest.fixture
def download(tmp_path):
    def run(wheels, *variant, **settings):
        lines = []
        for wheel in wheels:
            name, version = wheel.name.split("-")[:2]
            lines.append(f"{name}==={version} --hash=sha256:{sha256_of(wheel)}  # {wheel.name}\n")
        listing, folder = tmp_path / "requirements.txt", tmp_path / "downloads"
        listing.write_text("".join(lines))
        command = [sys.executable, "-B", data_path("templates") / "installers/download.py"]
        env = {"SSL_CERT_FILE": str(listing), "UV_HTTP_RETRIES": "0"} | settings
        result = subprocess.run(
            [*command, listing, folder, *variant], env=env, capture_output=True, text=True
        )
        got = {path.name: path.read_bytes() for path in folder.iterdir()}
        if result.returncode == 0:
            assert got == {wheel.name: wheel.read_bytes() for wheel in wheels}
        return result

    return run


def test_each_file_comes_from_the_source_that_has_its_hash(download, tmp_path):
    with (
        Index(tmp_path / "private", password="pass%40word") as private,
        FaultyIndex(tmp_path / "default") as default,
        Index(tmp_path / "vendor") as vendor,
    ):
        extra = private.url
        private.password = "pass@word"
        private.add("shadowed", "1.0", code="another = True")
        wheels = [
            private.add("own", "1.0"),
            default.add("shadowed", "1.0"),
            default.add("xformers", "1.0"),
            vendor.add("torch", "2.7.1+cu126", under="cu126"),
            vendor.add("triton", "3.0", under="cu126"),
        ]
        settings = {"UV_INDEX": extra, "UV_DEFAULT_INDEX": default.url, "TORCH_INDEX": vendor.url}
        result = download(wheels, "cu126", **settings)
    assert result.returncode == 0, result.stderr
    assert "/own/" not in default.requests


def test_a_refused_login_is_named_and_not_shown(download, tmp_path):
    with Index(tmp_path / "index", password="wrong-password") as index:
        url, index.password = index.url, "right"
        result = download([index.add("own", "1.0")], UV_DEFAULT_INDEX=url)
    assert (result.returncode, "401 Unauthorized" in result.stderr) == (1, True)
    assert "wrong-password" not in result.stderr


def test_a_trusted_host_needs_no_known_certificate(download, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    index = FaultyIndex(tmp_path / "index")
    index.encrypt(tmp_path)
    with index:
        url = index.url.replace("http:", "https:")
        wheels = [index.add("own", "1.0")]
        result = download(wheels, UV_DEFAULT_INDEX=url, UV_INSECURE_HOST="127.0.0.1")
    assert result.returncode == 0, result.stderr
