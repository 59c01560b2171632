"""What is made of an environment that has no lock."""

import pytest
from msgspec import structs

from envbuild.model.stack import Stack
from tests.unit.verification.observed import TORCH, Found, binary, library

CUDNN = "/site/nvidia/cudnn/lib/libcudnn.so.9"


def loaded(name, path, version, **more):
    return library(name, path, version=version, **more) | {"own": None}


def using(*libraries, **facts):
    return Found().set("torch import", libraries=list(libraries), **facts)


def test_the_stack_is_what_was_found_and_the_lock_check_is_skipped():
    found = Found().set("torch import", version="2.7.1a0+git1234").certificate()
    assert (found.status, found.level, found.stack) == ("passed", "cpu", TORCH.stack)
    assert (found.checks[0].name, found.checks[0].status) == ("lock", "skipped")


def test_a_failed_audit_leaves_no_level_but_says_what_is_served():
    found = Found().certificate("RTX 5090")
    assert (found.level, found.serves.compute_capabilities[-1]) == (None, "9.0")


@pytest.mark.parametrize(
    ("runtime", "facts", "cuda"),
    [
        (loaded("cudart", "/libcudart.so.12", "12.8"), {"cuda": "12.5"}, "12.8"),
        (loaded("cudart", "/libcudart.so.11.0", None, package="x"), {"cuda": "11.7"}, "11.7"),
        (loaded("cudart", "/libcudart.so.11.2.152", None, package="the system"), {}, "11.2"),
        (loaded("cudart", "/libcudart.so.11.0", None), {}, "12.6"),
        (loaded("cudart", "/libcudart.so.12", "12.7"), {}, "12.7"),
    ],
)
def test_which_cuda_it_has(runtime, facts, cuda):
    assert using(runtime, **facts).certificate().stack.cuda == cuda


def test_a_cuda_that_is_newer_than_the_matrix_is_not_said_to_fit_a_driver():
    seen = using(loaded("cudart", "/libcudart.so.14", "14.1"))
    assert seen.certificate().stack.cuda == "14.1"
    assert seen.check("driver").status == "skipped"
    assert seen.certificate().serves is None


def test_a_release_that_the_matrix_lacks_is_judged_by_the_binaries_that_it_loads():
    seen = Found().set("torch import", version="9.0", binaries=[binary("libnew.so", "sm_90")])
    seen.set("torch kernels", binaries=[binary("libnew.so", "sm_90", pattern="/libnew.so")])
    assert seen.verdict("torch kernels") == ("failed", "arch-unsupported")
    assert seen.certificate("H100").level == "cpu"


def test_a_build_for_the_cpu_fails_alone_and_warns_beside_another():
    assert {c.cause for c in using(cpu_only=True).certificate().checks if c.status == "failed"} == {
        "cpu-only-build"
    }
    both = Stack({"torch": "2.7.1", "onnxruntime": "1.23.2"}, "3.12", "12.6", "9.5.1")
    seen = Found(structs.replace(TORCH, stack=both)).set("onnxruntime import", cpu_only=True)
    assert seen.verdict("import onnxruntime") == ("warning", "cpu-only-build")
    assert (seen.certificate().level, seen.certificate().stack) == ("cpu", TORCH.stack)


def test_only_named_packages_with_gpu_code_must_import():
    seen = Found().end("import six", "failed")
    assert seen.certificate().status == "failed"
    assert seen.set("census", compiled=[]).certificate().status == "passed"


@pytest.mark.parametrize(
    ("second", "status"),
    [
        (loaded("cudart", "/b/libcudart.so.11.0", None), "failed"),
        (loaded("cudart", "/b/libcudart.so.12", "12.1"), "failed"),
        (loaded("cudart", "/b/libcudart.so.12", "12.6"), "passed"),
        (loaded("cudnn", CUDNN, "9.5.1", cuda="11"), "failed"),
        (loaded("cudnn", CUDNN, "9.5.1", cuda="12"), "passed"),
    ],
)
def test_releases_that_clash_in_one_process(second, status):
    seen = using(loaded("cudart", "/a/libcudart.so.12", "12.6"), second)
    assert seen.verdict("CUDA libraries") == (
        status,
        "library-conflict" if status == "failed" else None,
    )


def recorded(path, *packages):
    return {"path": path, "packages": packages, "own": packages[0]}


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ([recorded(CUDNN, "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")], "failed"),
        ([recorded(CUDNN, "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")], "warning"),
        (
            [recorded("/a/libcufft.so.10", "a-cu11"), recorded("/a/libcufft.so.11", "a-cu12")],
            "warning",
        ),
        ([recorded("/other/libcudnn.so.9", "nvidia-cudnn-cu12")], "warning"),
    ],
    ids=["the other won", "its own won", "two majors", "the system's wins"],
)
def test_wheels_that_get_in_each_others_way(files, status):
    seen = using(library("cudart"), loaded("cudnn", CUDNN, "9.5.1"))
    assert "CUDA packages" not in seen.set("census", nvidia=[recorded(CUDNN, "a")]).names()
    assert seen.set("census", nvidia=files).verdict("CUDA packages") == (status, "library-conflict")


def test_nvidias_compatibility_driver_in_an_image_counts_for_data_centre_gpus():
    seen = Found().set("driver files", compat=["560.35.05"])
    assert seen.check("driver", "T4", driver="470").status == "warning"
    assert seen.check("driver", "RTX 2080", driver="470").status == "failed"


def beside_torch(name, release):
    stack = Stack({"torch": "2.7.1", name: release}, "3.12", "12.6", "9.5.1")
    return Found(structs.replace(TORCH, stack=stack))


def test_a_build_for_the_cpu_that_overwrote_the_one_for_the_gpu_fails():
    seen = beside_torch("onnxruntime", "1.23.2").set("onnxruntime import", cpu_only=True)
    seen.set("census", versions={"onnxruntime": "1.23.2", "onnxruntime-gpu": "1.23.2"})
    assert seen.verdict("import onnxruntime") == ("failed", "cpu-only-build")


def test_a_matlab_on_the_path_is_passed_over():
    found = beside_torch("matlab", "R2024b").certificate()
    assert (found.level, found.stack) == ("cpu", TORCH.stack)


def test_a_framework_whose_libraries_are_unknown_is_not_covered_by_another():
    seen = beside_torch("tensorflow", "2.19.0").set("tensorflow import", libraries=[])
    assert (seen.check("CUDA libraries").status, seen.certificate().level) == ("skipped", None)


def test_a_companion_counts_as_named():
    seen = Found().set("census", named=[], compiled=["torchvision"])
    assert seen.end("import torchvision", "failed").check("import torchvision").status == "failed"
