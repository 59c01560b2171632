"""A framework's extras reach the lock, and a plugin for other hardware does not."""

import pytest

from envbuild.util.errors import BadInputError
from tests.support.offline import versions


def test_a_companions_extra_is_locked(shelf):
    shelf.add("torch", "2.7.1")
    shelf.add("gdown", "1.0")
    shelf.add("torchvision", "0.22.1", requires=["gdown; extra == 'gdown'"])
    assert "gdown" in versions(shelf.lock("torch==2.7.1", "torchvision[gdown]"))


def test_an_extra_that_the_framework_lacks_is_refused(shelf):
    shelf.add("torch", "2.7.1")
    with pytest.raises(BadInputError, match=r"torch 2\.7\.1 has no extra named op-tree"):
        shelf.lock("torch[op_tree]==2.7.1")


def test_a_dependency_for_other_hardware_is_refused_with_the_way_out(shelf):
    shelf.add("libtpu", "1.0")
    shelf.add("trainer", "1.0", requires=["libtpu"])
    with pytest.raises(BadInputError, match="libtpu, and that is for Google TPUs") as refusal:
        shelf.lock("trainer")
    override = refusal.value.hint.split("'")[1]
    assert "libtpu" not in versions(shelf.lock("trainer", overrides=[override]))


def test_an_extra_that_the_framework_declares_may_have_no_requirements(shelf):
    # The helper has no argument for extras, so the field is appended to Requires-Python.
    shelf.add("torch", "2.7.1", python=">=3\nProvides-Extra: op_tree")
    assert versions(shelf.lock("torch[op-tree]==2.7.1"))["torch"] == "2.7.1"
