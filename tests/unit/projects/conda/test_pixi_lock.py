"""Locks that the real pixi writes, for a channel in a folder."""

import re

import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError
from tests.support.conda_archives import write_conda_package
from tests.support.pixi import install_for_run, pixi_lock


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """The lock's text, and the channel's URL and records."""
    folder = tmp_path_factory.mktemp("pixi")
    channel = folder / "lab"
    needs = {"app": ["library >=1"], "library": [], "extra": []}
    records = {
        name: write_conda_package(channel, name, "1.0", {}, depends=depends)
        for name, depends in needs.items()
    }
    (folder / "pixi.toml").write_text(f"""
        [workspace]
        channels = ["{channel.as_uri()}"]
        platforms = ["linux-64"]
        [dependencies]
        app = "*"
        [feature.more.dependencies]
        extra = "*"
        [environments]
        more = ["more"]
    """)
    lock = pixi_lock(install_for_run("pixi", tmp_path_factory), folder, folder / "cache")
    return lock.read_text(), channel, records


def read(folder, content, selected=""):
    (folder / "pixi.lock").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_requirements_files([folder / f"pixi.lock{selected}"], matrix=load_matrix())


def test_every_package_is_pinned_and_only_the_roots_are_requested(locked, tmp_path):
    text, _, records = locked
    files = read(tmp_path, text)
    assert files.conda == ["app"]
    assert sorted(pin.rpartition("/")[2] for pin in files.conda_pins) == [
        f'lab::{name}[version="==1.0",build="0",sha256="{records[name]["sha256"]}"]'
        for name in ("app", "library")
    ]
    assert len(files.channels) == 1
    assert read(tmp_path, text, "[more]").conda == ["app", "extra"]
    saved_on_windows = text.replace("\n", "\r\n").encode("utf-16")
    assert read(tmp_path, saved_on_windows).conda_pins == files.conda_pins


def merged_by_hand(text):
    """Both sides' versions of a package were kept."""
    return re.sub(
        r"(?m)^ *- conda: \S+library-1.0.*\n(  \w+: .*\n)*",
        lambda entry: entry[0] + entry[0].replace("library-1.0", "library-2.0"),
        text,
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "no format version"),
        (lambda text: text[: text.rindex("- conda:")], "not a valid lock"),
        (lambda text: re.sub(r"^version: \d+", "version: 99", text), "lock format 99"),
        (lambda text: text.replace("\npackages:", "\n<<<<<<< HEAD\npackages:"), "merge conflict"),
        (merged_by_hand, "library twice"),
        (lambda text: text.replace("linux-64", "osx-64"), "no packages for linux-64"),
        (lambda text: text + "a: " + "[" * 10**6, "nested too deeply"),
        (lambda text: text + "a: &a [x]\nb: [*a, *a]\n", "anchor"),
        (lambda text: text + "#" * 2**25, "limit of 32 MiB"),
    ],
)
def test_a_broken_lock_is_named_with_its_cause(locked, tmp_path, damage, message):
    with pytest.raises(BadInputError, match=f"pixi.lock.*{message}"):
        read(tmp_path, damage(locked[0]))
