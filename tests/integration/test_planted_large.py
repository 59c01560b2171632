"""Faults planted in full-size images from plain Dockerfiles: ``pytest -m large -n 0``."""

import shutil

import pytest

from tests.support.daemons import need
from tests.support.marks import large
from tests.support.plain import SITE, append, pip
from tests.support.user import causes, check, failures

pytestmark = [large, pytest.mark.timeout(3600), pytest.mark.usefixtures("no_gpu")]

T4 = ("--gpu", "T4", "--driver", "580")
PASCAL = ("--gpu", "GTX 1080 Ti", "--driver", "580")


def passes(docker, image, *target, level="cpu"):
    certificate = docker.json("verify", image, *target)
    assert (certificate["status"], certificate["level"]) == ("passed", level)
    return certificate


def fails(docker, image, *target):
    return set(causes(docker.json("verify", image, *target, code=1)))


def test_torch(docker, plain, plain_python):
    bare = plain.build(plain_python, pip("torch==2.7.1"))
    assert "NumPy" in check(passes(docker, bare, *T4), "torch unet")["detail"]
    sound = plain.build(bare, pip("numpy", "torchvision==0.22.1", "xformers==0.0.31"))
    assert passes(docker, sound, level="audited")["serves"]["compute_capabilities"][-1] == "9.0"
    assert fails(docker, sound, "--gpu", "RTX 5090") == {"arch-unsupported"}
    volta = docker.json("verify", sound, "--gpu", "V100", code=1)
    assert failures(volta) == {"xformers kernels": "arch-unsupported"}
    for fault, cause in (
        (f"RUN rm -r {SITE}/nvidia/cudnn", "library-missing"),
        (f"RUN rm {SITE}/nvidia/cudnn/lib/libcudnn_cnn.so.9", "library-missing"),
        (pip("--no-deps", "nvidia-cudnn-cu12==9.1.0.70"), "cudnn-mismatch"),
        (pip("--no-deps", "nvidia-cudnn-cu12==8.9.7.29"), "cudnn-mismatch"),
        (pip("--no-deps", "nvidia-cudnn-cu11==9.5.1.17"), "library-conflict"),
        (pip("--no-deps", "xformers==0.0.28.post3"), "extension-abi"),
        (pip("--no-deps", "torchvision==0.19.1"), "extension-abi"),
        (
            append(f"{SITE}/torch/__init__.py", "matmul = lambda a, b, f=matmul: f(a, b) * 1.02"),
            "wrong-result",
        ),
    ):
        assert fails(docker, plain.build(bare if "cudnn" in fault else sound, fault), *T4) == {
            cause
        }


def test_tensorflow(docker, plain, plain_python):
    newest = plain.build(plain_python, pip("tensorflow[and-cuda]"))
    passes(docker, newest, *T4)
    found = docker.json("verify", newest, *PASCAL, code=1)
    assert failures(found) == {"library kernels": "arch-unsupported"}
    assert "libcudnn" in check(found, "library kernels")["detail"]
    passes(docker, plain.build(newest, pip("--no-deps", "nvidia-cudnn-cu12==9.10.2.21")), *PASCAL)
    for fault, cause in (
        (f"RUN rm -r {SITE}/nvidia/cudnn", "library-missing"),
        (pip("--no-deps", "nvidia-cudnn-cu12==9.1.0.70"), "cudnn-mismatch"),
    ):
        assert fails(docker, plain.build(newest, fault), *T4) == {cause}


@pytest.mark.parametrize("package", ["jax[cuda13]", "onnxruntime-gpu[cuda,cudnn]"])
def test_cuda_13(docker, plain, plain_python, package):
    image = plain.build(plain_python, pip(package))
    passes(docker, image, *T4)
    assert fails(docker, image, "--gpu", "T4", "--driver", "550") == {"driver-too-old"}
    assert fails(docker, plain.build(image, f"RUN rm -r {SITE}/nvidia/cudnn"), *T4) == {
        "library-missing"
    }


@pytest.mark.parametrize("package", ["jax", "tensorflow-cpu"])
def test_a_build_for_the_cpu(docker, plain, plain_python, package):
    assert fails(docker, plain.build(plain_python, pip(package)), *T4) == {"cpu-only-build"}


@pytest.mark.parametrize("package", ["torch==2.2.2", "tensorflow[and-cuda]==2.15.1"])
def test_numpy_2_under_an_old_framework(docker, plain, plain_python, package):
    sound = plain.build(plain_python, pip(package, "numpy<2"))
    passes(docker, sound, *T4)
    assert fails(docker, plain.build(sound, pip("--no-deps", "numpy>=2")), *T4) == {"numpy-abi"}


def conda(plain, base, packages, *lines):
    need(micromamba := shutil.which("micromamba"), "micromamba")
    create = "micromamba create -y --ssl-verify $SSL_CERT_FILE -p /opt/conda/envs/old"
    create += f" -c conda-forge pip {packages}"
    setup = ("COPY micromamba /usr/bin/", f"RUN {create} && micromamba clean -q -a -y")
    return plain.build(base, *setup, *lines, files=[micromamba])


def test_theano(docker, plain, plain_python):
    packages = "python=2.7 theano=1.0.4 pygpu=0.7.6 mako=1.1.6 sysroot_linux-64=2.17 libxcrypt"
    prefix = "/opt/conda/envs/old"
    without = conda(
        plain,
        plain_python,
        f"{packages} cudatoolkit=9.2 cudnn=7.6.5",
        f"ENV CPATH={prefix}/include",
        f"ENV THEANO_FLAGS=cxx={prefix}/bin/x86_64-conda-linux-gnu-g++",
        f"ENV THEANO_FLAGS=$THEANO_FLAGS,dnn.library_path={prefix}/lib,dnn.bin_path={prefix}/lib",
    )
    assert fails(docker, without, "--gpu", "K40c") == {"toolchain"}
    headers = ("nvidia-cuda-runtime-cu11==11.8.89", "nvidia-cuda-nvcc-cu11==11.8.89")
    path = f"ENV CPATH=$CPATH:{SITE}/nvidia/cuda_runtime/include:{SITE}/nvidia/cuda_nvcc/include"
    sound = passes(docker, plain.build(without, pip(*headers), path), "--gpu", "K40c")
    assert sound["stack"]["cudnn"] == "7.6.5"


def test_mxnet_gets_a_stub_for_the_checks_only(docker, plain, plain_python):
    image = conda(
        plain,
        plain_python,
        "python=3.8 cudatoolkit=11.2.2 cudnn=8.1.0.77 nccl=2.14.3.1",
        "RUN /opt/conda/envs/old/bin/pip install -q mxnet-cu112==1.9.1 numpy==1.23.5",
    )
    certificate = passes(docker, image, *T4)
    assert "stub" in check(certificate, "import mxnet")["detail"]
    assert certificate["stack"]["cuda"] == "11.2"
