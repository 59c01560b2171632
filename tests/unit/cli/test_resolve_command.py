"""`envbuild resolve`: its output, and the files that it reads."""

import shlex
from pathlib import Path

import pytest

PROJECT = """
requires = ["torch<2.8"]
python = "3.11"
targets = [{ gpu = "T4", driver = "535" }, { gpu = "A100", driver = "470" }]
"""


@pytest.fixture
def resolve(cli):
    return lambda line: cli("resolve", *shlex.split(line))


def test_a_stack_as_json(resolve):
    reply = resolve("torch --gpu 'GTX 1080 Ti' --driver 580 --json")
    stack = {"frameworks": {"torch": "2.7.1"}, "python": "3.13", "cuda": "12.6", "cudnn": "9.5.1"}
    stack["packages"] = {}
    promised = {"compatible": True, "stack": stack, "problems": [], "alternatives": []}
    assert (reply.code, {key: reply.json[key] for key in promised}) == (0, promised)


def test_a_stack_as_text_says_what_it_serves(resolve):
    out = resolve("torch==2.7.1").out
    assert "torch 2.7.1, Python 3.13, CUDA 12.6, cuDNN 9.5.1" in out
    assert "Maxwell (5.0) to Hopper (9.0)" in out


@pytest.mark.parametrize(
    "line",
    [
        "torch==2.7.1 --cuda 12.6 --gpu 'RTX 5090'",
        "torch==2.8.0 torchvision --gpu 8xP100 --gpu sm_86 --driver 535.104.05",
        "torch==2.4.1 --python 3.13",
        "cupy==13.6.0 --cuda 13 --gpu V100",
        "--python 3.4",
        "tensorflow==1.15.5 --gpu A100",
        "torch --as-of 2020-01-01 --gpu H100",
        "--project two-drivers.toml --cuda 12.6",
    ],
)
def test_each_command_in_a_refusal_gives_its_alternative(resolve, line):
    Path("two-drivers.toml").write_text(PROJECT)
    refusal = resolve(line)
    commands = refusal.out.split("  envbuild make ")[1:]
    assert refusal.code == 1
    assert commands
    stacks = [resolve(f"{command} --json").json["stack"] for command in commands]
    assert stacks == resolve(f"{line} --json").json["alternatives"]


def test_a_mirror_of_the_vendors_index_admits_its_builds(resolve):
    line = "torch==2.8.0 --gpu 1080ti --json"
    assert resolve(line).code == 1
    assert resolve(f"{line} --torch-index https://m.example").json["stack"]["cuda"] == "12.6"


def test_the_default_target_is_this_machine(resolve, blank_machine):
    program = blank_machine / "bin/nvidia-smi"
    program.write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, 470.82.01, 8.0'\n")
    program.chmod(0o755)
    out = resolve("torch").out
    assert "CUDA 11.7" in out
    assert "(this machine)" in out


@pytest.mark.parametrize(
    ("line", "torch", "python"),
    [
        ("", "2.0.1", "3.11"),
        ("--python 3.9", "2.0.1", "3.9"),
        ("--driver 560", "2.7.1", "3.11"),
        ("--gpu H100", "2.7.1", "3.11"),
        ("torch==2.6.0 --no-project", "2.6.0", "3.13"),
        ("torch==2.6.0 --driver 560", "2.6.0", "3.11"),
        ("torch<2.6 --project . --gpu T4", "2.5.1", "3.11"),
    ],
)
def test_flags_on_top_of_the_project_file(resolve, line, torch, python):
    Path("envbuild.toml").write_text(PROJECT)
    stack = resolve(f"{line} --json").json["stack"]
    assert (stack["frameworks"], stack["python"]) == ({"torch": torch}, python)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "name no package"),
        ("--pre\ntorch", "--pre has no effect"),
        ("-i https://m.example/whl/cu118\ntorch", "add --cuda 11.8"),
        ("torch\ntf-nightly", "tf-nightly goes in as a plain package"),
    ],
)
def test_a_requirements_file_that_may_not_do_what_was_meant(resolve, text, said):
    Path("r.txt").write_text(text)
    (warning,) = resolve("-r r.txt --json").json["warnings"]
    assert said in warning


@pytest.mark.parametrize("line", ["", "torch --gpu T44", "torch --driver new", "-r missing.txt"])
def test_bad_input_is_exit_2_with_one_json_error(resolve, line):
    reply = resolve(f"{line} --json")
    assert (reply.code, list(reply.json["error"])) == (2, ["message", "hint"])


@pytest.mark.parametrize(
    "line",
    [
        "hg+https://me:hunter22@a.example/a",
        "a@https://me:hun/ter22@a.example/a.zip",
        "ftp://a.example/a.zip?token=hunter22",
        "-r https://me:hunter22@a.example/r.txt",
        "--index-url me:hunter22@a.example",
        "--extra-index-url https://a.example ftp://me:hunter22@b.example",
        "torch --index https://me:hunter22/@a.example",
    ],
)
def test_no_error_shows_a_password(resolve, line):
    Path("r.txt").write_text(line)
    for reply in (resolve(f"{line} --json"), resolve("-r r.txt --json")):
        assert reply.code == 2
        assert "ter22" not in reply.out + reply.err
