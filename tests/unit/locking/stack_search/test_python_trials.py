"""Skipping a Python must not skip the one that gives the newest releases."""

import pytest

from tests.support.offline import versions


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
