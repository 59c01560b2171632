"""A refusal suggests the smallest change to the command, and the changed command works."""

import shlex
from pathlib import Path

import pytest

from envbuild.model.lock import read_lock
from tests.support.offline import versions

RENDER = ("render", "--gpu", "RTX 4090", "-o", "out")


def follow_remedy(cli, *arguments, code=1):
    """Return the remedy of a refusal, and the lock that its command creates."""
    reply = cli(*RENDER, *arguments, "--json")
    assert reply.code == code, reply.out
    remedy = reply.json["remedy"]
    assert remedy["locks"], remedy
    again = cli(*shlex.split(remedy["command"])[1:], "--upgrade")
    assert again.code == 0, again.err
    return remedy, read_lock(Path("out/envbuild.lock"))


@pytest.fixture
def stocked(shelf):
    shelf.add("torch", "1.13.0")
    shelf.add("torchvision", "0.14.0", requires=["torch==1.13.0"])
    return shelf


def test_an_old_paper_moves_to_the_nearest_releases_and_no_further(cli, stocked):
    for release, python in (("1.1", "36"), ("1.2", "37"), ("1.3", "37"), ("1.4", "37")):
        stocked.add("fast", release, tag=f"cp{python}-cp{python}m-manylinux2014_x86_64")
    for release in ("1", "2", "3", "4", "5"):
        stocked.add("lib", release)
        stocked.add("stays", release)
    stocked.add("torch", "1.13.0", requires=["lib>=3"])
    Path("my env.yml").write_text(
        "dependencies: [python=3.6, pytorch=1.4.0, torchvision=0.5.0, cudatoolkit=10.1,"
        " pip: [fast==1.1, lib==1, stays==1]]"
    )
    remedy, lock = follow_remedy(cli, "-r", "my env.yml")
    assert remedy["command"] == (
        "envbuild render -r 'my env.yml' --python 3.7 --gpu 'RTX 4090' -o out "
        "--override torch==1.13.0 --override fast==1.2 --override lib==3"
    )
    assert (versions(lock)["torchvision"], versions(lock)["stays"]) == ("0.14.0", "1")


@pytest.mark.parametrize(("later", "moved"), [("1.4.0", "torch==1.13.0"), ("1.13.0", "app==2.0")])
def test_a_package_that_pins_the_framework_moves_if_it_can(cli, stocked, later, moved):
    stocked.add("torch", "1.4.0")
    stocked.add("app", "1.0", requires=["torch==1.4.0"])
    stocked.add("app", "2.0", requires=[f"torch=={later}"])
    remedy, lock = follow_remedy(cli, "app==1.0", "--python", "3.8")
    assert remedy["overrides"] == [moved]
    assert lock.stack.frameworks == {"torch": "1.13.0"}


def test_what_no_index_has_is_named_and_left_out(cli, shelf):
    shelf.add("app", "1.0")
    Path("r.txt").write_text("app==1.0\nin-house==2.0")
    remedy, lock = follow_remedy(cli, "-r", "r.txt", "--python", "3.12", code=2)
    assert (remedy["left_out"], lock.requested) == (["in-house"], ("app",))


def test_a_change_that_does_not_lock_says_why(cli, shelf):
    Path("r.txt").write_text("torch==1.4.0")
    reply = cli(*RENDER, "-r", "r.txt", "--python", "3.8")
    assert reply.code == 1
    assert "something else stops it" in reply.out
    assert "which locks" not in reply.out


@pytest.mark.parametrize(
    ("pins", "flags", "added"),
    [
        ("torch==1.7.1+cu101\ntorchaudio==0.7.2", "", "--override torch==1.13.0"),
        ("torchvision==0.5.0", "", "--override torch==1.13.0"),
        ("torch==2.0.0\ntorchvision==0.15.0", "", "--override torchvision==0.15.1"),
        ("torch==2.0.1+cpu", "", "--override torch==2.0.1"),
        ("torch==2.0.1\nnumpy==2.0.0", "", "--override 'numpy<2'"),
        ("torch==2.4.1\npython==3.13", "", "--python 3.12"),
        ("torch==2.4.1\ncupy==7.0.0", "", "--override cupy=="),
        ("torch", "--as-of 2020-01-01", "--as-of 2022-10-2"),
        ("torch==1.4.0", "--override pytorch==1.5.0", "rtx4090 --override torch==1.13.0"),
    ],
)
def test_resolve_names_the_smallest_change_that_fits(cli, pins, flags, added):
    Path("r.txt").write_text(pins)
    out = cli("resolve", "-r", "r.txt", "--gpu", "rtx4090", *flags.split()).out
    command = out.splitlines()[-1]
    assert command.startswith("envbuild make -r r.txt")
    assert added in command
    assert command.count("--override") == added.count("--override")
    assert cli("resolve", *shlex.split(command)[2:]).code == 0


def test_the_command_shows_no_password(cli):
    line = "torch==1.4.0 --gpu rtx4090 -i https://me:hunter22@a.example --json"
    remedy = cli("resolve", *line.split()).json["remedy"]
    assert "-i https://a.example" in remedy["command"]
    assert remedy["locks"] is False


def test_a_files_cuda_chooses_the_build_where_there_is_one(cli):
    def resolved(cuda):
        Path("e.yml").write_text(f"dependencies: [pytorch>=1.13, pytorch-cuda={cuda}]")
        return cli("resolve", "-r", "e.yml", "--json").json

    assert resolved("11.7")["stack"]["frameworks"] == {"torch": "2.0.1"}
    assert "ask for CUDA 9.0" in resolved("9.0")["warnings"][-1]


def test_every_suggested_command_keeps_the_indexes(cli):
    sources = "--torch-index https://me:hunter22@a.example/whl --mirrors-only -f ."
    out = cli("resolve", *f"torch==2.7.1 --cuda 12.6 --gpu rtx5090 {sources}".split()).out
    commands = [line for line in out.splitlines() if line.strip().startswith("envbuild make")]
    assert len(commands) > 1
    assert "hunter22" not in out
    for command in commands:
        assert " . --torch-index https://a.example/whl --mirrors-only" in command
        assert cli("resolve", *shlex.split(command)[2:]).code == 0
