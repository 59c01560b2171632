"""Step 1: ``doctor`` describes this machine, and every framework on it reaches the level gpu."""

import pytest

from tests.gpu.commands import assert_passed

pytestmark = pytest.mark.gpu

# A workload that hangs must leave time for the others, and for the certificate.
TIME_LIMIT = ("--time-limit", "150")


@pytest.fixture(scope="module")
def doctor(shell):
    return shell.envbuild("doctor", "--json", code=None).json()


def test_doctor_offers_stacks(doctor):
    assert any(offer["stack"] for offer in doctor["frameworks"]), doctor["problems"]


def test_doctor_sees_the_gpus_that_the_driver_has(gpus, doctor):
    seen = {gpu["compute_capability"] for gpu in doctor["gpus"]}
    assert seen >= {gpu["capability"] for gpu in gpus}
    assert doctor["driver"]
    # Step 3 tries the engine, and tells its faults from what the machine forbids.
    errors = [problem for problem in doctor["problems"] if problem["severity"] == "error"]
    assert [error for error in errors if error["cause"] != "engine"] == []


def test_every_framework_reaches_the_gpu(gpus, frameworks, shell, python):
    options = ("--require", "gpu", "--workloads", "full", *TIME_LIMIT)
    certificate = shell.verify("--local", "--python-path", python, *options)
    assert_passed(certificate)
    assert certificate["level"] == "gpu"
    assert certificate["host"]["gpu"]["compute_capability"] in {gpu["capability"] for gpu in gpus}
    checks = certificate["checks"]
    passed = {check["name"] for check in checks if check["status"] == "passed"}
    cpu_builds = [check["detail"] for check in checks if check["cause"] == "cpu-only-build"]
    for name in frameworks:
        assert f"{name} matmul" in passed or any(name in detail for detail in cpu_builds)
