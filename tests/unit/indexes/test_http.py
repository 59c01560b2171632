import hashlib
import io
import random

import pytest

from envbuild.indexes.http import HttpClient, find_cached_download
from envbuild.indexes.settings import Sources
from envbuild.util.errors import EnvbuildError, UnavailableError
from tests.support.ranged import RangedIndex
from tests.support.wheels import Index

CONTENT = random.Random(0).randbytes(1_000_000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server():
    with RangedIndex() as found:
        yield found


@pytest.fixture
def client():
    return HttpClient(Sources())


@pytest.mark.parametrize("size", [None, len(CONTENT), 5])
def test_only_what_is_read_is_fetched_whatever_size_was_listed(server, client, size):
    with client.open(server.put("file", CONTENT), size) as file:
        file.seek(500_000)
        assert file.read(100) == CONTENT[500_000:500_100]
        file.seek(-10, io.SEEK_END)
        assert file.read() == CONTENT[-10:]
    assert 110 <= client.bytes_received < 100_000


def test_a_server_without_ranges_sends_the_file_once(server, client):
    server.ranges = False
    with client.open(server.put("file", CONTENT)) as file:
        assert file.read() == CONTENT
    assert client.bytes_received == len(CONTENT)


def test_a_server_that_stops_answering_ranges_is_an_error(server, client):
    with client.open(server.put("file", CONTENT)) as file:
        server.ranges = False
        with pytest.raises(UnavailableError, match="stopped answering range requests"):
            file.read(1)


def test_a_download_is_kept_by_its_hash_while_it_is_whole(server, client):
    url = server.put("file", CONTENT)
    path = client.download(url, "file", SHA256)
    assert client.download(url, "file", SHA256).read_bytes() == CONTENT
    assert len(server.requests) == 1
    path.write_bytes(b"damaged")
    assert client.download(url, "file", SHA256).read_bytes() == CONTENT


def test_a_download_with_the_wrong_hash_is_refused_and_not_kept(server, client):
    with pytest.raises(EnvbuildError, match=f"has sha256 {SHA256}"):
        client.download(server.put("file", CONTENT), "file", "0" * 64)
    assert find_cached_download("file", "0" * 64) is None


def test_a_missing_file_is_named(server, client):
    with pytest.raises(UnavailableError, match="absent: 404"):
        client.open(f"{server.url}/absent")


def test_an_indexs_login_serves_for_its_files_and_is_never_shown(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    with Index(tmp_path, password="right-horse") as private:
        url = f"http://127.0.0.1:{private.server_port}/file"
        client = HttpClient(Sources(index_url=private.url))
        assert client.read_body(client.get(url)) == b"content"
        wrong = private.url.replace("right", "wrong")
        with pytest.raises(UnavailableError, match="401") as refusal:
            HttpClient(Sources(index_url=wrong)).get(f"{wrong}/file")
    assert "horse" not in refusal.value.message
