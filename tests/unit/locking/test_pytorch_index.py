"""Locking with PyTorch's own index, against a copy of its layout on loopback.

That index has a folder for each CUDA variant, states no dates, holds a few releases of some other
packages, and answers 403 for a package that it lacks.
"""

import re

import pytest

from envbuild.indexes import python_index as index_module
from tests.support.offline import versions
from tests.support.ranged import RangedIndex
from tests.support.wheels import Handler, Index


class ObjectStorage(Handler):
    def send_error(self, code, *details):
        super().send_error(403 if code == 404 else code)


@pytest.fixture
def pytorch(tmp_path):
    with Index(tmp_path / "pytorch") as found:
        found.RequestHandlerClass = lambda *given: ObjectStorage(*given, directory=found.folder)
        found.add("torch", "2.8.0+cu126", under="whl/cu126", requires=["pytorch-triton==3.4"])
        found.add("pytorch-triton", "3.4", under="whl/cu126")
        for name in ("xformers", "torchtext", "torchao", "numpy"):
            found.add(name, "0.1", under="whl/cu126")
        yield found


@pytest.fixture
def default():
    with RangedIndex() as found:
        for name in ("pip", "numpy", "setuptools", "xformers", "torchtext", "torchao"):
            found.add(name, "1.0", day="2020-01-01")
        found.add("torch", "2.8.0", day="2025-08-06")
        yield found


@pytest.fixture(params=["mirror", "own index", "first index"])
def sources(request, shelf, pytorch, default, tmp_path, monkeypatch):
    settings = {"index_url": default.url, "no_index": False, "find_links": ()}
    if request.param == "own index":
        return own_index(shelf, settings, pytorch, monkeypatch)
    if request.param == "first index":
        (tmp_path / "private").mkdir()
        settings |= {"extra_index_urls": ((tmp_path / "private").as_uri(),), "first_index": True}
    return shelf.sources(torch_index=f"{pytorch.url}/whl", **settings)


def own_index(shelf, settings, pytorch, monkeypatch):
    """With no mirror named, only the address that uv gives for the index is replaced."""
    run = index_module.run_captured

    def answer_with_the_copy(command, env):
        result = run(command, env)
        result.stderr = re.sub(r"https://[^/]+/whl/", f"{pytorch.url}/whl/", result.stderr)
        return result

    monkeypatch.setattr(index_module, "run_captured", answer_with_the_copy)
    return shelf.sources(mirrors_only=False, **settings)


def test_the_default_indexs_packages_are_not_hidden(shelf, sources):
    others = ("xformers", "torchtext", "torchao", "numpy")
    lock = shelf.lock("torch==2.8.0", *others, cuda="12.6", python="3.12", sources=sources)
    assert versions(lock)["torch"] == "2.8.0+cu126"
    assert [versions(lock)[name] for name in others] == ["1.0"] * 4


def test_as_of_keeps_the_triton_that_has_no_date(shelf, sources):
    pins = {"cuda": "12.6", "python": "3.12", "as_of": "2025-08-07"}
    found = versions(shelf.lock("torch", "xformers", sources=sources, **pins))
    assert (found["torch"], found["pytorch-triton"]) == ("2.8.0+cu126", "3.4")


def test_as_of_keeps_the_triton_that_was_uploaded_again_later(shelf, default):
    default.add("torch", "1.13.1", day="2022-12-15")
    default.add("torch", "2.0.0", day="2023-03-15", requires=["triton==2.0.0", "sympy"])
    default.add("triton", "2.0.0", day="2023-03-20")
    default.add("sympy", "1.11", day="2022-08-01")
    default.add("sympy", "1.12", day="2023-05-01")
    sources = shelf.sources(index_url=default.url, no_index=False, find_links=())
    found = versions(shelf.lock("torch", "xformers", as_of="2023-03-16", sources=sources))
    assert (found["torch"], found["triton"], found["sympy"]) == ("2.0.0", "2.0.0", "1.11")
