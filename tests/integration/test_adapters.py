"""The workloads on the frameworks' CPU wheels, which are a tenth the size of their images."""

import os
import subprocess
import sys

import pytest

from envbuild import workloads
from tests.support import tools
from tests.support.marks import large

SHARED = {"import", "matmul", "conv", "unet", "lenet", "elementwise", "batchnorm"}


@pytest.mark.parametrize(
    ("packages", "more"),
    [
        pytest.param("tensorflow-cpu==2.20.0", {"train", "half", "conv3d", "keras"}, marks=large),
        ("jax==0.7.2", {"train", "half", "conv3d"}),
        ("onnxruntime==1.23.2", set()),
    ],
)
def test_the_full_set_passes(tmp_path, packages, more):
    if sys.version_info >= (3, 14):
        pytest.skip("these releases have no wheels for this Python")
    tools.install(f"--target={tmp_path}", packages)
    command = [sys.executable, "-S", workloads.__path__[0], "--device=cpu", "--workloads=full"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    lines = [line.split() for line in output.splitlines()]
    assert {words[2] for words in lines if words[:1] == ["passed"]} >= SHARED | more, output
