"""A large included file goes through a bundle without being held in memory."""

import os
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest

from envbuild.bundles import archive
from envbuild.bundles.bundle import read_bundle
from envbuild.bundles.draft import ReproOptions, draft_bundle
from envbuild.bundles.sandbox import SandboxPermissions
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from tests.support.bundles import members_of, pack, resealed

SIZE = 16 * 2**20
PASSWORD = "correct-horse-battery"


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < SIZE / 2
    finally:
        tracemalloc.stop()


def drafted(name):
    return draft_bundle(
        ReproOptions(Path("bug.tar"), ["true"], [Path(name)], SandboxPermissions(), 9),
        Sources(),
        load_matrix(),
    )


def content_of(member):
    with archive.open_content(member) as file:
        return file.read()


def test_repro_keeps_a_copy_on_disk_until_it_is_done():
    Path("weights.bin").write_bytes(bytes(SIZE))
    with little_memory():
        found = drafted("weights.bin")
    Path("weights.bin").write_text("changed while the command ran")
    copy = found.contents.files["weights.bin"]
    assert content_of(copy) == bytes(SIZE)
    del found
    assert not os.path.exists(copy)


@pytest.mark.parametrize("filler", [b"\0", b"\n"])
def test_a_secret_is_found_where_two_pieces_meet(filler, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", PASSWORD)
    start = filler * (archive.CHUNK_SIZE - 5)
    Path("data").write_bytes(start + PASSWORD.encode() + filler)
    files = drafted("data").contents.files
    assert files == ({"data": start + b"****\n"} if filler == b"\n" else {})


def test_replay_unpacks_it_to_disk():
    path = pack(Path("bug.tar"), resealed(members_of() | {"files/weights.bin": bytes(SIZE)}))
    with little_memory():
        bundle = read_bundle(path)
    assert content_of(bundle.files["weights.bin"]) == bytes(SIZE)
