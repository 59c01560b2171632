"""When a request's earlier lock is used again, updated, or replaced."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest
from msgspec import structs

from envbuild.image.context_folder import write_context
from envbuild.image.render_context import render
from envbuild.indexes.settings import Sources
from envbuild.locking import lock_cache
from envbuild.matrix.tables import Matrix, load_matrix
from envbuild.model.lock import read_lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import Session
from envbuild.util.progress import Progress
from envbuild.util.resources import data_path
from tests.support.offline import versions
from tests.support.projects import package, write_folder


class Notes(Progress):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


@pytest.fixture
def locked(shelf):
    def lock_request(*requirements, notes=None, matrix=None):
        request, target = Request.parse(requirements, python="3.12"), Target()
        session = Session(matrix or load_matrix(), shelf.sources(), progress=notes or Notes())
        return session.lock(request, target)

    shelf.add("wheel", "1.0")
    return lock_request


@pytest.fixture
def correct_matrix(tmp_path):
    """A function that rewrites part of a file in a copy of the matrix, and returns the copy."""
    folder = shutil.copytree(data_path("matrices"), tmp_path / "matrices")

    def correct(name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (folder / name).read_text())
        assert count
        (folder / name).write_text(text)
        return Matrix(folder)

    return correct


TORCH = "frameworks/torch.toml"
# Matches in each row of torch 2.7.1, up to the field that follows.
ROW = r'(?s)(version = "2\.7\.1"\n.*?)'
WHOLE_ROW = r'(?s)\[\[builds]]\nversion = "2\.7\.1"\n.*?\n\n'


def test_only_a_correction_that_rules_a_lock_out_replaces_it(locked, correct_matrix, shelf):
    for release in ("2.6.0", "2.7.1"):
        shelf.add("torch", release)
    shelf.add("numpy", "2.0")
    wanted, notes = "torch>=2.6,<=2.7.1,!=2.7.0", Notes()
    first = locked(wanted).lock
    assert (versions(first)["torch"], versions(first)["numpy"]) == ("2.7.1", "2.0")
    shelf.add("numpy", "2.1")
    unrelated = correct_matrix(TORCH, r'version = "2\.5\.1"\n', r'\g<0>min_capability = "9.0"\n')
    assert locked(wanted, matrix=unrelated).lock == first
    without_row = correct_matrix(TORCH, WHOLE_ROW, "")
    second = locked(wanted, notes=notes, matrix=without_row).lock
    assert second.stack.frameworks == {"torch": "2.6.0"}
    assert "The matrix no longer has torch 2.7.1" in notes.texts[0]
    assert locked(wanted, notes=notes, matrix=without_row).lock == second
    assert "earlier lock; --upgrade" in notes.texts[-1]


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "reason"),
    [
        (TORCH, ROW + "source =", r'\1caps = ["numpy<2"]\nsource =', "needs numpy<2"),
        (TORCH, ROW + 'kernels = "[^"]*"', r'\1kernels = "sm_80"', "no kernels for the Tesla T4"),
        (TORCH, ROW + r"python = \[.*?]", r'\1python = ["3.9", "3.11"]', "not for Python 3.13"),
        (TORCH, ROW + r'"0\.22\.1"', r'\1"0.21.0"', "not compatible with torchvision 0.22.1"),
        (TORCH, r'requires = \["numpy",', r'\g<0> "absent",', "needs absent"),
        ("python.csv", r"(?m)^3\.13,.*\n", "", "no longer has Python 3.13"),
        ("cuda.csv", r"525\.60\.13,527\.41", "560.28.03,560.76", "Driver 550 is too old"),
    ],
    ids=["cap", "kernels", "pythons", "companion", "requires", "python", "driver"],
)
def test_each_kind_of_correction_is_noticed(
    correct_matrix, request, tmp_path, file, pattern, replacement, reason
):
    sample = read_lock(request.config.rootpath / "tests/samples/lock-1-sources.json")
    vision = structs.replace(sample.wheels[0], name="torchvision", version="0.22.1")
    lock = structs.replace(sample, wheels=(*sample.wheels, vision), sdists=())
    (path := tmp_path / "remembered.lock").write_bytes(lock.dumps())
    notes = Notes()
    arguments = (
        Request.parse(["torch"]),
        Target.parse(["T4"], "550", matrix=load_matrix()),
        Sources(),
        [],
        notes,
    )
    assert lock_cache.load_cached_lock(path, *arguments, load_matrix()).wheels == lock.wheels
    corrected = correct_matrix(file, pattern, replacement)
    assert lock_cache.load_cached_lock(path, *arguments, corrected) is None
    assert reason in notes.texts[-1]


def test_a_lock_that_the_first_release_remembered_is_not_used_but_still_opens(
    sample_lock, shelf, monkeypatch, blank_machine
):
    # With the sources below, the first release kept the lock for numpy under this name.
    earlier = blank_machine / "envbuild/data/locks/16c3b37467ad0a72.lock"
    earlier.parent.mkdir(parents=True)
    earlier.write_bytes(sample_lock.dumps())
    monkeypatch.setattr(Sources, "python_urls", [])
    found = Session(load_matrix(), shelf.sources()).lock(Request.parse(["numpy"]), Target())
    assert versions(found.lock) == {"numpy": "1.0", "pip": "1.0"}
    assert read_lock(earlier) == sample_lock


def rendered_files(found, name="app"):
    write_context(render(found.lock, matrix=load_matrix()), Path("../context"), found.indexes)
    with tarfile.open(f"../context/layers/built/{name}-1.0.tar") as archive:
        return {m.name.removeprefix("source/"): archive.extractfile(m).read() for m in archive}


@pytest.mark.parametrize("requirement", ["-e .", "."])
def test_an_edit_reaches_the_context_and_moves_no_version(locked, shelf, requirement):
    shelf.add("plot", "1.0")
    files = package("app", code="KEY = 'hunter2'", install_requires=["plot"])
    write_folder(Path(), files | {"app/gone.py": "", "app/data.json": "1"})
    first = locked(requirement)
    assert b"hunter2" in rendered_files(first)["app/__init__.py"]
    shelf.add("plot", "2.0")
    shelf.add("setuptools", "2.0")
    Path("app/gone.py").unlink()
    write_folder(Path(), {"app/__init__.py": "KEY = None", "app/data.json": "2"})
    second = locked(requirement)
    assert rendered_files(second) == {
        "setup.py": files["setup.py"].encode(),
        "app/__init__.py": b"KEY = None",
        "app/data.json": b"2",
    }
    assert (second.lock.wheels, second.lock.recipes) == (first.lock.wheels, first.lock.recipes)
    assert read_lock(second.path) == second.lock


def test_an_edit_to_a_folder_that_another_requires_reaches_the_context(locked, tmp_path):
    inner = write_folder(tmp_path / "inner", package("inner"))
    write_folder(Path(), package("app", install_requires=[f"inner @ {inner.as_uri()}"]))
    locked("-e .")
    write_folder(inner, {"inner/__init__.py": "new = True"})
    assert rendered_files(locked("-e ."), "inner")["inner/__init__.py"] == b"new = True"


def test_a_new_requirement_of_the_folder_is_locked(locked, shelf):
    shelf.add("plot", "1.0")
    write_folder(Path(), package("app"))
    locked("-e .")
    write_folder(Path(), package("app", install_requires=["plot"]))
    assert versions(locked("-e .").lock)["plot"] == "1.0"


def test_the_note_on_credentials_follows_the_folder(locked):
    write_folder(Path(), package("app"))
    assert locked("-e .").lock.notes == ()
    Path(".env").write_text("A=b")
    assert locked("-e .").lock.notes == (
        "app is built without 1 of its files, which may hold credentials.",
    )
    Path(".env").unlink()
    assert locked("-e .").lock.notes == ()
