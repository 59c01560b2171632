"""Which GPUs take part in the all-reduce, and how its outcome is judged."""

import os

import pytest

from envbuild.workloads import collective, cuda
from envbuild.workloads.adapter import Adapter
from envbuild.workloads.isolation import Skip
from envbuild.workloads.tolerances import WrongResult

VISIBLE = "CUDA_VISIBLE_DEVICES"
NAMES = ["T4", "A100", "T4", "A100", "A100", "L4", "H100 MIG 1g.10gb", "H100 MIG 1g.10gb"]


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def devices():
        shown = map(int, os.environ.get(VISIBLE, "0,1,2,3,4,5,6,7").split(","))
        return {"devices": [{"name": NAMES[index], "capability": "8.0"} for index in shown]}

    environment = {key: value for key, value in os.environ.items() if key != VISIBLE}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(cuda, "query_devices", devices)
    monkeypatch.setattr(cuda, "_selection", {})
    # This driver reads the variable at every call, so listing needs no process of its own.
    monkeypatch.setattr(
        collective, "run_isolated", lambda job, _: {"status": "passed", "facts": job()}
    )


def allreduce(sums=lambda arrays: [sum(arrays)] * len(arrays), device="gpu"):
    class Gpus(Adapter):
        def allreduce(self, arrays):
            self.record_device(True)
            return {f"GPU {rank}": total for rank, total in enumerate(sums(arrays))}

    return collective.allreduce(lambda: Gpus(device), device)


@pytest.mark.parametrize(
    ("before", "index", "alone", "together", "name"),
    [
        (None, 3, "3", "3,1,4", "A100"),
        ("4,0,3", 2, "3", "3,4", "A100"),
        (None, 0, "0", "0,2", "T4"),
    ],
)
def test_the_chosen_gpu_works_alone_and_then_leads_the_others_of_its_model(
    before, index, alone, together, name
):
    os.environ.update({VISIBLE: before} if before else {})
    cuda.select_gpu(index)
    assert os.environ[VISIBLE] == alone
    facts = allreduce()
    assert os.environ[VISIBLE] == together
    assert (facts["gpu"], facts["gpus"]) == (name, len(together.split(",")))


def test_with_no_choice_the_first_visible_gpu_leads():
    os.environ[VISIBLE] = "4,0,1"
    assert (allreduce()["gpu"], os.environ[VISIBLE]) == ("A100", "4,1")


@pytest.mark.parametrize(
    ("index", "device", "reason"), [(0, "cpu", "several"), (5, "gpu", "one L4"), (6, "gpu", "MIG")]
)
def test_it_is_skipped_without_peers(index, device, reason):
    cuda.select_gpu(index)
    with pytest.raises(Skip, match=reason):
        allreduce(device=device)


def test_every_gpu_must_get_the_sum():
    with pytest.raises(WrongResult, match="GPU 1"):
        allreduce(lambda arrays: [sum(arrays), arrays[1]])
    with pytest.raises(Skip, match="only 1 of the 2"):
        allreduce(lambda arrays: [sum(arrays)])


@pytest.mark.parametrize(
    ("message", "shared", "raised"),
    [
        ("NCCL Error 2: unhandled system error", 2**26, Skip),
        ("NCCL Error 2: unhandled system error", 2**33, RuntimeError),
        ("CUDA error: out of memory", 2**33, Skip),
        ("NCCL Error 1: unhandled cuda error", 2**26, RuntimeError),
    ],
)
def test_only_a_lack_of_room_does_not_fail_the_image(monkeypatch, message, shared, raised):
    def fail(arrays):
        raise RuntimeError(message)

    monkeypatch.setattr(collective, "_free_shared_memory", lambda: shared)
    with pytest.raises(raised):
        allreduce(fail)
