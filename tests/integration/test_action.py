"""The steps of ``action.yml``, run with GitHub's variables and files."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from envbuild import __version__
from tests.support import registries
from tests.support.github_actions import ROOT, run_action
from tests.support.marks import large
from tests.support.user import new_user

MATRIX = '[matrix]\ntorch = ["2.7.1", "2.8"]\n[[targets]]\ngpu = "T4"\n'


@pytest.fixture
def runner_temp(tmp_path_factory):
    """A job in which the action has already installed envbuild: it is these tests' own."""
    folder = tmp_path_factory.mktemp("runner temp")
    checksum = subprocess.check_output(["cksum"], input=f"{ROOT}\n", text=True).split()[0]
    (folder / f"envbuild-{checksum}").mkdir()
    (folder / f"envbuild-{checksum}/venv").symlink_to(sys.prefix)
    return folder


@pytest.fixture
def no_engine(tmp_path):
    user = new_user(tmp_path, "docker", DOCKER_HOST=f"unix://{tmp_path}/none")
    (user.folder / "envbuild.toml").write_text(MATRIX)
    return user


@large
def test_it_installs_envbuild_from_its_own_checkout(no_engine, tmp_path):
    result = run_action(no_engine, tmp_path, command="matrix", shard="2/2")
    assert json.loads(result.outputs["matrix"])["include"][0]["id"] == "torch2.8-t4", result.log
    [folder] = map(Path, result.path)
    assert [path.name for path in folder.iterdir()] == ["envbuild"]
    assert __version__ in no_engine.run(folder / "envbuild", "--version").stdout


def test_a_python_that_was_set_up_elsewhere_finds_its_library(no_engine, runner_temp):
    [venv] = runner_temp.glob("*/venv")
    venv.unlink()
    (venv / "bin").mkdir(parents=True)
    for name in ("python", "envbuild"):
        (venv / "bin" / name).write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH"\n')
        (venv / "bin" / name).chmod(0o755)
    user = no_engine.with_env(LD_LIBRARY_PATH="/own")
    result = run_action(user, runner_temp, setup_python="/tool cache/x64/bin/python")
    assert result.log == "/tool cache/x64/lib:/own\n"
    assert user.run(f"{result.path[0]}/envbuild").stdout == result.log


def test_make_has_outputs_and_a_summary(docker, small, runner_temp):
    result = run_action(docker, runner_temp, arguments=shlex.join(small), tags="Team/App:V1\n")
    assert result.code == 0, result.log
    certificate = json.loads(Path(result.outputs["json"]).read_text())
    outputs = [result.outputs[name] for name in ("status", "image", "level", "digest")]
    assert outputs == ["passed", "team/app:V1", "built", ""]
    assert (
        docker.engine("inspect", "-f{{.Id}}", "team/app:V1").strip() == certificate["image"]["id"]
    )
    assert result.summary.startswith("## envbuild: passed\n")
    assert "| lock | passed |" in result.summary
    docker.engine("rmi", "team/app:V1")


@large
def test_make_pushes_and_fills_the_cache(docker, small, runner_temp, registry):
    name = f"{registry}/action"
    inputs = {"cache_from": f"{name}/Cache", "cache_to": f"{name}/Cache", "push": "true"}
    result = run_action(docker, runner_temp, arguments=shlex.join(small), tags=name, **inputs)
    assert result.code == 0, result.log
    assert registries.attached(name, result.outputs["digest"])
    tags = registries.get(f"{name}/cache", "tags/list").json()["tags"]
    assert {"python", "packages"} <= {tag.partition("-")[0] for tag in tags}
    docker.engine("rmi", name)


@large
def test_more_shards_than_images_make_one_report(docker, index, runner_temp, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/envbuild.toml").write_text(
        'requires = ["ebtest-greeting"]\n[matrix]\npython = ["3.12"]\n'
    )
    user = replace(docker, folder=tmp_path)
    run = partial(run_action, user, runner_temp, working_directory="project")
    certify = partial(run, command="certify", arguments=f"--extra-index-url {index.url}")
    full, empty = (certify(shard=f"{n}/2", results=f"../all/{n}") for n in (1, 2))
    assert (full.code, empty.code) == (0, 0), full.log + empty.log
    assert ("1 passed" in full.summary, "no cells" in empty.summary) == (True, True)

    report = run(command="report", results="../all")
    assert (report.outputs["status"], "1 passed" in report.summary) == ("passed", True)
    assert "<html" in Path(report.outputs["report"]).read_text()
    shutil.rmtree(full.outputs["results"])
    report = run(command="report", results="../all")
    assert (report.code, report.outputs["status"]) == (1, "failed")
    assert report.summary.startswith("## envbuild: incomplete")


@pytest.mark.parametrize(
    ("inputs", "code", "words"),
    [
        ({"command": "matrix", "cell": "$(touch ran)`touch ran`"}, 2, "$(touch ran)`touch ran`"),
        pytest.param({"arguments": "torch==2.8.0 --gpu K80"}, 1, "no stack fits", marks=large),
        ({"command": "certify", "push": "true"}, 2, "push does not go with"),
        ({"arguments": "'six; touch ran"}, 2, "cannot be split"),
    ],
)
def test_a_refusal_is_in_the_summary_and_inputs_stay_text(
    no_engine, runner_temp, inputs, code, words
):
    result = run_action(no_engine, runner_temp, **inputs)
    assert (result.code, words in result.summary) == (code, True), result.log
    assert result.outputs["status"] == ("failed" if code == 1 else "error")
    assert [path.name for path in no_engine.folder.iterdir()] == ["envbuild.toml"]
