import pytest

from envbuild.compatibility import rules
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.verdict import FITS
from envbuild.nvidia.kernels import explain_missing_kernels, kernel_coverage
from envbuild.nvidia.machines import parse_machine

MATRIX = load_shipped_matrix()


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


def causes(verdict):
    return [problem.cause for problem in verdict.problems]


@pytest.mark.parametrize(
    ("gpu", "driver", "found"),
    [
        ("RTX 5090", "565", ["driver-too-old"]),
        ("RTX 5090", "570", []),
        ("GTX 1080", "582.16", []),
        ("GTX 1080", "590", ["driver-unavailable"]),
    ],
)
def test_a_driver_must_know_the_gpu(gpu, driver, found):
    assert causes(rules.judge_machine(parse_machine(gpu, driver, MATRIX), MATRIX)) == found


def test_ptx_needs_a_driver_as_new_as_its_toolkit():
    def verdict(driver):
        return rules.judge_kernels(
            "x", ["compute_80"], "12.4", parse_machine("H100", driver, MATRIX), MATRIX
        )

    assert causes(verdict("535")) == ["ptx-too-new"]
    assert causes(verdict("550")) == []
    assert "first start is slow" in verdict("550").warnings[0]


@pytest.mark.parametrize(
    ("gpu", "cuda", "fits"),
    [("V100", "12.9", True), ("V100", "13.0", False), ("5090", "12.6", False)],
)
def test_a_run_time_compiler_must_know_the_gpu(gpu, cuda, fits):
    assert (
        rules.judge_compiler("x", cuda, parse_machine(gpu, None, MATRIX), MATRIX) == FITS
    ) is fits


@pytest.mark.parametrize(
    ("cudnn", "gpu", "fits"),
    [
        ("9.10.2", "V100", True),
        ("9.11.0", "V100", False),
        ("9.99", "P4", False),
        ("9.99", "T4", True),
    ],
)
def test_cudnn_leaves_old_gpus_behind(cudnn, gpu, fits):
    assert (
        rules.judge_cudnn(cudnn, "12.6", parse_machine(gpu, None, MATRIX), MATRIX) == FITS
    ) is fits
