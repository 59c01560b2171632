"""Skipping a Python must not skip the one that gives the newest releases."""

import pytest

from envbuild.locking.sdists.index_sdists import SdistReader
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError
from envbuild.util.errors import UnavailableError
from tests.support.offline import add_source, versions
from tests.support.wheels import write_wheel


def add_compiled(shelf, name, version, *minors):
    for minor in minors:
        shelf.add(name, version, tag=f"cp3{minor}-cp3{minor}-manylinux2014_x86_64")


def test_an_older_python_is_tried_for_the_latest_releases_dependency(shelf):
    shelf.add("app", "1.0")
    shelf.add("app", "2.0", requires=["dep"])
    add_compiled(shelf, "dep", "1.0", 10, 11)
    found = shelf.lock("app")
    assert (found.stack.python, versions(found)["app"]) == ("3.11", "2.0")


@pytest.mark.parametrize("names", [("aa", "bb"), ("bb", "aa")])
def test_the_order_of_packages_that_want_different_pythons_does_not_matter(shelf, names):
    for name in names:
        shelf.add(name, "1.0")
    add_compiled(shelf, "aa", "2.0", 12, 13, 14)
    add_compiled(shelf, "bb", "2.0", 10, 11)
    found = shelf.lock(*names)
    assert found.stack.python == "3.11"
    assert "aa 1.0 (not 2.0)" in " ".join(found.notes)


@pytest.fixture
def solves(monkeypatch):
    """The queries that reach a solver."""
    queries = []
    run_solver = DependencyResolver._run_solver

    def record(resolver, query):
        queries.append(query)
        return run_solver(resolver, query)

    monkeypatch.setattr(DependencyResolver, "_run_solver", record)
    return queries


def test_a_python_that_a_pin_is_too_old_for_costs_no_solve(shelf, solves):
    add_source(shelf, "imaging", "1.0", files=("setup.py", "codec.c"))
    add_compiled(shelf, "imaging", "1.0", 8)
    add_compiled(shelf, "imaging", "2.0", *range(8, 20))
    with pytest.raises(ConflictError, match=r"up to Python 3\.8, but none for Python 3\.10"):
        shelf.lock("imaging==1.0", requires_python=">=3.10")
    assert solves == []
    assert shelf.lock("imaging==1.0").stack.python == "3.8"
    assert {query.python for query in solves} <= {"3.6", "3.7", "3.8"}


def test_an_old_pin_can_be_met_by_a_url(shelf, tmp_path):
    add_source(shelf, "imaging", "1.0", files=("setup.py", "codec.c"))
    add_compiled(shelf, "imaging", "1.0", 8)
    add_compiled(shelf, "imaging", "2.0", 12)
    own = write_wheel(tmp_path, "imaging", "1.0", tag="cp312-cp312-manylinux2014_x86_64")
    found = shelf.lock("imaging==1.0", f"imaging @ {own.as_uri()}", python="3.12")
    assert versions(found)["imaging"] == "1.0"


def test_a_pins_sdist_that_cannot_be_read_does_not_stop_its_wheel(shelf, monkeypatch):
    def refuse(reader, sdist):
        raise UnavailableError(f"Cannot get {sdist.name}")

    monkeypatch.setattr(SdistReader, "read_sdist", refuse)
    add_source(shelf, "imaging", "1.0", files=("setup.py", "codec.c"))
    add_compiled(shelf, "imaging", "1.0", *range(8, 14))
    add_compiled(shelf, "imaging", "2.0", 14)
    assert shelf.lock("imaging==1.0", requires_python=">=3.12,<3.15").stack.python == "3.13"


def test_a_query_that_has_failed_is_not_solved_again(shelf, solves):
    shelf.add("app", "1.0", requires=["missing"])
    with pytest.raises(ConflictError, match="missing"):
        shelf.lock("app", overrides=["app==1.0"], python="3.12")
    assert len(set(map(repr, solves))) == len(solves) > 0
