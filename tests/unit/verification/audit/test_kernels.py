"""The audit of every library's kernels: NVIDIA's, the named packages' and the rest."""

import pytest

from tests.unit.verification.observed import KERNELS, Seen, binary

NEW_CUDNN = binary("libcudnn_ops.so.9", "sm_75 sm_80 sm_90a sm_100f")


def loading(*binaries):
    return Seen().set("torch import", binaries=list(binaries))


def holding(*binaries):
    return Seen().set("binaries", binaries=list(binaries))


@pytest.mark.parametrize(
    ("gpu", "status"),
    [("T4", "passed"), ("H100", "passed"), ("10.3", "passed"), ("GTX 1080 Ti", "failed")],
)
def test_an_essential_library_needs_kernels_and_is_named(gpu, status):
    check = loading(binary("libcublas.so.12", "sm_60 compute_60"), NEW_CUDNN).check(
        "library kernels", gpu
    )
    assert check.status != "failed" or "libcudnn_ops.so.9 has no kernels" in check.detail
    assert (check.status == "failed") == (status == "failed")


def test_nvidias_libraries_count_with_any_kernel():
    lopsided = binary("libcublasLt-1a2b3c4d.so.12", "sm_75 sm_80", kernels=["sm_80"])
    assert loading(lopsided).verdict("library kernels") == ("passed", None)


def test_an_essential_library_narrows_what_is_served():
    assert loading(NEW_CUDNN).certificate().serves.compute_capabilities[0] == "7.5"
    assert Seen().certificate().serves.compute_capabilities[0] == "6.0"


def test_a_copy_that_is_not_loaded_only_warns():
    seen = holding(NEW_CUDNN)
    assert seen.verdict("other kernels", "GTX 1080 Ti") == ("warning", "arch-unsupported")
    assert seen.certificate("GTX 1080 Ti").level == "cpu"


def test_optional_libraries_warn_and_placeholders_do_not():
    seen = holding(
        binary("libcusparseLt.so.0", "sm_80 sm_90"),
        binary("libcufft.so.11", "sm_52"),
        binary("libcufile.so.0", "sm_60 sm_75 sm_80"),
    )
    detail = seen.check("other kernels").detail
    assert ("libcusparseLt" in detail, "libcufft" in detail, "libcufile" in detail) == (
        True,
        False,
        False,
    )
    assert seen.verdict("other kernels", "A100") == ("passed", None)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.so": "sm_75", "b.so": "sm_70"}, ("passed", None)),
        ({"a.so": "sm_75", "b.so": "sm_80"}, ("warning", None)),
        ({"a.so": "sm_90a", "b.so": "sm_80"}, ("failed", "arch-unsupported")),
        ({"a.so": "sm_80", "libnvjpeg.1a2b.so.12": "sm_70 sm_75"}, ("failed", "arch-unsupported")),
    ],
)
def test_a_named_package_fails_when_none_of_its_own_binaries_serves(files, expected):
    seen = holding(*(binary(file, targets, package="six") for file, targets in files.items()))
    assert seen.verdict("six kernels") == expected
    assert ("7.5" in seen.certificate().serves.compute_capabilities) == (expected[0] != "failed")


def test_a_named_package_that_has_only_a_few_kernels_for_the_gpu_warns():
    seen = holding(binary("a.so", "sm_75 sm_80", kernels=["sm_80"], package="six"))
    assert seen.verdict("six kernels") == ("warning", None)


def test_a_library_that_belongs_to_no_package_only_warns():
    seen = holding(binary("a.so", "sm_80"))
    assert seen.verdict("other kernels") == ("warning", "arch-unsupported")


@pytest.mark.parametrize(
    ("language", "expected"), [("8.2", ("warning", None)), ("8.3", ("failed", "ptx-too-new"))]
)
def test_ptx_is_judged_by_its_own_version_and_not_by_the_stacks_cuda(language, expected):
    old = binary("a.so", "compute_70", ptx={"compute_70": language})
    seen = Seen().set("torch kernels", binaries=[old])
    assert seen.verdict("torch kernels", driver="535") == expected


@pytest.mark.parametrize(
    ("seen", "name", "status"),
    [
        (loading(binary("libcublas.so.12", "", error="it is cut short")), "library", "failed"),
        (holding(binary("a.so", "", error="it is cut short", package="six")), "six", "failed"),
    ],
)
def test_a_damaged_library_that_matters_fails(seen, name, status):
    assert seen.verdict(f"{name} kernels", None, driver=None) == (status, "library-missing")


def test_any_other_damaged_library_is_a_finding():
    seen = holding(binary("liba.so", "", error="it is cut short"))
    assert seen.check("damaged libraries").detail == "/liba.so: it is cut short"


def test_a_scan_that_fails_holds_the_audit_back():
    assert Seen().end("binaries", "failed").certificate().level == "built"


def test_the_binaries_win_over_the_matrix_and_the_certificate_says_so():
    rebuilt = Seen().set("torch kernels", binaries=[binary("a.so", [*KERNELS, "sm_120"])])
    found = rebuilt.certificate("RTX 5090")
    assert (found.level, "sm_120. The binaries decide." in found.warnings[0]) == ("cpu", True)
    same = binary("a.so", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
    seen = Seen().set("torch kernels", binaries=[same])
    assert seen.certificate().warnings == ()
    [text] = seen.set("torch import", binaries=[NEW_CUDNN]).certificate().warnings
    assert "cuDNN 9.5.1 start at capability 5.0, and its binaries start at 7.5" in text


@pytest.mark.parametrize("shown", [{"runtime": "13.0"}, {"ptx": {"compute_120": "9.2"}}])
def test_a_named_package_for_a_newer_cuda_needs_its_driver(shown):
    seen = holding(binary("a.so", "sm_75 compute_120", package="six", **shown))
    assert seen.verdict("six kernels", driver="550") == ("failed", "driver-too-old")
    assert seen.check("six kernels", driver="580").status != "failed"
    assert seen.certificate().serves.min_driver == "580.65.06"


@pytest.mark.parametrize(
    ("runtimes", "status"), [(["11.0"], "warning"), (["11.0", "12.0"], "passed")]
)
def test_a_named_package_with_no_build_for_the_frameworks_cuda_warns(runtimes, status):
    seen = holding(*(binary(f"{r}.so", package="six", runtime=r) for r in runtimes))
    assert seen.check("six kernels").status == status


@pytest.mark.parametrize(
    ("gpu", "status"), [("K40c", "failed"), ("K80", "passed"), ("T4", "passed")]
)
def test_kernels_that_only_nvidias_static_libraries_have_do_not_count(gpu, status):
    seen = Seen().set("torch kernels", binaries=[binary("a.so", "sm_35 sm_37 sm_70 sm_75")])
    seen.set("torch import", compiled_for=["sm_37", "sm_70"], binaries=[binary("libcudnn.so.7")])
    assert seen.check("torch kernels", gpu, driver=None).status == status


@pytest.mark.parametrize(("held", "status"), [("sm_70 compute_37", "warning"), ("sm_70", "failed")])
def test_the_frameworks_own_ptx_counts_if_the_binary_holds_it(held, status):
    seen = Seen().set("torch kernels", binaries=[binary("a.so", held, kernels=["sm_70"])])
    seen.set("torch import", compiled_for=["sm_70", "compute_37"])
    assert seen.check("torch kernels", "A100").status == status
