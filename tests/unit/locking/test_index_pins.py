"""The order in which a project's own indexes are searched."""

from pathlib import Path

import pytest

from envbuild.indexes.settings import Sources
from envbuild.locking.index_pins import with_project_indexes
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import Session
from envbuild.projects.requirements_files import read_requirements_files


@pytest.mark.parametrize(
    ("priorities", "order"),
    [(["primary", "primary"], "ab"), (["supplemental", "primary", "primary"], "bca")],
)
def test_poetrys_sources_are_searched_in_its_order(priorities, order):
    text = "[tool.poetry.dependencies]\napp = '*'\n"
    for name, priority in zip("abc", priorities, strict=False):
        text += f"[[tool.poetry.source]]\nname = '{name}'\npriority = '{priority}'\n"
        text += f"url = 'https://{name}.example'\n"
    Path("pyproject.toml").write_text(text)
    files = read_requirements_files([Path("pyproject.toml")], matrix=load_matrix())
    sources = with_project_indexes(Sources(), files.indexes, Request(), load_matrix())
    searched = [url.rstrip("/") for url in (*sources.extra_index_urls, sources.index_url)]
    assert (searched, sources.first_index) == ([f"https://{n}.example" for n in order], True)


def test_a_lock_is_remembered_for_one_way_of_searching(shelf):
    request = Request.parse(["numpy"], python="3.12")
    ways = (shelf.sources(first_index=first) for first in (False, True))
    best, first = (Session(load_matrix(), sources).lock(request, Target()).path for sources in ways)
    assert best != first


def test_a_lock_without_a_package_that_an_override_leaves_out_is_reused(shelf):
    shelf.add("torch", "2.7.1")
    request = Request.parse(["torch==2.7.1"], overrides=['numpy; sys_platform=="never"'])
    first = Session(load_matrix(), shelf.sources()).lock(request, Target()).lock
    shelf.add("setuptools", "2.0")
    assert Session(load_matrix(), shelf.sources()).lock(request, Target()).lock == first
