import pytest

from envbuild.model.target import Machine
from tests.unit.verification.observed import CUPY, TORCH, Seen

T4 = Machine("Tesla T4", "7.5", "580.65.06")


@pytest.mark.parametrize(
    ("gpu", "workload", "ending", "status", "level"),
    [
        (None, "conv", "failed", "failed", "audited"),
        (None, "conv", "skipped", "skipped", "audited"),
        (None, "conv", "started", "failed", "audited"),
        (None, "half", "failed", "warning", "cpu"),
        (None, "half", "skipped", "skipped", "cpu"),
        (T4, "half", "failed", "failed", "audited"),
        (T4, "half", "skipped", "skipped", "audited"),
        (None, "compile", "failed", "failed", "audited"),
        (T4, "compile", "failed", "failed", "audited"),
        (T4, "compile", "skipped", "skipped", "gpu"),
    ],
)
def test_what_a_workload_that_did_not_pass_costs(gpu, workload, ending, status, level):
    seen = Seen(gpu=gpu).end(f"torch {workload}", ending)
    assert (seen.check(f"torch {workload}").status, seen.certificate().level) == (status, level)


def test_a_mandatory_workload_that_never_began_fails():
    seen = Seen()
    del seen.results["torch train"]
    assert seen.check("torch train").detail == "it gave no result: the container ended"
    assert seen.certificate().level == "audited"


@pytest.mark.parametrize(
    ("gpu", "used", "detail"),
    [
        (T4, None, "it fell back to the CPU"),
        (T4, "NVIDIA L4", "it ran on the L4, not on the Tesla T4"),
        (None, "Tesla T4", "it ran on the Tesla T4, not on the CPU"),
    ],
)
def test_work_done_on_another_device_fails(gpu, used, detail):
    seen = Seen(gpu=gpu).set("torch conv", gpu=used)
    assert (seen.check("torch conv").detail, seen.certificate().level) == (detail, "audited")


def test_the_makers_name_makes_no_difference():
    seen = Seen(TORCH, Machine("L4", "8.9", "580")).set("torch conv", gpu="NVIDIA L4")
    assert seen.certificate().level == "gpu"


def test_a_framework_with_no_cpu_mode_earns_nothing_on_the_cpu():
    assert Seen(CUPY).check("cupy workloads").status == "skipped"
    assert (Seen(CUPY).certificate().level, Seen(CUPY, T4).certificate().level) == (
        "audited",
        "gpu",
    )
