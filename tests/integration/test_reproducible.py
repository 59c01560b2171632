"""One lock gives one image: the same id on Podman, and the same files on Docker."""

import json
import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import contents
from tests.support.marks import large
from tests.support.wheels import Index, write_wheel

BYTECODE = (Path(__file__).parents[1] / "support/bytecode.py").read_text()
STACKS = {
    "3.9": ("--python", "3.9", "numpy", "sympy", "--apt", "python3-six"),
    "2.7": ("--python", "2.7", "numpy", "termcolor==1.1.0"),
    "3.6": ("--python", "3.6", "numpy", "termcolor==1.1.0"),
}


def elsewhere(user, folder):
    """The same user in another folder, with another umask, time zone and idea of the time."""
    folder.mkdir()
    program = ("sh", "-c", 'umask 077 && exec "$@"', "sh", sys.executable, "-m", "envbuild")
    moved = replace(user, folder=folder, program=program)
    return moved.with_env(TZ="Asia/Tokyo", SOURCE_DATE_EPOCH="5")


def stale_bytecode(user, image):
    modules, stale = json.loads(user.python(image, BYTECODE))
    assert modules > 500
    return stale


def test_bytecode_is_valid_in_the_finished_image(user, image):
    assert stale_bytecode(user, image) == []


@large
@pytest.mark.parametrize("user", ["embedded"], indirect=True)
def test_a_layer_that_is_built_again_gives_the_same_id(user, small, image, tmp_path):
    """Two of the wheels hold the same file, and the last by name must win."""
    made = []
    for who in (user, elsewhere(user, tmp_path / "other")):
        with Index(tmp_path / f"mirror{len(made)}", password=f"password{len(made)}") as mirror:
            # The larger is unpacked last, unless something sees to the order.
            mirror.add("ebtest-a", "1.0", module="ebtest_shared", code="#" * 10**7)
            mirror.add("ebtest-b", "2.0", module="ebtest_shared")
            wanted = (*small, "ebtest-a", "ebtest-b", "--extra-index-url", mirror.url)
            made.append(who.json("make", *wanted)["image"])
            assert any(path.endswith(".whl") for path in mirror.requests)
        source = "import ebtest_shared as m; print(m.__version__)"
        assert user.python(made[-1]["ref"], source) == "2.0"
        user("prune", made[-1]["ref"])
    assert made[0] == made[1]


def twice(user, stack, tmp_path, look):
    """What ``look`` finds in two builds of one lock, with no cache and a minute apart."""
    user("render", *STACKS[stack], "-o", tmp_path / "context")
    found = []
    for who in (user, elsewhere(user, tmp_path / "other")):
        time.sleep(60 if found else 0)
        image = who.json("make", "--no-cache", "--lock", tmp_path / "context/envbuild.lock")[
            "image"
        ]
        assert stale_bytecode(user, image["ref"]) == []
        found.append(look(image))
        user("prune", image["ref"])
    return found


@large
@pytest.mark.parametrize("stack", STACKS)
def test_two_builds_on_podman_have_one_id(embedded, stack, tmp_path):
    first, second = twice(embedded, stack, tmp_path, lambda image: image["id"])
    assert first == second


@large
@pytest.mark.parametrize("stack", STACKS)
def test_two_builds_on_docker_have_the_same_files(docker, stack, tmp_path):
    both = twice(docker, stack, tmp_path, lambda image: contents.contents(docker, image["ref"]))
    differing, timed = contents.differences(*both)
    assert differing == []
    assert [path for path in timed if not contents.DOCKERS_OWN.fullmatch(path)] == []


@large
def test_the_command_for_podman_gives_the_id_that_make_does(embedded, small, tmp_path):
    settings = dict(word.split("=", 1) for word in embedded.engine_command[1:-1])
    policy = Path(embedded.engine_command[-1]).parents[1] / "etc/containers/policy.json"
    (tmp_path / ".config/containers").mkdir(parents=True)
    shutil.copy(policy, tmp_path / ".config/containers")
    settings["HOME"] = str(tmp_path)
    user = embedded.with_env(**settings, ENVBUILD_ENGINE="podman", SOURCE_DATE_EPOCH="5")
    # With an index on loopback the builds use the host's network, and need no bridge.
    wanted = (*small, write_wheel(tmp_path, "ebtest-printed", "1.0"))
    made = user.json("make", *wanted)["image"]
    command = user("render", *wanted, "-o", tmp_path / "context").stdout.splitlines()[-1]
    user("prune", made["ref"])
    user.run("sh", "-c", command)
    tag = re.search(r" -t (\S+)", command)[1]
    assert user.engine("inspect", "--format=sha256:{{.Id}}", tag).strip() == made["id"]
    user.engine("rmi", tag)
