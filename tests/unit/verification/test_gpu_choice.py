import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.target import Machine, Target
from envbuild.nvidia.machines import parse_machine
from envbuild.verification.gpu_choice import (
    choose_visible_gpu,
    explain_engine_refusal,
    is_same_gpu_model,
    is_target_on_host,
)
from envbuild.verification.inspected_stack import inspect_lock
from envbuild.verification.observations import JobResult
from tests.unit.verification.observed import TORCH

CUINIT = "A container starts, but cuInit failed with CUDA error"
T4, A10 = ("Tesla T4", "7.5"), ("NVIDIA A10", "8.6")
RTX_3090, RTX_5090 = ("NVIDIA GeForce RTX 3090", "8.6"), ("NVIDIA GeForce RTX 5090", "12.0")


def chosen(gpus, target, driver="580.65.06", listed=()):
    rows = [{"name": name, "capability": capability} for name, capability in gpus]
    result = JobResult("devices", "passed", facts={"devices": rows, "driver": driver})
    return choose_visible_gpu(result, inspect_lock(TORCH, load_shipped_matrix()), target, listed)


@pytest.mark.parametrize(
    ("gpus", "target", "position"),
    [
        ([A10, T4], ["T4"], 1),
        ([RTX_3090, A10], ["A10"], 1),
        ([RTX_5090, A10], ["T4"], 1),
        ([T4, T4], ["T4"], 0),
        ([T4, RTX_5090], ["RTX 5090"], 1),
    ],
)
def test_the_targets_gpu_is_chosen_or_else_one_that_fits(gpus, target, position):
    found = chosen(gpus, Target.parse(target))
    name, capability = gpus[position]
    assert found.gpu == Machine(name.removeprefix("NVIDIA "), capability, "580.65.06")
    assert (found.gpu_index, found.other_gpus) == (position, 1)


@pytest.mark.parametrize("target", [Target.parse(["T4"]), Target.parse([], "580")])
def test_an_image_for_other_gpus_is_not_run_on_one_that_it_does_not_fit(target):
    found = chosen([RTX_5090], target)
    assert (found.gpu, found.problem.cause) == (None, "arch-unsupported")


@pytest.mark.parametrize(
    ("inside", "listed", "driver"),
    [
        ("570.86.10", Machine("Tesla T4", "7.5", "580.1"), "570.86.10"),
        (None, Machine("Tesla T4", "7.5", "580.1"), "580.1"),
        (None, Machine("A10", "8.6", "580.1"), None),
    ],
)
def test_the_driver_named_is_one_that_was_seen(inside, listed, driver):
    assert chosen([T4], Target.parse(["T4"], "535"), inside, [listed]).gpu.driver == driver


@pytest.mark.parametrize(
    ("detail", "cause"),
    [
        ("OSError: libcuda.so.1: cannot open shared object file", "container-no-gpu"),
        ("RuntimeError: cuInit failed with CUDA error 100", "container-no-gpu"),
        ("RuntimeError: cuInit failed with CUDA error 34", "container-no-gpu"),
        ("RuntimeError: cuInit failed with CUDA error 803", "driver-mismatch"),
        ("RuntimeError: cuInit failed with CUDA error 999", "driver-unavailable"),
    ],
)
def test_a_container_that_sees_no_gpu(detail, cause):
    found = choose_visible_gpu(
        JobResult("devices", "failed", detail),
        inspect_lock(TORCH, load_shipped_matrix()),
        Target(),
        [],
    )
    assert (found.gpu, found.problem.cause) == (None, cause)


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ('could not select device driver "" with capabilities: [[gpu]]', "container-no-gpu"),
        ("libnvidia-ml.so.1: cannot open shared object file", "container-no-gpu"),
        ("requirement error: unsatisfied condition: cuda>=13.0", "driver-too-old"),
        (f"Method 'CDI': {CUINIT} 999. Method 'direct': Out of reach.", "container-no-gpu"),
        (f"Method 'CDI': {CUINIT} 999. Method 'direct': {CUINIT} 999.", "driver-unavailable"),
        (f"Method 'direct': {CUINIT} 802.", "driver-unavailable"),
        (f"Method 'direct': {CUINIT} 803.", "driver-mismatch"),
        ("nvml error: driver/library version mismatch", "driver-mismatch"),
    ],
)
def test_the_toolkit_is_blamed_only_where_the_driver_is_not(refusal, cause):
    problem = explain_engine_refusal(refusal)
    assert problem.cause == cause
    assert ("Container Toolkit" in problem.message) == (cause == "container-no-gpu")


@pytest.mark.parametrize(
    ("gpus", "driver", "expected"),
    [
        (["T4"], None, True),
        (["T4"], "535", True),
        (["T4"], "535.10", False),
        (["T4", "A100"], None, False),
        ([], "535", False),
    ],
)
def test_whether_the_target_is_this_machine(gpus, driver, expected):
    here = [Machine("Tesla T4", "7.5", "535.104.05")]
    assert is_target_on_host(Target.parse(gpus, driver), here) == expected


@pytest.mark.parametrize(
    ("wanted", "name", "capability", "expected"),
    [
        ("A100", "A100-SXM4-80GB", "8.0", True),
        ("sm_86", "A10", "8.6", True),
        ("rtx3090", "GeForce RTX 3090", "8.6", True),
        ("rtx3090", "GeForce RTX 3090 Ti", "8.6", False),
        ("A100", "A30", "8.0", False),
    ],
)
def test_whether_a_gpu_is_the_model_named(wanted, name, capability, expected):
    assert (
        is_same_gpu_model(
            parse_machine(wanted, None, load_shipped_matrix()),
            Machine(name, capability, "580"),
            load_shipped_matrix(),
        )
        == expected
    )
