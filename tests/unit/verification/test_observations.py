import pytest

from envbuild.cli.output.summaries import show_certificate
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.target import Target
from envbuild.verification.observations import JobResult
from tests.unit.verification.observed import Found

[T4] = Target.parse(["T4"], "580").machines


@pytest.mark.parametrize(
    ("detail", "cause"),
    [
        ("WrongResult: the product is off by 0.02", "wrong-result"),
        ("CUDA error: no kernel image is available for execution", "arch-unsupported"),
        ("NVRTC: error: invalid value for --gpu-architecture (-arch)", "arch-unsupported"),
        ("the provided PTX was compiled with an unsupported toolchain", "ptx-too-new"),
        ("The NVIDIA driver on your system is too old (found version 11040)", "driver-too-old"),
        ("CUDARuntimeError: cudaErrorSystemDriverMismatch", "driver-mismatch"),
        ("RuntimeError: Found no NVIDIA driver on your system", "driver-unavailable"),
        ("CUDA-capable device(s) is/are busy or unavailable", "driver-unavailable"),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "out-of-memory"),
        ("an illegal memory access was encountered", "illegal-memory-access"),
        ("cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", "cudnn-mismatch"),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", "cudnn-bad-param"),
        ("RuntimeError: Numpy is not available", "numpy-abi"),
        ("'builtin_function_or_method' object has no attribute '_tf_api_names'", "numpy-abi"),
        ("AssertionError: Torch not compiled with CUDA enabled", "cpu-only-build"),
        ("operator torchvision::nms does not exist", "extension-abi"),
        ("ImportError: libcublas.so.13: cannot open shared object file", "library-missing"),
        ("libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4", "library-conflict"),
        ("InvalidCxxCompiler: No working C++ compiler found", "toolchain"),
        ("ModuleNotFoundError: No module named 'six'", "unknown"),
        ("no end after 180 s", "unknown"),
    ],
)
def test_the_cause_in_an_error(detail, cause):
    assert JobResult("job", "failed", detail).to_failed_check("check").cause == cause


def test_the_output_counts_only_where_the_error_shows_nothing():
    said = "CUDA out of memory"
    assert (
        JobResult("job", "failed", "crash", output=said).to_failed_check("").cause
        == "out-of-memory"
    )
    assert (
        JobResult("job", "failed", "WrongResult:", output=said).to_failed_check("").cause
        == "wrong-result"
    )


@pytest.mark.parametrize(("gpu", "cause"), [(None, "unknown"), (T4, "driver-unavailable")])
def test_a_warning_that_there_is_no_gpu_explains_no_failure_on_the_cpu(gpu, cause):
    seen = Found(gpu=gpu)
    output = "W cuda_driver.cc:326] failed call to cuInit: UNKNOWN ERROR (303)\nAborted"
    seen.results["torch train"] = JobResult("torch train", "failed", "signal 6", output=output)
    assert seen.verdict("torch train") == ("failed", cause)


def test_a_workloads_error_is_neither_guessed_at_nor_blamed_on_the_user():
    for detail in ("CUDNN_STATUS_INTERNAL_ERROR", "mat1 and mat2 shapes cannot be multiplied"):
        assert JobResult("job", "failed", detail).to_failed_check("").cause == "unknown"


def test_a_failed_check_has_its_frameworks_advice_and_it_is_printed(capsys):
    certificate = Found().end("torch import", "failed", "CUDA out of memory").certificate()
    advised = {check.name: check.advice for check in certificate.checks if check.advice}
    assert list(advised) == ["import torch"]
    assert "torch.no_grad" in advised["import torch"][0]
    show_certificate(certificate, False, None, matrix=load_shipped_matrix())
    assert f"Fix         {advised['import torch'][0]}" in capsys.readouterr().out
