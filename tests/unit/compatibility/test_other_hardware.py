"""A request for other hardware is refused, and no extra of a framework changes unseen."""

from pathlib import Path

import pytest

from envbuild.compatibility.overrides import apply_overrides
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.request import Request

MATRIX = load_shipped_matrix()


@pytest.mark.parametrize(
    ("line", "hardware"),
    [
        ("jax[rocm]", "ROCm"),
        ("jax[k8s,ROCm7_local]", "ROCm"),
        ("jax[rocm] --override jax==0.6.2", "ROCm"),
        ("torch==2.5.1+rocm6.2", "ROCm"),
        ("torch torchvision==0.20.1+rocm6.2", "ROCm"),
        ("./torch-2.5.1+rocm6.2-cp312-cp312-linux_x86_64.whl", "ROCm"),
        ("jax jax-rocm7-plugin", "ROCm"),
        ("tensorflow-rocm", "ROCm"),
        ("cupy-rocm-5-0", "ROCm"),
        ("torch -i http://127.0.0.1:9/whl/rocm6.2", "AMD"),
        ("jax[tpu]", "TPU"),
        ("jax libtpu", "TPU"),
        ("torch torch_xla[tpu]", "TPU"),
        ("jax-metal", "Apple"),
        ("tensorflow tensorflow-metal", "Apple"),
        ("torch==2.7.1+xpu", "Intel"),
        ("torch intel_extension_for_pytorch", "Intel"),
        ("onnxruntime-openvino", "Intel"),
    ],
)
def test_other_hardware_is_bad_input(cli, line, hardware):
    for command in (["resolve"], ["make"], ["render", "-o", "out"]):
        reply = cli(*command, *line.split())
        assert (reply.code, hardware in reply.err, "NVIDIA" in reply.err) == (2, True, True)


def test_it_is_refused_in_files_too(cli):
    Path("requirements.txt").write_text("tensorflow\ntensorflow-metal")
    assert "Apple" in cli("resolve", "-r", "requirements.txt").err
    Path("requirements.txt").write_text("jax[tpu]")
    assert cli("resolve", "-r", "requirements.txt").code == 2
    assert cli("resolve", "-r", "requirements.txt", "--override", "jax[cuda12]").code == 0
    for text in ('requires = ["jax[tpu]"]', '[matrix]\ntorch = ["2.7.1", "2.7.1+xpu"]'):
        Path("envbuild.toml").write_text(text)
        reply = cli("certify", "--dry-run")
        assert (reply.code, "other hardware" in reply.err) == (2, True)


@pytest.mark.parametrize(
    "words",
    [
        ["jax", "jax-metal; sys_platform == 'darwin'"],
        ["jax", "libtpu", "--override", 'libtpu;sys_platform=="never"'],
        ["torch==2.7.1+xpu", "--override", "torch==2.7.1"],
        ["torch", "rocm-docs-core", "intel-openmp", "smelter[metal]"],
    ],
)
def test_what_does_not_reach_the_image_or_is_no_such_build_is_allowed(cli, words):
    assert cli("resolve", *words).code == 0


@pytest.mark.parametrize("requirement", ["jax[cpu]", "jax[cuda111]", "jaxlib[cuda11]"])
def test_a_device_that_no_build_has_is_not_exchanged_for_another(cli, requirement):
    reply = cli("resolve", requirement, "--json")
    assert (reply.code, reply.json["problems"][0]["cause"]) == (1, "no-such-build")


def test_an_extra_that_is_met_in_another_way_is_named(cli):
    assert "jax[cuda12-local]" in cli("resolve", "jax[cuda12-local]").out
    assert "Warning" not in cli("resolve", "jax[cuda12]").out


def test_an_override_and_a_suggested_command_keep_the_other_extras(cli):
    request = Request.parse(["jax[cuda12,k8s]==0.4.38"], overrides=["jax==0.6.2"])
    assert apply_overrides(request, MATRIX).requirements == ("jax[k8s]==0.6.2",)
    said = cli("resolve", "jax[cuda12]", "--override", "jax==0.6.2").out
    assert "also replaces its extra cuda12" in said
    refusal = cli("resolve", "torch[optree]==2.7.1", "torchvision[scipy]", "--gpu", "K80").out
    commands = refusal.partition("These work:")[2].strip().splitlines()
    assert commands
    assert all("torch[optree]==" in line and "torchvision[scipy]" in line for line in commands)
