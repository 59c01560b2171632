"""Images for linux/arm64 on an x86-64 machine, where the embedded engine uses a QEMU from PATH."""

import os
import shutil
import struct

import pytest

from envbuild.engines.build_spec import BuildSpec
from envbuild.engines.container_job import ContainerJob
from envbuild.engines.discovery import find_engine
from envbuild.engines.gpu.cuinit_program import generate_cuinit_program
from envbuild.engines.platforms import QEMU_ARM_CPU, can_run_platform, require_platform
from envbuild.image.base_image import ensure_named_base
from envbuild.indexes.settings import Sources
from envbuild.model.platform import LINUX_AMD64, LINUX_ARM64
from envbuild.util.errors import BadInputError
from envbuild.util.file_writing import write_files
from envbuild.util.progress import SILENT
from envbuild.util.resources import PACKAGE_DIR, data_path
from tests.support.cuda_wheels import cuda_library
from tests.support.emulation import find_qemu, has_system_emulator, write_arm_system
from tests.support.marks import large
from tests.support.user import check, failures, statuses

GH200 = ("--gpu", "GH200", "--driver", "580")
slow = pytest.mark.timeout(4 * 3600)
IMAGE = "localhost/envbuild-test-arm:1"
DOCKERFILE = """
FROM localhost/envbuild-test-arm:system
ENV PATH=/opt/env/bin:/usr/bin
COPY site {site}
COPY tools /tools
RUN ["python", "-IS", "/tools/offline.py", "python", "-S", "/tools/step.py"]
"""
# The step tries the network, and gives the cuInit program a stub of the driver to call.
STEP = """
import os, socket
from workloads.probes import driver_stub
try:
    socket.socket()
except OSError as error:
    print(os.uname().machine, error.strerror, flush=True)
with open("/tmp/libcuda.so.1", "wb") as stub:
    stub.write(driver_stub.build_stub_library(["cuInit", "cuDeviceGetCount"]))
os.system("LD_LIBRARY_PATH=/tmp /lib/ld-linux-aarch64.so.1 /tools/cuinit; echo exit $?")
import run_step
print("a run step gets", run_step.make_environment()["QEMU_CPU"])
"""
PRINT_SME = "import ctypes; print('SME', ctypes.CDLL(None).getauxval(26) >> 23 & 1)"


