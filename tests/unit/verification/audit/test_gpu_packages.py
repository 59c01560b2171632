"""Packages with GPU code are judged whoever asked for them, with the real probes on real files."""

import struct
import sys
from pathlib import Path

import pytest

from envbuild.model.target import Target
from envbuild.verification.verify_image import verify_local
from tests.support.environments import Venv
from tests.support.gpu import compile_library
from tests.unit.verification.observed import PLAIN, Found, Seen, binary, library
from tests.unit.workloads.probes.test_fatbin import container, entry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the probes read ELF files")

OPENS_CUBLAS = 'const char *opened_on_a_gpu = "libcublas.so.12";'


def with_kernels(*targets):
    """C source for a library that has device code for these targets."""
    content = container(*map(entry, targets))
    numbers = ",".join(map(str, struct.unpack(f"{len(content)}B", content)))
    return f'__attribute__((section(".nv_fatbin"))) const unsigned char code[] = {{{numbers}}};'


class Project:
    """An environment with the pure-Python package ``app``, which requires ``engine``."""

    def __init__(self, folder):
        self.venv = Venv.create(folder / "venv")
        self.system = folder / "system"
        self.venv.record("app", "1.0", requires=["engine"])

    def add_engine(self, source, needs=(), code=""):
        path = compile_library(self.venv.site / "engine/libengine.so", source, needs)
        path.with_name("__init__.py").write_text(code)
        record = self.venv.record("engine", "1.0") / "RECORD"
        record.write_text("engine/__init__.py,,\nengine/libengine.so,,\n")

    def verdicts(self, gpu="T4"):
        certificate = verify_local(self.venv.folder, Target.parse([gpu]), gpus="none")
        return {c.name: (c.status, c.cause) for c in certificate.checks if "engine" in c.name}


@pytest.fixture
def project(tmp_path, monkeypatch):
    found = Project(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(found.system))
    return found


def test_a_dependency_without_kernels_or_cublas_fails_for_both(project):
    project.add_engine(with_kernels(60, 75) + OPENS_CUBLAS)
    assert project.verdicts("K80") == {
        "engine kernels": ("failed", "arch-unsupported"),
        "engine libraries": ("failed", "library-missing"),
        "import engine": ("passed", None),
    }


def test_a_library_that_the_package_loads_by_its_path_counts_and_needs_kernels_too(project):
    cublas = compile_library(Path(project.venv.site, "nvidia/libcublas.so.12"), with_kernels(75))
    preload = f"import ctypes; ctypes.CDLL({str(cublas)!r})"
    project.add_engine(with_kernels(60, 75) + OPENS_CUBLAS, code=preload)
    assert set(project.verdicts("T4").values()) == {("passed", None)}
    assert project.verdicts("P100")["engine libraries"] == ("failed", "arch-unsupported")


def test_a_cudnn_that_lacks_its_parts_fails_although_the_import_needs_a_driver(project):
    cudnn = compile_library(project.system / "libcudnn-463fd6d5.so.8.9.7", "")
    needs_driver = "raise RuntimeError('libnvidia-encode.so.1: cannot open shared object file')"
    project.add_engine(with_kernels(75), needs=[cudnn], code=needs_driver)
    verdicts = project.verdicts()
    assert verdicts["engine libraries"] == ("failed", "library-missing")
    assert verdicts["import engine"] == ("warning", "driver-unavailable")


def test_the_kernels_of_a_program_are_judged_like_a_librarys(project):
    compile_library(project.venv.folder / "bin/engine-server", with_kernels(80))
    (project.venv.folder / "bin/notes").write_text("")
    record = project.venv.record("engine", "1.0") / "RECORD"
    record.write_text("../../../bin/engine-server,,\n../../../bin/notes,,\n")
    assert project.verdicts("T4")["engine kernels"] == ("failed", "arch-unsupported")
    assert project.verdicts("A100")["engine kernels"] == ("passed", None)


def need(soname, found=True, linked=True):
    return {"soname": soname, "path": f"/{soname}" if found else None, "linked": linked}


def dependency(files, seen=None, name="engine", targets="sm_75"):
    """What the probes report of a package whose binaries need these libraries."""
    seen = seen or Seen()
    seen.set("binaries", binaries=[binary(file, targets, package=name) for file in files])
    needs = [{"path": f"/{file}", "needs": wanted} for file, wanted in files.items()]
    return seen.set(f"import {name}", modules=[name], gpu_binaries=needs)


@pytest.mark.parametrize("kind", [Seen, Found])
def test_a_dependency_narrows_what_the_image_serves(kind):
    seen = dependency({"a.so": []}, kind(), targets="sm_80")
    assert seen.verdict("engine kernels") == ("failed", "arch-unsupported")
    assert seen.certificate("A100").serves.compute_capabilities[0] == "8.0"


