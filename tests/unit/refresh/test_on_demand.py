from pathlib import Path
from types import SimpleNamespace

import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.model.lock import read_lock
from envbuild.verification.framework_info import framework_info_from_lock
from tests.support.daemons import free_port
from tests.support.ranged import wheel_bytes
from tests.unit.refresh.vendors import add_torch

WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n"


@pytest.fixture
def newer(shelf):
    """A torch that no matrix has, in the folder of wheels that pip is set up to use."""

    def add(name, version, *, tags, requires, members):
        info = f"{name}-{version}.dist-info"
        members = members | {f"{info}/WHEEL": WHEEL, f"{info}/RECORD": ""}
        content = wheel_bytes(name, version, requires, members)
        for tag in tags:
            (shelf.wheels / f"{name}-{version}-{tag}.whl").write_bytes(content)

    add_torch(SimpleNamespace(add=add), "90.0.0")
    shelf.add("nvidia-cudnn-cu12", "9.10.2.21")


@pytest.mark.parametrize("wanted", ["torch==90.0.0", "torch>=90", "pytorch==90.0.*"])
def test_render_derives_the_row_and_says_so(cli, newer, wanted):
    reply = cli("render", wanted, "--gpu", "T4", "-o", "out", "--json")
    assert reply.code == 0, reply.err
    assert reply.json["stack"]["frameworks"] == {"torch": "90.0.0"}
    assert f"Learnt {wanted} from its wheel." in reply.err
    (note,) = read_lock(Path("out/envbuild.lock")).notes
    assert "torch 90.0.0 is newer than envbuild's matrix" in note
    assert "does not confirm these: released" in note
    assert note in reply.json["warnings"]


def test_the_derived_row_is_judged_like_any_other(cli, newer):
    reply = cli("make", "torch==90.0.0", "--gpu", "V100", "--engine", "docker", "--json")
    assert reply.code == 1
    assert [problem["cause"] for problem in reply.json["problems"]] == ["arch-unsupported"]


def test_its_lock_serves_on_a_machine_without_the_overlay(cli, newer, monkeypatch, tmp_path):
    cli("render", "torch==90.0.0", "-o", "first")
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path / "elsewhere"))
    reply = cli("render", "--lock", "first/envbuild.lock", "--gpu", "T4", "-o", "second")
    assert reply.code == 0, reply.err
    assert Path("second/Dockerfile").read_text() == Path("first/Dockerfile").read_text()
    matrix = load_matrix()
    lock = read_lock(Path("first/envbuild.lock"))
    subject = framework_info_from_lock(lock, matrix.frameworks["torch"], matrix)
    assert (subject.build, subject.essential) == (None, ("torch/lib/libtorch_cuda.so",))


def test_a_release_that_does_not_exist_is_refused_as_usual(cli, index):
    add_torch(index, "90.0.0")
    reply = cli("make", "torch==91.0.0", "--engine", "docker", "--json")
    assert reply.code == 1
    assert reply.json["problems"][0]["cause"] == "no-such-build"
    assert "Found no torch==91.0.0" in reply.err


def test_a_release_on_an_unknown_cuda_is_refused_with_that_reason(cli, index):
    add_torch(index, "90.0.0", cuda="99.0")
    reply = cli("make", "torch==90.0.0", "--engine", "docker")
    assert reply.code == 1
    assert "CUDA 99.0, which the matrix does not know" in reply.err


def test_with_the_index_unreachable_the_refusal_stands(cli, index):
    closed = f"http://127.0.0.1:{free_port()}"
    reply = cli("render", "torch==90.0.0", "-i", closed, "-o", "out", "--json")
    assert reply.code == 1
    assert reply.json["problems"][0]["cause"] == "no-such-build"
    assert "Cannot get" in reply.err


@pytest.mark.parametrize("wanted", ["torch==2.7.9", "torch==2.7.1+cu999", "torch<0.1", "theano==9"])
def test_other_refusals_neither_learn_nor_suggest_refresh(cli, index, wanted):
    reply = cli("make", wanted, "--engine", "docker", "--json")
    assert reply.code == 1
    assert "The matrix has no" not in reply.err
    assert "envbuild refresh" not in reply.out


@pytest.mark.parametrize("wanted", ["torch==90.0.0", "jax>90", "torchvision==90.0"])
def test_resolve_stays_offline_and_suggests_refresh(cli, index, wanted):
    reply = cli("resolve", wanted, "--json")
    assert (reply.code, index.requests) == (1, [])
    assert "`envbuild refresh`" in reply.json["problems"][0]["message"]
