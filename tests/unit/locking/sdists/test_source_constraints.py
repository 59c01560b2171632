"""A package of the index cannot bring in a namesake of a workspace member."""

import shlex
from pathlib import Path

import pytest

from envbuild.model.lock import read_lock
from tests.support.projects import write_folder


@pytest.mark.parametrize("way", [("-r", "pyproject.toml"), (".",)], ids=["file", "folder"])
def test_a_member_that_only_an_index_package_requires(cli, shelf, tmp_path, way):
    shelf.add("plugin", "1.0", requires=["core"])
    shelf.add("core", "9.0")
    shelf.add("wheel", "1.0")
    files = {
        "pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["plugin"]\n'
        '[tool.uv.workspace]\nmembers = ["core"]',
        "core/pyproject.toml": '[project]\nname = "core"\nversion = "1.0"',
    }
    write_folder(Path.cwd(), files)
    render = ("render", *way, "-o", tmp_path / "out")
    refusal = cli(*render)
    assert refusal.code == 2
    added = shlex.split(refusal.err.partition("Add them to the requirements:")[2])
    assert cli(*render, *added).code == 0
    locked = read_lock(tmp_path / "out/envbuild.lock").distributions
    assert [file.version for file in locked if file.name == "core"] == ["1.0"]
