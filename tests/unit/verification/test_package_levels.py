"""The level and the evidence of images that have GPU packages, with or without a framework."""

import pytest
from msgspec import structs

from envbuild.matrix.causes import Cause, Problem
from envbuild.model.certificate import ImageName, Level, VerificationHost
from envbuild.model.stack import Stack
from envbuild.model.target import Machine, Target
from envbuild.verification.audit.audit_image import ProbeConditions
from envbuild.verification.build_certificate import VerificationPlan, build_certificate
from envbuild.verification.gpu_choice import GpuChoice, include_package_problems
from envbuild.verification.levels import choose_default_level
from envbuild.verification.observations import Observations
from tests.unit.verification.observed import PLAIN, TORCH, Found, Seen, binary, library, lock_of

T4 = Machine("Tesla T4", "7.5", "580.65.06")
NO_GPU = GpuChoice(problem=Problem(Cause.CONTAINER_NO_GPU, "none is passed through"))
NO_FRAMEWORK = Stack({}, "3.12", "12.6", None)
CUBLAS = {"soname": "libcublas.so.12", "path": "/libcublas.so.12", "linked": False}


def image(packages, *, torch=False, named=None, gpu=None, kind=Seen, **lock_fields):
    """Sound results for an image with these packages, before their binaries and workloads."""
    versions = {wheel.name: wheel.version for wheel in TORCH.wheels} if torch else {"six": "1"}
    named = tuple(packages) if named is None else named
    lock = lock_of(TORCH.stack if torch else NO_FRAMEWORK, versions | packages)
    seen = kind(structs.replace(lock, requested=named, **lock_fields), gpu)
    seen.set("census", named=list(named), compiled=[])
    for name in packages:
        seen.set(f"import {name}", modules=[name])
    return seen


def with_kernels(seen, package, targets="sm_75 sm_80"):
    found = seen.results["binaries"].facts["binaries"]
    own = binary(f"{package}.so", targets, package=package, runtime="12.0")
    return seen.set("binaries", binaries=[*found, own])


def xgboost(**options):
    seen = with_kernels(image({"xgboost": "3.0.0"}, **options), "xgboost")
    return seen.set("xgboost workload", gpu=seen.gpu and seen.gpu.gpu)


def vllm(**options):
    seen = with_kernels(image({"vllm": "0.9.0"}, torch=True, **options), "vllm")
    return seen.end("vllm workload", "skipped", "vllm has no CPU mode")


def by_default(seen, *gpus, target_on_host=False):
    """The certificate when the user requires no level."""
    observations = Observations(seen.results, "the container ended")
    inspected = seen.inspect_stack(observations)
    required = choose_default_level(
        inspected.framework_rows, inspected.workloads, target_on_host=target_on_host, emulated=False
    )
    choice = GpuChoice(seen.gpu) if seen.gpu else NO_GPU
    target = Target.parse(gpus)
    plan = VerificationPlan(inspected, target, required, choice, "quick", [], is_level_chosen=False)
    host = VerificationHost("docker", False, None)
    conditions = ProbeConditions(has_gpu=seen.gpu is not None)
    return build_certificate(plan, observations, ImageName("image", "sha256:0"), host, conditions)


def summary(certificate):
    evidence = {row.name: row.evidence for row in certificate.packages or ()}
    return certificate.status, certificate.level, evidence


@pytest.mark.parametrize("kind", [Seen, Found])
@pytest.mark.parametrize(("gpu", "level"), [(None, "cpu"), (T4, "gpu")])
def test_a_package_reaches_the_level_of_its_workload_with_no_framework(kind, gpu, level):
    certificate = by_default(xgboost(kind=kind, gpu=gpu), "T4", target_on_host=bool(gpu))
    assert summary(certificate) == ("passed", level, {"xgboost": level})
    assert (certificate.required, certificate.host.gpu) == (level, gpu)
    assert certificate.serves.compute_capabilities == ("7.5", "8.0", "8.6", "8.9")


@pytest.mark.parametrize("kind", [Seen, Found])
def test_a_package_that_nobody_knows_is_audited_and_no_more(kind):
    seen = with_kernels(image({"engine": "1.0"}, kind=kind), "engine")
    certificate = by_default(seen.set("census", compiled=["engine"]), "T4")
    assert summary(certificate) == ("passed", "audited", {"engine": "audited"})
    assert "Running engine: envbuild has no workload for that." in certificate.not_tested


