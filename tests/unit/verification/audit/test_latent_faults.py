"""Faults that show only on a GPU, or only when an engine starts the image."""

import pytest

from tests.unit.verification.observed import Found, Seen, binary


def part(name, **changes):
    return {"soname": f"libcudnn_{name}.so.9", "path": f"/libcudnn_{name}.so.9"} | changes


@pytest.mark.parametrize("kind", [Seen, Found])
@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"built_with_cudnn": "9.5.9"}, ("passed", None)),
        ({"built_with_cudnn": "9.10"}, ("failed", "cudnn-mismatch")),
        ({"cudnn_parts": [part("ops")]}, ("passed", None)),
        ({"cudnn_parts": [part("ops", path=None)]}, ("failed", "library-missing")),
        ({"cudnn_parts": [part("ops", stray=True)]}, ("failed", "cudnn-mismatch")),
        ({"cudnn_parts": [part("ops", unmet=["libz.so.1"])]}, ("failed", "library-missing")),
        ({"cudnn_parts": [part("adv", path=None, optional=True)]}, ("warning", "library-missing")),
        ({"lacking": ["libcublas.so.12"]}, ("warning", "library-missing")),
        ({"faults": ["a was built for another release than b"]}, ("failed", "extension-abi")),
    ],
)
def test_the_libraries_that_a_gpu_would_need(kind, facts, expected):
    assert kind().set("torch import", **facts).verdict("CUDA libraries") == expected


@pytest.mark.parametrize(
    ("there", "cause"),
    [
        ([], "library-missing"),
        (["libcudnn_ops_infer.so.8"], "cudnn-mismatch"),
        (["libcudnn_ops_infer.so.8", "libcudnn_ops.so.9"], "library-missing"),
    ],
)
def test_a_cudnn_of_another_major_release_is_the_wrong_one(there, cause):
    seen = Found().end("torch import", "failed", "libcudnn.so.9: cannot open shared object file")
    assert (
        seen.set("binaries", binaries=list(map(binary, there))).check("import torch").cause == cause
    )


def test_a_numpy_that_the_framework_cannot_use_fails_the_audit():
    seen = Seen().set("torch import", numpy_error="Numpy is not available")
    assert (seen.verdict("import torch"), seen.certificate().level) == (
        ("failed", "numpy-abi"),
        "built",
    )


LOADS, LACKS = {"file": "a.so", "loads": True}, {"file": "b.so", "loads": False, "lacks": "_ZN3c10"}


@pytest.mark.parametrize(
    ("name", "wants", "files", "status"),
    [
        ("six", ["torch>=2"], [LOADS], "passed"),
        ("six", ["torch==2.7.1+cu126"], [LOADS], "passed"),
        ("six", ["torch (==2.6.0)"], [LOADS], "warning"),
        ("six", [], [LACKS], "failed"),
        ("six", [], [LOADS, LACKS], "warning"),
        ("six", ["torch==2.6.0"], [LOADS, LACKS], "failed"),
        ("unnamed", [], [LACKS], "warning"),
    ],
)
def test_an_extension_for_another_release(name, wants, files, status):
    seen = Seen().set("torch extensions", packages=[{"name": name, "wants": wants, "files": files}])
    cause = None if status == "passed" else "extension-abi"
    assert seen.verdict(f"{name} extensions") == (status, cause)


@pytest.mark.parametrize(
    ("name", "stub", "setting", "expected"),
    [
        ("libcuda.so.1", True, {}, [("failed", "driver-unavailable")]),
        ("libcuda.so", True, {}, [("warning", "driver-unavailable")]),
        ("libcuda.so.1", False, {}, [("warning", "driver-mismatch")]),
        ("libcuda.so.1", False, {"is_image": False}, []),
    ],
)
def test_files_that_pass_for_the_driver(name, stub, setting, expected):
    seen = Seen().set("driver files", libraries=[{"name": name, "path": "/a", "stub": stub}])
    checks = seen.certificate(**setting).checks
    assert [(c.status, c.cause) for c in checks if c.name == "driver files"] == expected


NVIDIAS = "cuda>=12.6 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=550,driver<551"


@pytest.mark.parametrize(
    ("variables", "gpu", "driver", "starts"),
    [
        ({"NVIDIA_REQUIRE_CUDA": NVIDIAS}, "RTX 4090", "560.35.03", True),
        ({"NVIDIA_REQUIRE_CUDA": NVIDIAS}, "RTX 4090", "535", False),
        ({"NVIDIA_REQUIRE_CUDA": NVIDIAS}, "T4", "535.104.05", True),
        ({"NVIDIA_REQUIRE_CUDA": NVIDIAS}, "T4", "545", False),
        ({"NVIDIA_REQUIRE_CUDA": NVIDIAS, "NVIDIA_DISABLE_REQUIRE": "true"}, "T4", "545", True),
        ({"NVIDIA_REQUIRE_ARCH": "arch>=8.0"}, "T4", "580", False),
        ({"NVIDIA_REQUIRE_CUDA": ""}, "T4", "535", True),
    ],
)
def test_whether_nvidias_runtime_would_start_the_image(variables, gpu, driver, starts):
    assert (
        "container start" not in Found().names(gpu, driver=driver, variables=variables)
    ) == starts


def test_a_requirement_that_cdi_ignores_does_not_fail_the_image():
    certificate = Found().certificate(
        "RTX 4090", driver="535", variables={"NVIDIA_REQUIRE_CUDA": NVIDIAS}
    )
    [check] = [check for check in certificate.checks if check.name == "container start"]
    assert (check.status, check.cause) == ("warning", "driver-too-old")
    assert (certificate.status, certificate.level) == ("passed", "cpu")


def test_an_unnamed_package_fails_for_its_extension_only_if_it_has_kernels():
    seen = Seen().set("torch extensions", packages=[{"name": "x", "wants": [], "files": [LACKS]}])
    seen.set("binaries", binaries=[binary("b.so", package="x")])
    assert seen.verdict("x extensions") == ("failed", "extension-abi")


@pytest.mark.parametrize("error", ["cudaErrorInsufficientDriver", "0 active drivers ([])"])
def test_a_package_that_looks_for_a_gpu_at_import_is_untested_without_one(error):
    seen = Seen().end("import six", "failed", error)
    assert seen.verdict("import six") == ("warning", "driver-unavailable")


def test_a_complaint_about_numpy_at_import_warns_and_explains_a_later_crash():
    seen = Seen().set("torch import", numpy_complained=True)
    assert (seen.verdict("import torch"), seen.certificate().level) == (
        ("warning", "numpy-abi"),
        "cpu",
    )
    assert seen.end("torch conv", "failed", "SIGSEGV").check("torch conv").cause == "numpy-abi"
