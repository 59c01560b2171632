"""``verify --local`` on real virtual environments, with no engine."""

import json
import os
import sys
from pathlib import Path

import jsonschema
import pytest

from scripts import certificate_schema
from tests.support import gpu, tools
from tests.support.user import User, check, failures

pytestmark = pytest.mark.usefixtures("no_gpu")

CUPY = ("cupy-cuda12x==13.6.0", "numpy==1.26.4")
CUDA = ("nvidia-cuda-runtime-cu12==12.2.140", "nvidia-cuda-nvrtc-cu12==12.2.140")


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    if sys.version_info >= (3, 13):
        pytest.skip("these releases have no wheels for this Python")
    return tools.environment(tmp_path_factory.mktemp("local") / "an env [1]", *CUPY, *CUDA)


@pytest.fixture
def person(venv, tmp_path):
    """Someone with the environment active, its libraries on the path, and no engine."""
    libraries = os.pathsep.join(map(str, venv.glob("lib/*/site-packages/nvidia/*/lib")))
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "ENVBUILD_HOME": str(tmp_path / "home")}
    return User(env | {"VIRTUAL_ENV": str(venv), "LD_LIBRARY_PATH": libraries}, tmp_path)


def test_with_no_target_it_says_what_is_served(person, venv):
    certificate = person.json("verify", "--local")
    jsonschema.validate(certificate, json.loads(certificate_schema.PATH.read_text()))
    assert (certificate["level"], certificate["python"]) == ("audited", f"{venv}/bin/python")
    assert certificate["stack"]["frameworks"] == {"cupy": "13.6.0"}
    served = certificate["serves"]["compute_capabilities"]
    assert (served[0], served[-1], certificate["serves"]["min_driver"]) == (
        "5.0",
        "9.0",
        "525.60.13",
    )
    assert not list(Path(person.env["ENVBUILD_HOME"]).glob("data/*/*"))


def test_wheels_that_the_loader_would_not_find_fail(person, venv):
    lost = person.with_env(LD_LIBRARY_PATH="", VIRTUAL_ENV="")
    certificate = lost.json("verify", "--python-path", venv, "--gpu", "T4", code=1)
    assert failures(certificate)["CUDA libraries"] == "library-missing"
    assert (certificate["level"], certificate["serves"]) == (None, None)


def test_a_driver_that_computes_nothing_earns_no_gpu_certificate(person, tmp_path):
    driver = gpu.fake_driver(tmp_path / "driver", [("Tesla T4", "7.5")])
    person = person.with_env(LD_LIBRARY_PATH=f"{driver}:{person.env['LD_LIBRARY_PATH']}")
    certificate = person.json("verify", "--local", "--gpu", "T4", "--require", "gpu", code=1)
    assert certificate["level"] in (None, "audited")
    assert (certificate["host"]["gpu"], check(certificate, "cupy matmul")["status"]) == (
        None,
        "failed",
    )
    hidden = person.json("verify", "--local", "--gpu", "T4", "--gpus", "none", code=None)
    assert "--gpus none selects no GPU" in hidden["not_tested"][0]