def test_an_image_with_no_gpu_code_needs_only_to_be_built():
    certificate = by_default(Seen(PLAIN), "T4", target_on_host=True)
    assert (*summary(certificate), certificate.required) == ("passed", "built", {}, "built")


def test_torch_on_the_cpu_says_nothing_about_vllm():
    certificate = by_default(vllm(), "T4")
    assert summary(certificate) == ("passed", "audited", {"vllm": "audited"})
    assert "Running vllm: no workload could run here." in certificate.not_tested
    missed = vllm().check("level cpu", require=Level.CPU, device=NO_GPU)
    assert (missed.status, missed.detail) == ("failed", "no workload could run for vllm")


def test_nor_about_a_named_package_that_has_no_workload():
    seen = with_kernels(image({"cuml-cu12": "25.6.0"}, torch=True), "cuml-cu12")
    assert summary(by_default(seen, "T4")) == ("passed", "audited", {"cuml-cu12": "audited"})


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ({"gpu": "Tesla T4"}, ("passed", "gpu", {"vllm": "gpu"})),
        ({"gpu": None}, ("failed", "audited", {"vllm": "audited"})),
        ("failed", ("failed", "audited", {"vllm": "audited"})),
        ("started", ("failed", "audited", {"vllm": "audited"})),
        ("skipped", ("passed", "gpu", {"vllm": "audited"})),
    ],
)
def test_a_workload_beside_a_framework_on_a_gpu(outcome, expected):
    seen = vllm(gpu=T4)
    if isinstance(outcome, dict):
        seen.end("vllm workload", "passed").set("vllm workload", **outcome)
    else:
        seen.end("vllm workload", outcome)
    assert summary(by_default(seen, "T4", target_on_host=True)) == expected


@pytest.mark.parametrize("gpu", [None, T4])
def test_a_workload_that_does_not_fit_the_release_is_neither_a_pass_nor_a_failure(gpu):
    seen = xgboost(gpu=gpu).end("xgboost workload", "skipped")
    certificate = by_default(seen, "T4", target_on_host=bool(gpu))
    assert summary(certificate) == ("passed", "audited", {"xgboost": "audited"})
    assert certificate.host.gpu is None


def test_a_gpu_that_should_have_been_used_is_still_required():
    certificate = by_default(vllm(), "T4", target_on_host=True)
    assert (certificate.status, certificate.checks[-1].cause) == ("failed", "container-no-gpu")


@pytest.mark.parametrize("kind", [Seen, Found])
@pytest.mark.parametrize(
    ("named", "gpus", "status"),
    [(None, ["T4"], "failed"), (None, [], "warning"), ((), ["T4"], "warning")],
    ids=["asked for on a GPU", "no target", "a dependency"],
)
def test_a_package_that_says_it_has_no_cuda(kind, named, gpus, status):
    seen = image({"xgboost": "3.0.0"}, named=named, kind=kind).set("xgboost build", cpu_only=True)
    certificate = by_default(seen.set("xgboost workload", gpu=None), *gpus)
    [check] = [check for check in certificate.checks if check.name == "xgboost build"]
    assert (check.status, check.cause) == (status, "cpu-only-build")
    assert certificate.level == ("built" if kind is Seen else None)
    assert certificate.serves is None


def test_a_package_that_is_compiled_on_installation_must_have_kernels():
    seen = image({"llama-cpp-python": "0.3.9"}, kind=Found)
    assert seen.verdict("llama-cpp-python build") == ("failed", "cpu-only-build")
    # conda has them in another package.
    assert "llama-cpp-python build" not in seen.set("census", conda=["llama-cpp-python"]).names()


def numba():
    seen = image({"numba-cuda": "0.20.0"}).set("numba-cuda compile 7.5")
    return seen.end("numba-cuda workload", "skipped")


def test_a_compilation_is_audit_evidence_and_not_a_run():
    certificate = by_default(numba(), "T4")
    assert summary(certificate) == ("passed", "audited", {"numba-cuda": "compiled"})
    assert "9.0" in certificate.serves.compute_capabilities
    assert "12.0" not in certificate.serves.compute_capabilities


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("failed", ("failed", "built", {"numba-cuda": "none"})),
        ("skipped", ("passed", "audited", {"numba-cuda": "audited"})),
    ],
)
def test_a_compilation_that_did_not_pass(ending, expected):
    assert summary(by_default(numba().end("numba-cuda compile 7.5", ending), "T4")) == expected


def test_the_limits_of_a_package_without_kernels_apply():
    assert numba().verdict("numba-cuda support", "RTX 5090") == ("failed", "arch-unsupported")
    assert numba().verdict("driver", driver="470") == ("failed", "driver-too-old")


