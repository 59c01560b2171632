import pytest

from envbuild.model.target import Machine
from tests.unit.verification.observed import CUPY, KERNELS, Seen, library


def verdict(check):
    return check.status, check.cause


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"version": "2.7.1+cu126", "cuda": "12.6"}, ("passed", None)),
        ({"cpu_only": True}, ("failed", "cpu-only-build")),
        ({"cuda": "11.8"}, ("failed", "library-conflict")),
        ({"version": "2.8.0"}, ("failed", "unknown")),
        ({"version": "nonsense"}, ("failed", "unknown")),
    ],
)
def test_the_framework_must_be_the_locked_one(facts, expected):
    assert verdict(Seen().set("torch import", **facts).check("import torch")) == expected


def libraries(*found):
    return Seen().set("torch import", libraries=list(found)).check("CUDA libraries")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("cudart", {"error": "libcudart.so.12: file too short"}, "library-missing"),
        ("cudart", {"error": "undefined symbol: cudaFoo"}, "library-conflict"),
        ("cudart", {"loaded": ["/usr/libcudart.so"]}, "library-conflict"),
        (
            "cudart",
            {"loaded": ["/cuda/libcudart.so.12.6", "/usr/libcudart.so"]},
            "library-conflict",
        ),
        ("cudart", {"version": "12.4"}, "library-conflict"),
        ("cudart", {"version": "12.4", "bundled": True}, "library-conflict"),
        ("cudnn", {"version": "9.29.0"}, "cudnn-mismatch"),
        ("cudnn", {"package": "nvidia-unlocked"}, "cudnn-mismatch"),
    ],
)
def test_a_wrong_library_fails(name, changes, cause):
    other = library("cudnn" if name == "cudart" else "cudart")
    assert verdict(libraries(library(name, **changes), other)) == ("failed", cause)


def test_a_library_that_the_stack_claims_must_be_there():
    assert verdict(libraries(library("cudart"))) == ("failed", "library-missing")


def test_a_version_that_was_not_read_is_not_claimed():
    check = libraries(library("cudart", version=None), library("cudnn"))
    assert check.detail == "2 load, with the lock's versions (cudnn 9.5.1); cudart gave no version"


def test_bundled_libraries_and_a_second_major_release_are_no_fault():
    bundled = [library(name, package="torch", bundled=True) for name in ("cudart", "cudnn")]
    older = library("cudart", version="11.8", package="six", bundled=True)
    assert libraries(older, *bundled).status == "passed"


@pytest.mark.parametrize(
    ("kernels", "gpus", "driver", "expected"),
    [
        (KERNELS, ["GTX 1080 Ti", "RTX 4090"], "580", ("passed", None)),
        (KERNELS, ["T4", "RTX 5090"], "580", ("failed", "arch-unsupported")),
        (["compute_75"], ["A100"], "580", ("warning", None)),
        (["compute_75"], ["A100"], "535", ("failed", "ptx-too-new")),
        ([], [None], None, ("failed", "cpu-only-build")),
    ],
)
def test_every_binary_needs_kernels_for_every_gpu(kernels, gpus, driver, expected):
    binaries = [{"file": "a.so", "kernels": KERNELS}, {"file": "b.so", "kernels": kernels}]
    seen = Seen().set("torch kernels", binaries=binaries)
    assert verdict(seen.check("torch kernels", *gpus, driver=driver)) == expected


def test_an_unreadable_binary_fails():
    seen = Seen().set("torch kernels", binaries=[{"file": "a.so", "error": "it is cut short"}])
    assert verdict(seen.check("torch kernels")) == ("failed", "library-missing")


def test_reading_no_binary_proves_nothing():
    found = Seen().set("torch kernels", binaries=[]).certificate()
    assert (found.level, found.serves) == ("built", None)


def test_what_it_serves_comes_from_the_binaries_not_the_matrix():
    seen = Seen().set("torch kernels", binaries=[{"file": "a.so", "kernels": ["sm_86"]}])
    assert seen.certificate().serves.compute_capabilities == ("8.6", "8.9")


@pytest.mark.parametrize(
    ("driver", "expected"),
    [("580", ("passed", None)), ("535", ("warning", None)), ("470", ("failed", "driver-too-old"))],
)
def test_the_targets_driver(driver, expected):
    assert verdict(Seen().check("driver", driver=driver)) == expected


def test_a_driver_that_nobody_named_is_called_assumed():
    assert "(assumed)" in Seen().check("driver", driver=None).detail


def test_the_compiler_must_answer_for_every_target():
    assert Seen(CUPY).check("cupy compiler", "T4").status == "passed"
    assert verdict(Seen(CUPY).check("cupy compiler", "T4", "A100")) == ("failed", "toolchain")


def test_an_import_that_needs_a_driver_is_untested_without_one_and_fails_with_one():
    lack = "libcuda.so.1: cannot open shared object file"
    without = Seen().end("import six", "skipped", lack)
    assert verdict(without.check("import six")) == ("warning", "driver-unavailable")
    assert "The check 'import six': it needs a driver." in without.certificate().not_tested
    with_one = Seen(gpu=Machine("Tesla T4", "7.5", "580")).end("import six", "skipped", lack)
    assert with_one.check("import six").status == "failed"
