import tarfile

import pytest

from tests.support.daemons import free_port
from tests.support.marks import large
from tests.support.user import statuses


@pytest.fixture
def published(docker, registry, tmp_path):
    """The name and id of an image that is in a real registry, and in no engine."""
    name = f"{registry}/debian:bookworm-slim"
    # Nothing runs in it, and compressing a whole Debian for the push takes ten seconds.
    with tarfile.open(tmp_path / "files.tar", "w") as archive:
        archive.add(__file__, "etc/mark")
    identity = docker.engine("import", tmp_path / "files.tar", name).strip()
    docker.engine("push", name)
    docker.engine("rmi", name)
    return name, identity.removeprefix("sha256:")


def test_the_base_is_pulled_where_a_registry_answers(user, published):
    name, identity = published
    result = user.with_env(ENVBUILD_BASE_IMAGE=name)("base")
    assert "bootstrap" not in (result.stdout + result.stderr).lower()
    found = user.engine("image", "inspect", "--format={{.Id}}", result.stdout.strip())
    assert found.strip().removeprefix("sha256:") == identity
    user.engine("rmi", name, result.stdout.strip())


def test_the_base_is_bootstrapped_where_none_does(user):
    result = user.with_env(ENVBUILD_BASE_IMAGE=f"127.0.0.1:{free_port()}/debian:12")("base")
    assert "Cannot pull" in result.stderr
    assert result.stdout.strip().endswith("bootstrapped")
    command = ("run", "--rm", "--network=none", result.stdout.strip(), "cat", "/etc/os-release")
    assert "bookworm" in user.engine(*command)


@large
def test_an_image_is_built_on_the_users_own_base(docker, small, registry):
    name = f"{registry}/team/base:1"
    start = docker.json("make", *small)["image"]["ref"]
    script = "rm -r /opt/env /opt/envbuild; echo theirs > /etc/mark"
    docker.engine("run", "--name=own-base", "--network=none", start, "sh", "-c", script)
    docker.engine("commit", "own-base", name)
    docker.engine("rm", "own-base")
    certificate = docker.json("make", *small, "--base", name)
    assert statuses(certificate)["lock"] == "passed"
    assert docker("run", certificate["image"]["ref"], "--", "cat", "/etc/mark").stdout == "theirs\n"
    docker("prune", certificate["image"]["ref"])
    docker.engine("rmi", name)


@large
def test_a_closed_network_renders_matlab_and_pulls_nothing(docker, tmp_path):
    assert docker.json("render", "matlab", "-o", tmp_path)["stack"]["frameworks"].keys() == {
        "matlab"
    }
    assert "--base" in docker.json("make", "matlab", code=3)["error"]["hint"]


def test_a_base_that_cannot_be_pulled_is_named(docker, small):
    name = f"127.0.0.1:{free_port()}/absent:1"
    assert name in docker.json("make", *small, "--base", name, code=3)["error"]["message"]