@pytest.fixture
def arm_user(embedded, tmp_path):
    """A user of the embedded engine, with only a static QEMU on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/qemu-aarch64").symlink_to(find_qemu())
    return embedded.with_env(PATH=f"{tmp_path / 'bin'}{os.pathsep}{embedded.env['PATH']}")


def write_context(folder, site):
    library = bytearray(cuda_library("sm_90", needs=()))
    struct.pack_into("<H", library, 18, 183)
    templates = data_path("templates")
    info = "site/kernels-1.0.dist-info"
    files = {
        "Dockerfile": DOCKERFILE.format(site=site).encode(),
        "site/kernels/__init__.py": b"",
        "site/kernels/libkernels.so": bytes(library),
        f"{info}/METADATA": b"Metadata-Version: 2.1\nName: kernels\nVersion: 1.0\n",
        f"{info}/RECORD": b"kernels/__init__.py,,\nkernels/libkernels.so,,\n",
        f"{info}/REQUESTED": b"",
        "tools/offline.py": (templates / "installers/offline.py").read_bytes(),
        "tools/step.py": STEP.encode(),
        "tools/run_step.py": (templates / "application/steps/run_step.py").read_bytes(),
        "tools/cuinit": generate_cuinit_program(LINUX_ARM64),
    }
    folder.mkdir()
    write_files(files, folder)
    shutil.copytree(PACKAGE_DIR / "workloads", folder / "tools/workloads")


def test_an_arm_image_is_built_audited_and_run_with_no_setup(arm_user, tmp_path, monkeypatch):
    for name in ("PATH", "ENVBUILD_HOME"):
        monkeypatch.setenv(name, arm_user.env[name])
    was_registered = has_system_emulator()
    archive, site = write_arm_system(tmp_path)
    write_context(tmp_path / "context", site)
    with find_engine("embedded") as engine:
        require_platform(engine, LINUX_ARM64)
        assert has_system_emulator() == was_registered
        engine.import_filesystem(archive, "localhost/envbuild-test-arm:system", LINUX_ARM64)
        spec = BuildSpec(tmp_path / "context", IMAGE, {}, {}, "linux/arm64", host_network=True)
        output = "".join(engine.build(spec, Sources.discover(), SILENT))
        assert "aarch64 Network is unreachable\ncuInit 34, devices 0\nexit 1\n" in output
        assert f"a run step gets {QEMU_ARM_CPU}\n" in output
        # With SME, NumPy's matrix products are wrong under QEMU.
        assert engine.run(ContainerJob(IMAGE, ["python", "-c", PRINT_SME], 600)).stdout == "SME 0\n"
        with pytest.raises(BadInputError, match="is for linux/arm64, but the image to build"):
            ensure_named_base(engine, IMAGE, LINUX_AMD64, SILENT)

    certificate = arm_user.json("verify", IMAGE, *GH200, "--python-path", "python")
    assert (certificate["level"], certificate["target"]["platform"]) == ("audited", "linux/arm64")
    assert "sm_90" in check(certificate, "kernels kernels")["detail"]
    assert (certificate["host"]["emulated"], certificate["host"]["gpu"]) == (True, None)
    assert any("under emulation" in line for line in certificate["not_tested"])
    assert "gets no GPU" in arm_user("run", IMAGE, "--", "sh", "-c", "exit 7", code=7).stderr
    assert arm_user("run", IMAGE, "--", "python", "-c", PRINT_SME).stdout == "SME 0\n"
    platforms = arm_user.json("doctor", code=None)["platforms"]
    assert platforms == {"linux/amd64": "native", "linux/arm64": "emulated"}
    arm_user.engine("rmi", IMAGE, "localhost/envbuild-test-arm:system")


def test_docker_is_asked_whether_it_has_an_emulator(docker, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker.env["DOCKER_HOST"])
    with find_engine("docker") as engine:
        before = {image.id for image in engine.images()}
        assert can_run_platform(engine, LINUX_ARM64) == has_system_emulator()
        assert {image.id for image in engine.images()} == before


@large
@slow
def test_the_smallest_stack_is_made_beside_an_x86_image(arm_user, tmp_path):
    request = ("make", "--python", "3.12", "markupsafe")
    x86 = arm_user.json(*request)["image"]["ref"]
    certificate = arm_user.json(*request, "--platform", "linux/arm64")
    arm = certificate["image"]["ref"]
    assert (certificate["status"], certificate["host"]["emulated"]) == ("passed", True)
    program = "import platform, markupsafe._speedups; print(platform.machine())"
    assert [arm_user.python(ref, program) for ref in (x86, arm)] == ["x86_64", "aarch64"]
    assert "is for linux/arm64" in arm_user("verify", arm, "--gpu", "T4", code=2).stderr

    arm_user("export", arm, "-o", tmp_path / "arm.cdx.json")
    sbom = (tmp_path / "arm.cdx.json").read_text()
    assert "arch=arm64" in sbom
    assert "amd64" not in sbom
    arm_user("prune", arm)
    assert arm_user.python(x86, program) == "x86_64"


@large
@slow
def test_cupy_is_audited(arm_user):
    certificate = arm_user.json(
        "make", "cupy-cuda12x==13.6.0", "numpy==1.26.4", "--python", "3.12", *GH200
    )
    assert (certificate["status"], certificate["level"]) == ("passed", "audited")
    arm_user("prune", certificate["image"]["ref"])


@large
@slow
def test_torch_gives_right_answers(arm_user):
    certificate = arm_user.json("make", "torch", *GH200, "--require", "cpu")
    assert (certificate["level"], failures(certificate)) == ("cpu", {})
    assert {"torch kernels", "torch conv", "torch train"} <= set(statuses(certificate))
    arm_user("prune", certificate["image"]["ref"])
