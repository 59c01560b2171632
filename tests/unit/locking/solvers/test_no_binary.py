"""``--no-binary`` builds a package from its sdist, although it has a wheel."""

from pathlib import Path

import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError
from tests.support.offline import add_source, versions
from tests.support.projects import package, write_sdist
from tests.support.wheels import Index


@pytest.fixture
def shelf(shelf):
    shelf.add("wheel", "1.0")
    return shelf


def test_the_newest_release_with_an_sdist_is_built(shelf):
    shelf.add("app", "1.0", requires=["fast"])
    for version in ("1.0", "2.0"):
        shelf.add("fast", version)
    add_source(shelf, "fast", "1.0")
    lock = shelf.lock("app", python="3.12", no_binary=["Fast"])
    assert [entry.file for entry in lock.sdists] == ["fast-1.0.tar.gz"]
    assert "fast" not in versions(lock)
    assert not lock.notes
    assert not (shelf.folder / "ran").exists()


def test_the_requirements_are_the_sdists_and_not_the_wheels(shelf, tmp_path):
    with Index(tmp_path / "index") as index:
        index.add("fast", "1.0", requires=["numpy==0.1"])
        files = package("fast", install_requires=["numpy"])
        write_sdist(index.folder / "fast", "fast", "1.0", files)
        sources = shelf.sources(index_url=index.url, no_index=False)
        lock = shelf.lock("fast", python="3.12", no_binary=["fast"], sources=sources)
    assert versions(lock)["numpy"] == "1.0"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("wheel", "No release of wheel that meets the requirements has an sdist"),
        ("torch", "torch cannot be built from source"),
        ("compiled", "compiled cannot be compiled, because the framework needs it"),
        (":all:", "takes the name of a package"),
    ],
)
def test_what_cannot_be_built_is_refused(shelf, name, said):
    shelf.add("torch", "2.7.1", requires=["compiled"])
    shelf.add("compiled", "1.0", tag="cp312-cp312-manylinux_2_17_x86_64")
    add_source(shelf, "compiled", "1.0")
    with pytest.raises(BadInputError, match=said):
        shelf.lock("torch==2.7.1", "wheel", python="3.12", no_binary=[name])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.txt", "--no-binary c\n--no-binary :none:\n--no-binary=a,b\na"),
        ("r.txt", "a --no-binary a\n--no-binary b"),
        ("p.toml", '[project]\ndependencies = []\n[tool.uv]\nno-binary-package = ["a", "b"]'),
        ("p.toml", '[project]\ndependencies = []\n[tool.uv.pip]\nno-binary = ["a", "b"]'),
    ],
)
def test_files_name_the_packages_too(name, text):
    Path(name).write_text(text)
    assert read_requirements_files([Path(name)], matrix=load_matrix()).no_binary == ["a", "b"]