def test_the_triton_that_came_with_torch_is_tested_only_for_a_package_that_uses_it():
    assert "triton compiler" not in image({"triton": "3.3.1"}, torch=True, named=()).names()
    both = image({"triton": "3.3.1", "vllm": "0.9.0"}, torch=True, named=("vllm",))
    assert "triton compiler" in both.names()


@pytest.mark.parametrize(
    ("named", "status"), [(("vllm",), "warning"), (("vllm", "xformers"), "failed")]
)
def test_a_dependency_that_a_package_does_without_only_warns(named, status):
    seen = image({"vllm": "0.9.0", "xformers": "0.0.30"}, torch=True, named=named)
    seen = with_kernels(with_kernels(seen, "vllm"), "xformers", "sm_80")
    assert seen.verdict("xformers kernels") == (status, "arch-unsupported")
    assert ("7.5" in seen.certificate().serves.compute_capabilities) == (status == "warning")


def test_a_package_with_no_gpu_code_of_its_own_takes_its_dependencys_result():
    seen = image({"faster-whisper": "1.2.0", "ctranslate2": "4.6.0"}, named=("faster-whisper",))
    seen = with_kernels(seen, "ctranslate2").set("ctranslate2 workload", gpu=None)
    assert by_default(seen, "T4").level == "cpu"


def test_a_known_name_alone_is_no_audit():
    assert by_default(image({"tensorrt": "10.8.0"}), "T4").level == "built"


def ctranslate2(cublas):
    seen = with_kernels(image({"ctranslate2": "4.6.0"}, named=()), "ctranslate2")
    return seen.set("import ctranslate2", opened=[cublas]).set("ctranslate2 workload", gpu=None)


def test_a_library_that_is_opened_by_name_must_be_found():
    seen = ctranslate2(CUBLAS | {"path": None})
    assert seen.verdict("ctranslate2 libraries") == ("failed", "library-missing")
    # With no target the image may be meant for the CPU. It passes, and claims nothing.
    assert summary(by_default(seen)) == ("passed", "built", {"ctranslate2": "none"})


def test_a_needed_library_narrows_what_the_image_serves():
    seen = ctranslate2(CUBLAS).set(
        "import ctranslate2", libraries=[binary("libcublas.so.12", "sm_80")]
    )
    assert seen.certificate("A100").serves.compute_capabilities == ("8.0", "8.6", "8.9")


def toolkit():
    seen = image({"nvidia-cuda-nvrtc-cu12": "12.6.85"}, named=(), devel=True)
    seen.set("toolkit libraries", libraries=[library("cudart")])
    for name in ("nvcc", "nvrtc"):
        seen.set(f"{name} compile 7.5").end(f"{name} workload", "skipped")
    return seen


def test_a_toolkit_alone_is_audited():
    expected = ("passed", "audited", {"nvcc": "compiled", "nvrtc": "compiled"})
    assert summary(by_default(toolkit(), "T4")) == expected
    assert toolkit().verdict("nvcc support", "RTX 5090") == ("failed", "arch-unsupported")


def test_nvcc_is_tested_beside_a_package_that_calls_it():
    assert "nvcc compiler" not in image({}, torch=True, devel=True).names()
    seen = image({"deepspeed": "0.17.0"}, torch=True, devel=True).end("nvcc compile 7.5", "failed")
    assert seen.verdict("nvcc compiler") == ("failed", "toolchain")


def test_a_toolkits_libraries_must_load_and_have_kernels():
    broken = toolkit().set("toolkit libraries", libraries=[library("cudart", error="too short")])
    assert broken.verdict("CUDA libraries") == ("failed", "library-missing")
    newer = toolkit().set("binaries", binaries=[binary("libcublas.so.12", "sm_80")])
    assert newer.verdict("library kernels") == ("failed", "arch-unsupported")


def test_the_choice_of_a_gpu_considers_the_packages_kernels():
    seen = xgboost()
    observations = Observations(seen.results, "")
    inspected = include_package_problems(seen.inspect_stack(observations), observations)
    assert inspected.find_problems(T4) == ()
    [problem] = inspected.find_problems(Machine("Tesla V100", "7.0", "580.65.06"))
    assert (problem.cause, "xgboost" in problem.message) == ("arch-unsupported", True)


def test_triton_in_a_frozen_torch_project_is_a_part_of_torch():
    certificate = by_default(image({"triton": "3.1.0"}, torch=True), "P100")
    assert summary(certificate) == ("passed", "cpu", {})
