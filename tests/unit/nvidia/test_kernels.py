import pytest

from envbuild.nvidia.kernels import explain_missing_kernels, kernel_coverage


@pytest.mark.parametrize(
    ("kernels", "capability", "best"),
    [
        ("sm_86", "8.9", "native"),
        ("sm_86", "8.0", "none"),
        ("sm_86", "9.0", "none"),
        ("compute_86", "12.0", "ptx"),
        ("compute_86", "8.0", "none"),
        ("compute_75 sm_80", "8.6", "native"),
        ("sm_100a", "10.0", "native"),
        ("sm_100a", "10.3", "none"),
        ("compute_90a", "10.0", "none"),
        ("sm_100f", "10.3", "native"),
        ("compute_100f", "12.0", "none"),
    ],
)
def test_which_kernels_run_on_a_gpu(kernels, capability, best):
    assert kernel_coverage(kernels.split(), capability) == best


def test_why_no_kernel_runs():
    assert [
        explain_missing_kernels(["sm_100", "sm_75"], gpu) for gpu in ("6.1", "8.0", "12.0")
    ] == [
        "it starts at sm_75",
        "it has sm_75 sm_100",
        "it ends at sm_100",
    ]
