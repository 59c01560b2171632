"""The releases between two."""

import pytest
from packaging.version import Version

from envbuild.locking.update.release_range import releases_between
from envbuild.matrix.tables import load_matrix
from envbuild.util.errors import BadInputError


@pytest.fixture
def between(shelf, sample_lock):
    def listed(name, low, high, sources=None):
        ends = Version(low), Version(high)
        found = releases_between(
            name, sample_lock, *ends, sources or shelf.sources(), load_matrix()
        )
        return [(str(release), obstacle) for release, obstacle in found]

    return listed


def test_a_listing_gives_the_releases_and_their_obstacles(shelf, between, sample_lock, tmp_path):
    files = {
        "0.9-py3-none-any": "",
        "1.0rc1-py3-none-any": "",
        "1.10-py3-none-any": "data-yanked",
        "1.1-py3-none-any": "data-yanked",
        "1.2b1-py3-none-any": "",
        "1.2-cp27-cp27mu-manylinux1_x86_64": "",
        "1.3-py3-none-any": 'data-requires-python="&gt;=4"',
        "1.4-py3-none-any": "",
    }
    page = tmp_path / "links.html"
    page.write_text("".join(f'<a href="my_app-{f}.whl" {more}>.</a>' for f, more in files.items()))
    assert between("My.App", "1.0rc1", "1.10", shelf.sources(find_links=(page.as_uri(),))) == [
        ("1.0rc1", None),
        ("1.2", f"no wheel for Python {sample_lock.stack.python}"),
        ("1.3", "needs Python >=4"),
        ("1.4", None),
        ("1.10", None),
    ]


def test_a_frameworks_releases_are_the_matrixs(between):
    assert between("pytorch", "2.16", "2.16") == [("2.16.0", None)]
    old = [(release, "no wheel for Python 3.15") for release in ("2.6.0", "2.7.0", "2.7.1")]
    assert between("torch", "2.6", "2.7.1") == old


def test_an_unknown_package_is_bad_input(between):
    with pytest.raises(BadInputError, match="No index has absent"):
        between("absent", "1", "2")
