"""A path reaches the engine as it is, whatever characters it holds."""

import os
import sys
from dataclasses import replace

import pytest

from tests.support.marks import large

ODD_NAME = "a,ro:b \"c'\nd"
READ_THROUGH_THE_API = """
import sys
from pathlib import Path
from envbuild import find_engine
from envbuild.engines.container_job import ContainerJob
with find_engine() as engine:
    for folder in sys.argv[2:]:
        job = ContainerJob(sys.argv[1], ["cat", "/work/name"], 60, folder=Path(folder))
        print(engine.run_for_tail(job)[1])
"""


def folder_named(parent, name):
    """A folder with a file that tells which one it is."""
    (parent / name).mkdir()
    (parent / name / "name").write_text(ascii(name))
    return parent / name


def test_a_check_gets_its_own_folder_and_not_a_sibling(user, image, tmp_path):
    names = ["Smith,ro", ODD_NAME, os.fsdecode(b"caf\xe9")]
    folder_named(tmp_path, "Smith")
    folders = [folder_named(tmp_path, name) for name in names]
    seen = user.run(sys.executable, "-c", READ_THROUGH_THE_API, image, *folders).stdout
    assert seen.splitlines() == [ascii(name) for name in names]


def test_run_mounts_the_folder_and_a_volume_within_it(user, image, tmp_path):
    folder = folder_named(tmp_path, f"{ODD_NAME}\r\n")
    folder_named(folder, "data")
    command = ("run", "-v", "./data:/in:ro", image, "--", "cat", "name", "/in/name")
    assert replace(user, folder=folder)(*command).stdout == ascii(folder.name) + "'data'"


@large
@pytest.mark.parametrize("user", ["docker"], indirect=True)
def test_a_build_gets_its_secrets_from_such_a_home(user, image, small, index, tmp_path):
    index.add("ebtest-odd-home", "1.0")
    user = user.with_env(ENVBUILD_HOME=str(tmp_path / ODD_NAME))
    certificate = user.json("make", *small, "ebtest-odd-home")
    assert certificate["status"] == "passed"
    user("prune", certificate["image"]["ref"])
