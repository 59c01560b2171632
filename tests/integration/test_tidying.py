"""``images`` and ``prune``. ``conftest.py`` puts these last, since they empty the engine."""

import pytest
from docker import APIClient

from tests.support.marks import embedded_is_large, large
from tests.support.wheels import write_wheel


def refs(user):
    return {entry["ref"] for entry in user.json("images")}


@large
def test_prune_removes_what_an_upgrade_replaced(user, small, image, index):
    name = f"ebtest-aging-{user.env['ENVBUILD_ENGINE']}"
    index.add(name, "1.0")
    old = user.json("make", *small, name)["image"]["ref"]
    index.add(name, "2.0")
    new = user.json("make", *small, name, "--upgrade")["image"]["ref"]
    assert old in user.json("prune")["removed"]
    assert {image, new, old} & refs(user) == {image, new}


@pytest.mark.parametrize("user", ["docker"], indirect=True)
@large
def test_prune_takes_only_an_images_own_layers_out_of_the_cache(user, image, small, tmp_path):
    """``image`` holds the lower layers, which else would go, with every step above them."""

    def cached():
        with APIClient(user.env["DOCKER_HOST"]) as api:
            steps = api.df()["BuildCache"]
        return {step["ID"] for step in steps if "/opt/envbuild-layer" in step["Description"]}

    def make(name):
        return user.json("make", *small, write_wheel(tmp_path, name, "1.0"))["image"]["ref"]

    # This leaves a step that no image has, as a source's build does.
    user.engine("rmi", make("ebtest-idle"))
    before = cached()
    pruned = make("ebtest-pruned")
    assert cached() > before
    user("prune", pruned)
    assert cached() == before


@embedded_is_large
def test_prune_all_leaves_the_images_of_others(user, image):
    user.engine("run", "--name=derived", "--network=none", image, "touch", "/mine")
    user.engine("commit", "derived", "mine:1")
    user.engine("rm", "derived")
    assert not any("mine" in ref for ref in refs(user))
    user("prune", "mine:1", code=2)
    user("prune", "--all")
    assert user.python("mine:1", "import ebtest_words; print(open('/mine').name)") == "/mine"
    user.engine("rmi", "mine:1")
    user("prune", "--all")
    assert refs(user) == set()
    assert "envbuild" not in user.engine("images")
