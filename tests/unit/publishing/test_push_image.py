"""Only a tag that names a registry is pushed."""

import pytest

from envbuild.publishing.push_image import select_registry_tags


@pytest.mark.parametrize("tags", [(), ("app:1.2",), ("team/app", "localhost/app")])
def test_a_push_needs_a_registry(cli, blank_machine, tags):
    reply = cli("make", "cupy", "--push", *(f"--tag={tag}" for tag in tags))
    assert (reply.code, "names a registry" in reply.err) == (2, True)
    assert not list(blank_machine.glob("envbuild/data/tools/*"))


def test_each_tag_with_a_registry_is_pushed_once():
    tags = ["a.example/app", "app:1.2", "team/app", "localhost:5000/app", "a.example/app"]
    assert select_registry_tags(tags) == ["a.example/app", "localhost:5000/app"]