def test_a_missing_architecture_is_the_cause_where_no_driver_would_help():
    seen = Seen(PLAIN).set("binaries", binaries=[binary("a.so", package="engine", runtime="12.0")])
    assert seen.verdict("engine kernels", "K80", driver=None) == ("failed", "arch-unsupported")


@pytest.mark.parametrize("name", ["torch", "nvidia-cusparselt-cu12", "nccl-extensions", "torchao"])
def test_optional_kernels_for_newer_gpus_only_warn(name):
    certificate = dependency({"a.so": []}, name=name, targets="sm_80").certificate()
    assert (certificate.status, certificate.level) == ("passed", "cpu")


def test_a_package_is_not_nvidias_for_having_cuda_in_its_name():
    seen = dependency({"a.so": []}, name="cuda-kernels", targets="sm_80")
    assert seen.verdict("cuda-kernels kernels") == ("failed", "arch-unsupported")


def test_the_package_that_holds_the_frameworks_binaries_is_the_framework():
    own = binary("libtorch_cuda.so", package="libtorch")
    seen = Seen().set("torch kernels", binaries=[own])
    seen.set("binaries", binaries=[own, binary("linalg.so", "sm_80", package="libtorch")])
    assert "libtorch kernels" not in seen.names()


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"a.so": [need("libcublas.so.11", False)], "b.so": [need("libcublas.so.12")]}, "passed"),
        ({"a.so": [need("libcublas.so.11", False, False), need("libcublas.so.12")]}, "passed"),
        ({"a.so": [need("libcublas.so.11", False)], "b.so": []}, "failed"),
        ({"a.so": [need("libcufft.so.11", False)]}, "failed"),
        ({"a.so": [need("libcufft.so.11", False)], "b.so": []}, "warning"),
        ({"a.so": [need("libcufft.so.11", False, False)]}, "warning"),
    ],
    ids=[
        "a build for each CUDA",
        "either release by name",
        "an essential one",
        "no binary loads",
        "one binary does not load",
        "an optional one by name",
    ],
)
def test_which_missing_libraries_fail(files, status):
    assert dependency(files).check("engine libraries").status == status


def test_a_library_that_only_the_frameworks_import_brings_is_a_warning():
    seen = dependency({"a.so": [need("libcudnn.so.9", False, False)]})
    seen.set("torch import", libraries=[library("cudart"), library("cudnn")])
    check = seen.check("engine libraries")
    assert (check.status, "once torch has loaded it" in check.detail) == ("warning", True)


def test_libraries_that_the_matrix_calls_optional_only_warn():
    seen = dependency({"a.so": [need("libcublas.so.12", False, False)]}, name="tensorrt-cu12-libs")
    assert seen.check("tensorrt-cu12-libs libraries").status == "warning"


def test_an_image_with_no_framework_and_no_target_may_be_meant_for_the_cpu():
    seen = dependency({"a.so": [need("libcublas.so.12", False, False)]}, Seen(PLAIN))
    assert seen.check("engine libraries", None, driver=None).status == "warning"
    failure = seen.check("engine libraries")
    assert (failure.status, "nvidia-cublas-cu12" in failure.detail) == ("failed", True)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("OSError: libcudart.so.13: cannot open shared object file", "failed"),
        ("OSError: libavutil.so.56: cannot open shared object file", "warning"),
        ("ModuleNotFoundError: No module named 'plotting_extra'", "warning"),
    ],
)
def test_a_dependency_that_does_not_import_fails_for_a_fault_of_the_gpu_stack(error, status):
    seen = dependency({"a.so": []}).end("import engine", "failed", error)
    assert seen.check("import engine").status == status


def test_the_driver_is_checked_for_a_gpu_package_with_no_framework():
    seen = dependency({"a.so": []}, Seen(PLAIN)).set("driver files", compat=["575.57.08"])
    assert seen.verdict("forward compatibility", "RTX 2080", driver="550")[0] == "failed"
    assert seen.verdict("driver", "RTX 5090", driver="550") == ("failed", "driver-too-old")


@pytest.mark.parametrize(
    ("soname", "requirement"),
    [("libcudnn.so.9", "'nvidia-cudnn-cu12==9.*'"), ("libcudnn.so", "nvidia-cudnn-cu12")],
)
def test_the_wheel_suggested_for_a_missing_cudnn_is_a_valid_requirement(soname, requirement):
    seen = dependency({"a.so": [need("libcublas.so.12"), need(soname, False)]}, Seen(PLAIN))
    assert f"Add {requirement} to the requirements" in seen.check("engine libraries").detail
