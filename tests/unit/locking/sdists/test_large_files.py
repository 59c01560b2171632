"""A large local file is streamed, and its archive keeps the hash that stored locks have."""

import os
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from envbuild.image.context_folder import write_context
from envbuild.image.render_context import render
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import Session
from tests.support import projects
from tests.support.projects import commit, package, write_folder

SIZE = 40_000_000


@pytest.fixture
def shelf(shelf, blank_machine):
    shelf.add("wheel", "1.0")
    (blank_machine / "bin/git").symlink_to(projects.GIT)
    return shelf


@pytest.mark.parametrize(
    "requirement", ["./app", "-e ./app", "./app.tar", "git+file://{folder}/app"]
)
def test_a_large_file_is_never_held_in_memory(shelf, requirement):
    folder = write_folder(Path("app"), package("app") | {"app/weights.txt": ""})
    os.truncate(folder / "app/weights.txt", SIZE)
    if requirement.endswith(".tar"):
        with tarfile.open("app.tar", "w") as archive:
            archive.add(folder)
    if requirement.startswith("git"):
        commit(folder, {})
    request = Request.parse([requirement.format(folder=Path.cwd())], python="3.12")
    tracemalloc.start()
    try:
        found = Session(load_matrix(), shelf.sources()).lock(request, Target())
        write_context(render(found.lock, matrix=load_matrix()), Path("context"), found.indexes)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert Path("context/layers/built/app-1.0.tar").stat().st_size > SIZE
    assert peak < SIZE / 2


@pytest.mark.parametrize("requirement", ["./app", "git+file://{folder}/app"])
def test_the_same_files_keep_their_hash(shelf, requirement):
    folder = write_folder(Path("app"), package("app") | {"run.sh": "true\n", "x" * 120: "long"})
    (folder / "run.sh").chmod(0o755)
    (folder / "link").symlink_to("run.sh")
    commit(folder, {})
    [file] = shelf.lock(requirement.format(folder=Path.cwd()), python="3.12").sdists
    assert file.sha256 == "a754ddab5ddedb6b42834340e901a7283399e26255cc25cd116fa2373ed016c3"
