"""What follows a workload on a GPU. The toys here say and log what a GPU's libraries would."""

import json
import subprocess
import sys

import pytest

# In a process of its own, since it forks.
SCRIPT = """
import json, os
from envbuild.workloads import supervise
ILLEGAL = "CUDA error: an illegal memory access was encountered"
def log(function):
    with open(os.environ["CUDNN_LOGDEST_DBG"], "a") as file:
        file.write("I! CuDNN (v91002 17) function %s() called:\\n" % function)
def workload(device):
    blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    print("blocking" if blocking else "not blocking")
    {work}
    return {{"summary": "right"}}
workload.uses_cudnn = lambda: {convolve}
print(json.dumps(supervise.run_workload(workload, "{device}", 60)))
"""
HEADING = "--- Run again with CUDA_LAUNCH_BLOCKING=1 after an illegal memory access: "


def supervised(work="pass", convolve="None", device="gpu"):
    script = SCRIPT.format(work=work, convolve=convolve, device=device)
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env={}))


def test_an_illegal_access_is_run_again_and_both_outputs_are_kept():
    found = supervised("raise RuntimeError(ILLEGAL + (' here' if blocking else ' later'))")
    first, second = found["output"].split(HEADING)
    assert found["detail"].endswith("later")
    assert first.count("not blocking") == 1
    assert second.startswith("failed, RuntimeError")
    assert "\nblocking" in second


def test_a_second_run_that_passes_leaves_the_failure():
    found = supervised("assert blocking, 'CUDA_ERROR_ILLEGAL_ADDRESS'")
    assert found["status"] == "failed"
    assert found["output"].endswith(HEADING + "passed ---\nblocking")


def test_an_illegal_access_is_found_above_a_long_native_stack():
    found = supervised("os.write(2, (ILLEGAL + '\\nframe' * 2000).encode()); os._exit(134)")
    assert ["was encountered" in part for part in found["output"].split(HEADING)] == [True, True]
    assert len(found["output"]) < 6500


@pytest.mark.parametrize(("error", "device"), [("'boom'", "gpu"), ("ILLEGAL", "cpu")])
def test_no_other_failure_is_run_again(error, device):
    found = supervised(f"raise RuntimeError({error})", device=device)
    assert found["status"] == "failed"
    assert HEADING not in found["output"]


@pytest.mark.parametrize(
    ("convolve", "used"),
    [
        ("True", True),
        ("log('cudnnBackendExecute')", True),
        ("log('cudnnConvolutionForward')", True),
        ("log('cudnnCreate')", None),
        ("log('cudnnBackendExecute') or False", None),
        ("1 / 0", None),
        ("os._exit(139)", None),
    ],
)
def test_cudnn_is_claimed_only_on_evidence_and_a_broken_check_fails_nothing(convolve, used):
    found = supervised(convolve=convolve)
    summary = "right; cuDNN was used" if used else "right; it is unknown whether cuDNN was used"
    assert (found["status"], found["facts"]) == ("passed", {"summary": summary, "cudnn_used": used})


def test_a_convolution_without_cudnn_fails_on_a_gpu_only():
    found = supervised(convolve="False")
    assert (found["status"], found["detail"].split(":")[0]) == ("failed", "cuDNN was not used")
    assert supervised(convolve="False", device="cpu")["facts"] == {"summary": "right"}
