"""A whole verification, with an engine that prints prepared job results."""

import json
from types import SimpleNamespace

import msgspec
import pytest
from msgspec import structs

from envbuild.engines.container_job import ContainerResult
from envbuild.engines.images import Image
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.certificate import Level, failed_check
from envbuild.model.platform import LINUX_AMD64, SUPPORTED_PLATFORMS
from envbuild.model.target import Target
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT
from envbuild.verification.emulation import judge_emulated_checks
from envbuild.verification.observations import JobResult
from envbuild.verification.options import VerifyOptions
from envbuild.verification.verify_image import verify_image_for_targets
from tests.unit.verification.observed import Found, Seen


def run_verify(
    seen, gpus, *, lock=None, pythons=(), emulated=False, platform="linux/amd64", **options
):
    """Return the certificates for these GPUs, and the jobs that the engine was given."""
    jobs = []

    def run(job, on_line):
        jobs.append(job)
        results = seen.results.values()
        if job.command[0] == "sh":
            results = [JobResult("python", "passed", facts=facts) for facts in pythons]
        for result in results:
            on_line(msgspec.json.encode(result).decode())
        return ContainerResult(0, "", "")

    engine = SimpleNamespace(
        description="docker",
        info={},
        is_remote=False,
        emulates=lambda _: emulated,
        emulator_variables={platform.docker_name: {} for platform in SUPPORTED_PLATFORMS},
        read_file=lambda *_: lock and lock.dumps(),
        run=run,
    )
    targets = [Target.parse([gpu], "580") for gpu in gpus]
    options = VerifyOptions(GpuSelection(()), **options)
    image = Image("name", "sha256:1", architecture=platform.removeprefix("linux/"))
    return verify_image_for_targets(
        image, engine, targets, options, SILENT, load_shipped_matrix()
    ), jobs


def test_targets_share_one_run_under_an_unknown_user():
    seen = Seen()
    certificates, [job] = run_verify(seen, ["T4", "RTX 5090", "T4"], lock=seen.lock, time_limit=5)
    assert [certificate.level for certificate in certificates] == ["cpu", "built", "cpu"]
    assert job.user == "54321:54321"
    assert job.command[3:] == ["--device=cpu", "--workloads=quick", "--time-limit=5"]
    assert json.loads(job.command[2].removeprefix("--plan="))["capabilities"] == ["7.5", "12.0"]


def test_under_emulation_the_workloads_are_not_run():
    seen = Seen()
    [certificate], [job] = run_verify(seen, ["T4"], lock=seen.lock, emulated=True)
    assert (certificate.status, certificate.level) == ("passed", "audited")
    assert "--workloads=none" in job.command


# As JAX and TensorFlow fail under `qemu-x86_64 -cpu Westmere`, and TensorFlow's own guard.
WITHOUT_AVX = [
    JobResult("torch import", "failed", detail, output=output)
    for detail, output in [
        ("RuntimeError: This version of jaxlib was built using AVX instructions, which your", ""),
        ("the process crashed with SIGILL", "qemu: uncaught target signal 4"),
        (
            "the process crashed with SIGABRT",
            "The TensorFlow library was compiled to use AVX instructions, but these aren't "
            "available on your machine.",
        ),
    ]
]


@pytest.mark.parametrize("result", WITHOUT_AVX)
def test_an_emulator_without_avx_leaves_the_import_untested(result):
    seen = Seen()
    seen.results[result.name] = result
    [certificate], _ = run_verify(seen, ["T4"], lock=seen.lock, emulated=True)
    assert (certificate.status, certificate.level) == ("passed", "built")
    assert (certificate.targets[0].evidence, certificate.serves) == ("none", None)
    assert any("'import torch'" in line and "AVX" in line for line in certificate.not_tested)

    [required], _ = run_verify(seen, ["T4"], lock=seen.lock, emulated=True, require=Level.AUDITED)
    [failure] = [check for check in required.checks if check.status == "failed"]
    assert failure.name == "level audited"
    assert "emulated processor" in failure.detail

    [native], _ = run_verify(seen, ["T4"], lock=seen.lock, reuse=False)
    assert native.status == "failed"


def test_emulation_excuses_no_other_fault():
    seen = Seen().end("torch import", "failed", "ImportError: libcudnn.so.9: cannot open")
    [certificate], _ = run_verify(seen, ["T4"], lock=seen.lock, emulated=True)
    assert certificate.status == "failed"
    seen.results["torch import"] = WITHOUT_AVX[0]
    [too_new], _ = run_verify(seen, ["RTX 5090"], lock=seen.lock, emulated=True)
    assert [c.name for c in too_new.checks if c.status == "failed"] == ["torch kernels"]


def verify_arm_image(seen, gpus, **options):
    conda = tuple(structs.replace(each, subdir="linux-aarch64") for each in seen.lock.conda)
    lock = structs.replace(seen.lock, platform="linux/arm64", conda=conda)
    return run_verify(seen, gpus, lock=lock, emulated=True, platform=lock.platform, **options)


def test_the_certificate_says_what_was_emulated_and_claims_no_gpu():
    seen = Seen()
    [certificate], [job] = verify_arm_image(seen, ["GH200"], require=Level.GPU)
    assert (certificate.status, certificate.level) == ("failed", "cpu")
    assert (certificate.host.emulated, certificate.host.gpu, job.gpus) == (True, None, None)
    assert "--slowdown=10" in job.command
    assert (
        "Running on a real aarch64 processor: the audit and the workloads ran under emulation."
        in certificate.not_tested
    )


def test_an_illegal_instruction_on_arm_is_not_excused():
    seen = Seen()
    seen.results["torch import"] = WITHOUT_AVX[1]
    [certificate], _ = verify_arm_image(seen, ["GH200"])
    assert certificate.status == "failed"


def test_a_wrong_result_is_not_excused():
    wrong = failed_check("torch matmul", Cause.WRONG_RESULT, "off by 1 (Illegal instruction)")
    assert judge_emulated_checks([wrong], LINUX_AMD64) == [wrong]


def test_an_image_is_not_verified_for_a_target_of_the_other_platform():
    seen = Seen()
    with pytest.raises(BadInputError, match="is for linux/amd64, but the target is linux/arm64"):
        run_verify(seen, ["GH200"], lock=seen.lock)
    with pytest.raises(BadInputError, match="is for linux/arm64, but the target is linux/amd64"):
        verify_arm_image(seen, ["T4"])


def test_without_a_lock_the_first_python_with_a_framework_is_checked():
    pythons = [
        {"executable": "/usr/bin/python3", "prefix": "/usr", "frameworks": []},
        {"executable": "/a/bin/python", "prefix": "/a", "frameworks": ["torch"]},
        {"executable": "/a/bin/python3", "prefix": "/a", "frameworks": ["torch"]},
        {"executable": "/b/bin/python", "prefix": "/b", "frameworks": ["jax"]},
    ]
    [certificate], jobs = run_verify(Found(), ["T4"], pythons=pythons)
    assert (certificate.level, certificate.python) == ("cpu", "/a/bin/python")
    assert (jobs[-1].command[0], jobs[-1].user) == ("/a/bin/python", None)
    [note] = [text for text in certificate.warnings if "--python-path" in text]
    assert note.startswith("/b/bin/python has jax too")


@pytest.mark.parametrize("seconds", [0, -1, 3601, float("nan")])
def test_a_time_limit_out_of_range_is_refused(seconds):
    with pytest.raises(BadInputError, match="time limit"):
        VerifyOptions(time_limit=seconds)
