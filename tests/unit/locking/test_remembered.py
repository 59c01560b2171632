"""When a request's earlier lock is used again, updated, or replaced."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest

from envbuild import pipeline
from envbuild.compat import drivers
from envbuild.compat import matrix as matrix_module
from envbuild.compat.request import Request
from envbuild.compat.target import Target
from envbuild.image.folder import write_context
from envbuild.image.render import render
from envbuild.locking.lockfile import read_lock
from envbuild.progress import Progress
from envbuild.resources import data_path
from envbuild.sources.settings import Sources
from tests.support.offline import versions
from tests.support.projects import package, write_folder


class Notes(Progress):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


@pytest.fixture
def locked(shelf):
    def lock_request(*requirements, gpu=None, driver=None, notes=None, **pins):
        request = Request.parse(requirements, **pins)
        target = Target.parse([gpu] if gpu else [], driver)
        return pipeline.locked(request, target, shelf.sources(), None, progress=notes or Notes())

    shelf.add("wheel", "1.0")
    return lock_request


@pytest.fixture
def correct_matrix(tmp_path, monkeypatch):
    """A function that rewrites part of a file in a copy of the matrix, which is then in use."""
    folder = shutil.copytree(data_path("matrices"), tmp_path / "matrices")

    def reload():
        matrix_module.shipped.cache_clear()
        matrix_module.reload()
        drivers.support.cache_clear()

    def correct(name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (folder / name).read_text())
        assert count
        (folder / name).write_text(text)
        monkeypatch.setattr(matrix_module, "data_path", lambda _: folder)
        reload()

    yield correct
    monkeypatch.undo()
    reload()


@pytest.fixture
def torches(shelf):
    for release in ("2.6.0", "2.7.1"):
        shelf.add("torch", release)
    shelf.add("torchvision", "0.22.1")
    shelf.add("torchvision", "0.21.0")
    shelf.add("numpy", "2.0")
    return "torch>=2.6,<=2.7.1,!=2.7.0"


TORCH = "frameworks/torch.toml"
# Matches in each row of torch 2.7.1, up to the field that follows.
ROW = r'(?s)(version = "2\.7\.1"\n.*?)'


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "reason", "expected"),
    [
        (
            TORCH,
            r'(?s)\[\[builds]]\nversion = "2\.7\.1"\n.*?\n\n',
            "",
            "no longer has torch 2.7.1",
            {"torch": "2.6.0"},
        ),
        (TORCH, ROW + "source =", r'\1caps = ["numpy<2"]\nsource =', "numpy<2", {"numpy": "1.0"}),
        (
            TORCH,
            ROW + 'kernels = "[^"]*"',
            r'\1kernels = "sm_80"',
            "no kernels for the Tesla T4",
            {"torch": "2.6.0"},
        ),
        (
            TORCH,
            ROW + r"python = \[[^]]*]",
            r'\1python = ["3.9", "3.11"]',
            "not for Python 3.13",
            {"python": "3.11"},
        ),
        (
            TORCH,
            ROW + r"torchvision = \[[^]]*]",
            r'\1torchvision = ["0.21.0"]',
            "does not go with torchvision 0.22.1",
            {"torchvision": "0.21.0"},
        ),
        (
            TORCH,
            r'requires = \["numpy",',
            'requires = ["wheel", "numpy",',
            "needs wheel",
            {"wheel": "1.0"},
        ),
        ("python.csv", r"(?m)^3\.13,.*\n", "", "no longer has Python 3.13", {"python": "3.12"}),
        (
            "cuda.csv",
            r"(?m)^(12\.6,.*)525\.60\.13,527\.41",
            r"\g<1>560.28.03,560.76",
            "Driver 550 is too old",
            {"torch": "2.6.0"},
        ),
    ],
    ids=["build", "cap", "kernels", "pythons", "companion", "requires", "python", "driver"],
)
def test_a_correction_to_the_matrix_replaces_a_lock_that_it_rules_out(
    locked, torches, correct_matrix, file, pattern, replacement, reason, expected
):
    wanted, target = (torches, "torchvision"), {"gpu": "T4", "driver": "550"}
    assert locked(*wanted, **target).lock.stack.frameworks == {"torch": "2.7.1"}
    correct_matrix(file, pattern, replacement)
    notes = Notes()
    lock = locked(*wanted, **target, notes=notes).lock
    assert (versions(lock) | {"python": lock.stack.python}).items() >= expected.items()
    assert reason in notes.texts[0]
    assert locked(*wanted, **target, notes=notes).lock == lock
    assert "earlier lock; --upgrade" in notes.texts[-1]


def test_a_correction_to_another_build_moves_nothing(locked, torches, correct_matrix, shelf):
    first = locked(torches).lock
    shelf.add("numpy", "2.1")
    correct_matrix(TORCH, r'version = "2\.6\.0"\n', r'\g<0>min_capability = "9.0"\n')
    assert locked(torches).lock == first


def test_a_lock_that_the_first_release_remembered_is_not_used_but_still_opens(
    sample_lock, shelf, monkeypatch, blank_machine
):
    # With the sources below, the first release kept the lock for numpy under this name.
    earlier = blank_machine / "envbuild/data/locks/16c3b37467ad0a72.lock"
    earlier.parent.mkdir(parents=True)
    earlier.write_bytes(sample_lock.dumps())
    monkeypatch.setattr(Sources, "python_urls", [])
    found = pipeline.locked(Request.parse(["numpy"]), Target(), shelf.sources(), None)
    assert versions(found.lock) == {"numpy": "1.0", "pip": "1.0"}
    assert read_lock(earlier) == sample_lock


def rendered_files(found, name="app"):
    write_context(render(found.lock), Path("../context"), found.sources)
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
