"""Images from plain Dockerfiles, with and without a fault. Full-size ones have their own file."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import gpu
from tests.support.marks import large
from tests.support.plain import SITE, VENV, Plain, pip
from tests.support.user import causes, check, failures

pytestmark = [large, pytest.mark.usefixtures("no_gpu")]

T4 = ("--gpu", "T4", "--driver", "535")


@pytest.fixture(scope="module")
def cupy(docker, plain_python, tmp_path_factory):
    builder = Plain(docker, tmp_path_factory.mktemp("cupy"))
    cuda = ("nvidia-cuda-runtime-cu12==12.2.140", "nvidia-cuda-nvrtc-cu12==12.2.140")
    yield builder.build(
        plain_python,
        pip("cupy-cuda12x==13.6.0", "numpy==1.26.4", *cuda),
        f"ENV LD_LIBRARY_PATH={SITE}/nvidia/cuda_nvrtc/lib:{SITE}/nvidia/cuda_runtime/lib",
    )
    builder.clear()


def test_a_sound_image_passes_and_its_certificate_answers_only_the_same_question(docker, cupy):
    first = docker.json("verify", cupy, *T4)
    assert (first["level"], first["reused"]) == ("audited", False)
    assert (first["python"], first["stack"]["cuda"]) == (f"{VENV}/bin/python", "12.2")
    assert [target["evidence"] for target in first["targets"]] == ["audited"]
    folder = Path(docker.env["ENVBUILD_HOME"], "data/certificates", first["image"]["id"][7:])
    assert [json.loads(path.read_text()) for path in folder.iterdir()] == [first]
    assert docker.json("verify", cupy, *T4) == first | {"reused": True}
    old = docker.json("verify", cupy, "--gpu", "T4", "--driver", "470", code=1)
    assert failures(old) == {"driver": "driver-too-old"}


def test_a_gpu_that_its_compiler_does_not_know(docker, cupy):
    certificate = docker.json("verify", cupy, "--gpu", "RTX 5090", code=1)
    assert set(causes(certificate)) == {"arch-unsupported"}


def test_a_stub_on_the_loaders_path(docker, plain, cupy, tmp_path):
    stub = gpu.compile_library(tmp_path / "libcuda.so.1", "int cuInit(void) { return 34; }")
    lines = ("COPY libcuda.so.1 /opt/link/", "ENV LD_LIBRARY_PATH=/opt/link:$LD_LIBRARY_PATH")
    certificate = docker.json("verify", plain.build(cupy, *lines, files=[stub]), *T4, code=1)
    assert failures(certificate)["driver files"] == "driver-unavailable"


def test_a_driver_that_computes_nothing_earns_no_gpu_certificate(docker, cupy, tmp_path):
    root = gpu.fake_machine(tmp_path)
    setup = f"from envbuild.nvidia.host import kernel_module; kernel_module.ROOT /= {str(root)!r}"
    user = replace(docker, program=(sys.executable, "-c", f"{setup}; import envbuild.__main__"))
    user = user.with_env(PATH=f"{root}/usr/bin:{docker.env['PATH']}")
    certificate = user.json("verify", cupy, "--gpus", "device=1", code=1)
    assert [machine["gpu"] for machine in certificate["target"]["machines"]] == ["L4"]
    assert (certificate["required"], certificate["host"]["gpu"]) == ("gpu", None)
    assert certificate["level"] in (None, "audited")
    assert "no workload passed on the L4" in certificate["not_tested"][0]


def test_a_build_for_the_cpu_and_then_numpy_2_under_it(docker, plain, plain_python):
    image = plain.build(plain_python, pip("--no-deps", "onnxruntime==1.16.3", "numpy==1.26.4"))
    certificate = docker.json("verify", image, *T4, code=1)
    assert failures(certificate) == {"import onnxruntime": "cpu-only-build"}
    assert check(certificate, "onnxruntime matmul")["status"] == "passed"
    certificate = docker.json("verify", plain.build(image, pip("--no-deps", "numpy>=2")), code=1)
    # It imports, and crashes on the first array.
    assert failures(certificate)["onnxruntime matmul"] == "numpy-abi"
    assert set(causes(certificate)) == {"cpu-only-build", "numpy-abi"}


def test_an_image_with_nothing_to_certify(docker, plain_python):
    certificate = docker.json("verify", plain_python, code=1)
    assert (certificate["level"], list(failures(certificate))) == (None, ["frameworks"])
    bare = docker.json("base")["ref"]
    assert "No Python" in docker.json("verify", bare, code=2)["error"]["message"]
    error = docker.json("verify", bare, "--python-path", "/no/python", code=2)["error"]
    assert "/no/python" in error["message"]
