"""The steps of a session that need no engine. tests/integration covers the others."""

from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import Session


def test_resolving_takes_a_vendors_build_only_if_the_indexes_allow_it():
    matrix = load_matrix()
    request = Request.parse(["torch==2.7.1"])
    target = Target.parse(["RTX 5090"], matrix=matrix)
    assert Session(matrix, Sources()).resolve(request, target).stack.cuda == "12.8"
    assert not Session(matrix, Sources(mirrors_only=True)).resolve(request, target).compatible
