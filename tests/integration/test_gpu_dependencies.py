"""``make`` with a GPU package that comes in only as a dependency."""

import zipfile

import pytest

from tests.support.gpu import compile_library
from tests.support.user import failures
from tests.support.wheels import write_wheel
from tests.unit.verification.audit.test_gpu_packages import OPENS_CUBLAS, with_kernels

pytestmark = pytest.mark.usefixtures("no_gpu")


def add_library(wheel, member, source, folder):
    """Compile a library into a wheel, and list it in the wheel's record."""
    content = compile_library(folder / member, source).read_bytes()
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    record = next(name for name in files if name.endswith("/RECORD"))
    files[record] += f"{member},,{len(content)}\n".encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in (files | {member: content}).items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return wheel


def test_a_dependency_is_audited_and_finds_the_nvidia_wheel_beside_it(
    docker, index, small, tmp_path
):
    engine = index.add("ebtest-engine", "1.0")
    add_library(engine, "ebtest_engine/libengine.so", with_kernels(75) + OPENS_CUBLAS, tmp_path)
    app = write_wheel(tmp_path, "ebtest-app", "1.0", requires=["ebtest-engine"])
    [problem] = docker.json("make", *small, app, "--gpu", "K80", code=1)["problems"]
    assert problem["cause"] == "arch-unsupported"
    assert problem["message"].startswith("ebtest-app 1.0 needs ebtest-engine")

    cublas = write_wheel(tmp_path, "nvidia-cublas-cu12", "12.0", module="nvidia")
    add_library(cublas, "nvidia/cublas/lib/libcublas.so.12", with_kernels(75), tmp_path)
    certificate = docker.json("make", *small, app, cublas, "--gpu", "T4")
    details = {check["name"]: check["detail"] for check in certificate["checks"]}
    assert details["ebtest-engine libraries"] == "it finds libcublas.so.12"

    refused = docker.json("verify", certificate["image"]["ref"], "--gpu", "K80", code=1)
    assert failures(refused)["ebtest-engine kernels"] == "arch-unsupported"
