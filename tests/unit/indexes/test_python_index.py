import datetime
import random

import pytest

from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.projects.metadata.core_metadata import read_wheel_metadata
from envbuild.util.errors import UnavailableError
from tests.support.ranged import RangedIndex
from tests.support.wheels import write_wheel


@pytest.fixture
def server():
    with RangedIndex() as found:
        yield found


@pytest.fixture
def index(server):
    return PackageIndexes(Sources(index_url=server.url))


def test_a_json_listing_is_read_once(server, index):
    server.add("my-app", "1.0", day="2024-05-06", yanked="a reason", requires_python=">=3.9")
    (file,) = index.list_files("my-app")
    assert file.url == f"{server.url}/files/my_app-1.0-py3-none-any.whl"
    assert (file.uploaded, file.requires_python) == (datetime.date(2024, 5, 6), ">=3.9")
    assert (file.yanked, file.size) == (True, server.listings["my-app"][0]["size"])
    assert index.list_files("my-app") == [file]
    assert server.requests == ["/my-app/"]


def test_a_page_of_links_is_read_and_foreign_files_are_passed_over(server, index):
    server.files["/app/"] = b"""
        <a href="../f/app-1.0.tar.gz#sha256=abc" data-requires-python="&gt;=3.9">x</a>
        <a href="app-2.0%2Bcpu-py3-none-any.whl" data-yanked>x</a>
        <a href="app-1.0.exe">x</a> <a href="other-1.0-py3-none-any.whl">x</a>"""
    source, wheel = index.list_files("app")
    assert (source.url, source.sha256) == (f"{server.url}/f/app-1.0.tar.gz", "abc")
    assert (source.requires_python, source.tags, source.yanked) == (">=3.9", frozenset(), False)
    assert (str(wheel.version), wheel.yanked) == ("2.0+cpu", True)


def test_an_unknown_package_has_no_files(index):
    assert index.list_files("absent") == []


@pytest.mark.parametrize("listing", [None, [{"url": "x"}], [{"filename": "x"}], ["x"]])
def test_json_of_another_shape_is_an_error(server, index, listing):
    server.listings["app"] = listing
    with pytest.raises(UnavailableError, match="does not answer like a package index"):
        index.list_files("app")


@pytest.mark.parametrize(("first_index", "expected"), [(False, "2.0 1.0 3.0"), (True, "2.0 3.0")])
def test_extra_indexes_and_folders_add_to_the_index(server, tmp_path, first_index, expected):
    server.add("app", "1.0")
    write_wheel(tmp_path, "app", "3.0")
    with RangedIndex() as extra:
        extra.add("app", "2.0")
        sources = Sources(server.url, (extra.url,), (tmp_path.as_uri(),), first_index=first_index)
        assert [
            str(file.version) for file in PackageIndexes(sources).list_files("app")
        ] == expected.split()


def test_metadata_is_read_without_the_rest_of_the_wheel(server, index):
    members = {"app/big": random.Random(0).randbytes(2_000_000)}
    server.add("app", "1.0", requires=["helper>=2"], members=members)
    with index.open_wheel(*index.list_files("app")) as archive:
        assert "Requires-Dist: helper>=2" in read_wheel_metadata(archive)
    assert index.http.bytes_received < 100_000


def test_a_wheel_with_a_damaged_member_is_named(server, index):
    server.add("app", "1.0")
    ((path, content),) = server.files.items()
    start = content.index(b"METADATA") + len("METADATA")
    server.files[path] = content[:start] + b"\xff" * 8 + content[start + 8 :]
    damaged = pytest.raises(UnavailableError, match=r"app-1\.0-py3-none-any\.whl is damaged")
    with damaged, index.open_wheel(*index.list_files("app")) as archive:
        read_wheel_metadata(archive)
