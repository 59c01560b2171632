"""Other ways to install envbuild, and other engines' commands to find on PATH."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.daemons import need
from tests.support.marks import large
from tests.support.wheels import write_wheel

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=large)])
def test_an_installed_copy_makes_the_same_image(docker, small, tmp_path, way):
    need(shutil.which("git") and (CHECKOUT / ".git").exists(), "git and a checkout")
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    # The working tree, and not its last commit, is what is under test.
    listed = docker.run("git", "-C", CHECKOUT, "ls-files", "-co", "--exclude-standard").stdout
    for name in filter(lambda name: (CHECKOUT / name).exists(), listed.splitlines()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, copy / name)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
        docker.run(*git, *step)
    docker.run(find_uv_bin(), "venv", "--no-config", "--python", sys.executable, venv)
    pip = (sys.executable, "-m", "pip")
    wanted = f"git+{copy.as_uri()}"
    if way == "wheel":
        docker.run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        [wanted] = tmp_path.glob("*.whl")
    docker.run(*pip, "--python", venv, "install", "--no-compile", wanted)
    shutil.rmtree(copy)
    installed = replace(docker.with_env(PYTHONPATH=""), program=(venv / "bin/envbuild",))
    # An image is named by every byte of its context, so the same name means the same files.
    assert installed.json("make", *small) == docker.json("make", *small)
    wheel = write_wheel(tmp_path / "new", f"ebtest-{way}", "1.0")
    assert installed.json("make", *small, wheel)["status"] == "passed"


@large
def test_each_docker_command_on_this_machine_builds(docker, small, tmp_path):
    """Old ones have BuildKit built in, and new ones get buildx where they lack it."""
    folders = [
        folder for folder in docker.env["PATH"].split(":") if Path(folder, "docker").exists()
    ]
    assert folders
    for number, folder in enumerate({Path(folder).resolve() for folder in folders}):
        wheel = write_wheel(tmp_path, "ebtest-client", f"{number}.0")
        user = docker.with_env(PATH=f"{folder}:{docker.env['PATH']}")
        assert user.json("make", *small, wheel)["host"]["engine"].startswith("docker")


@large
def test_podman_on_path_is_used_where_docker_does_not_answer(embedded, small, tmp_path):
    settings = dict(word.split("=", 1) for word in embedded.engine_command[1:-1])
    prefix = Path(embedded.engine_command[-1]).parents[1]
    shutil.copytree(prefix / "etc/containers", tmp_path / ".config/containers")
    user = embedded.with_env(
        **settings, ENVBUILD_ENGINE="auto", DOCKER_HOST=f"unix://{tmp_path}/no", HOME=str(tmp_path)
    )
    certificate = user.json("make", *small, write_wheel(tmp_path, "ebtest-podman", "1.0"))
    assert certificate["host"]["engine"].startswith("podman")
    assert user.python(certificate["image"]["ref"], "import ebtest_podman; print(1)") == "1"
