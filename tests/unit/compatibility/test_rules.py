import pytest

from envbuild.compatibility import rules
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.verdict import FITS
from envbuild.nvidia.machines import parse_machine

MATRIX = load_shipped_matrix()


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
