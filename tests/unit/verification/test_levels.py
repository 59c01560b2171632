import pytest
from msgspec import structs

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.certificate import Level
from envbuild.model.target import Machine
from envbuild.util.errors import BadInputError
from envbuild.verification.gpu_choice import GpuChoice
from envbuild.verification.inspected_stack import locked_frameworks
from envbuild.verification.levels import choose_default_level
from tests.unit.verification.observed import CUPY, PLAIN, TORCH, Seen

T4 = Machine("Tesla T4", "7.5", "580.65.06")
NO_GPU = GpuChoice(problem=Problem(Cause.CONTAINER_NO_GPU, "none is passed through"))


@pytest.mark.parametrize(
    ("lock", "gpu", "level"), [(PLAIN, None, "built"), (TORCH, None, "cpu"), (TORCH, T4, "gpu")]
)
def test_a_sound_image(lock, gpu, level):
    found = Seen(lock, gpu).certificate(require=Level(level))
    assert (found.status, found.level, found.host.gpu) == ("passed", level, gpu)
    assert {check.status for check in found.checks} == {"passed"}


@pytest.mark.parametrize("ending", ["failed", "started", "skipped"])
@pytest.mark.parametrize(
    ("job", "level"),
    [
        ("packages", None),
        ("torch import", "built"),
        ("torch kernels", "built"),
        ("import six", "built"),
        ("torch matmul", "audited"),
    ],
)
def test_a_job_that_did_not_pass_holds_back_its_level_and_all_above(job, level, ending):
    found = Seen(gpu=T4).end(job, ending).certificate(require=Level.GPU)
    assert (found.status, found.level) == ("failed", level)


def test_an_image_that_never_answers_earns_nothing():
    seen = Seen(gpu=T4)
    seen.results.clear()
    found = seen.certificate()
    assert (found.status, found.level, found.host.gpu, found.serves) == ("failed", None, None, None)
    assert found.not_tested[0].startswith("Running on a GPU: no workload passed on the Tesla T4")


def test_an_image_that_is_not_its_lock_is_not_said_to_serve_anything():
    assert Seen().set("packages", conda=[]).certificate().serves is None


@pytest.mark.parametrize(
    ("lock", "require", "cause", "detail"),
    [
        (TORCH, "gpu", "container-no-gpu", "none is passed through"),
        (CUPY, "cpu", "container-no-gpu", "cupy has no CPU mode, and none is passed through"),
        (PLAIN, "audited", "unknown", "the image has nothing that can use a GPU"),
    ],
)
def test_falling_short_is_a_failed_check_that_says_why(lock, require, cause, detail):
    found = Seen(lock).certificate(require=Level(require), device=NO_GPU)
    assert found.status == "failed"
    assert structs.astuple(found.checks[-1])[:4] == (f"level {require}", "failed", cause, detail)


def test_under_emulation_no_workload_counts():
    found = Seen().certificate(workloads="none")
    assert (found.level, found.checks[-1].status) == ("audited", "skipped")
    assert found.not_tested[0] == "Running on a GPU: no workload was run."


@pytest.mark.parametrize(
    ("lock", "own_gpu", "emulated", "level"),
    [
        (TORCH, True, False, "gpu"),
        (TORCH, False, False, "cpu"),
        (TORCH, False, True, "audited"),
        (CUPY, True, False, "gpu"),
        (CUPY, False, False, "audited"),
    ],
)
def test_the_level_required_by_default(lock, own_gpu, emulated, level):
    assert (
        choose_default_level(
            locked_frameworks(lock, load_shipped_matrix()),
            target_on_host=own_gpu,
            emulated=emulated,
        )
        == level
    )


def untested(gpu, *gpus, others=0, **options):
    found = Seen(gpu=gpu).certificate(*gpus, device=GpuChoice(gpu, other_gpus=others), **options)
    return "\n".join(found.not_tested)


def test_targets_that_did_not_run_are_listed():
    assert "Running" not in untested(T4, "T4")
    assert "Running on the Tesla T4 (sm_75), driver 535: it was" in untested(T4, driver="535")
    assert "Running on the GeForce RTX 2080 (sm_75)" in untested(T4, "T4", "RTX 2080")
    assert "Running under driver 535" in untested(T4, None, driver="535")
    assert "More than one of this machine's 8 GPUs" in untested(T4, others=7)


def test_with_no_gpu_named_it_says_that_none_was_audited():
    assert "kernels for your GPU" in untested(None, None)
    assert "kernels for your GPU" not in untested(None, "T4")


@pytest.mark.parametrize("changes", [{"frameworks": {"newer": "1"}}, {"cuda": "99.0"}])
def test_a_lock_from_a_newer_envbuild_is_not_judged(changes):
    with pytest.raises(BadInputError, match="unknown here"):
        locked_frameworks(
            structs.replace(TORCH, stack=structs.replace(TORCH.stack, **changes)),
            load_shipped_matrix(),
        )


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (Seen(gpu=T4), ["ran", "audited"]),
        (Seen(), ["audited", "audited"]),
        (Seen(gpu=T4).end("torch conv", "failed"), ["audited", "audited"]),
        (Seen(gpu=T4).end("torch import", "failed"), ["none", "none"]),
    ],
)
def test_the_gpu_at_hand_and_the_other_targets_are_kept_apart(seen, expected):
    assert [target.evidence for target in seen.certificate("T4", "A100").targets] == expected
