import json
import shlex

import pytest

from envbuild.compatibility.package_limits import judge_limits
from envbuild.compatibility.package_rules import is_optional_dependency
from envbuild.compatibility.plain_names import list_cuda_majors, to_real_requirements
from envbuild.compatibility.resolver import resolve
from envbuild.matrix.tables import Matrix, load_matrix, load_shipped_matrix
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target

MATRIX = load_shipped_matrix()


def answer(requirements, gpu=None, driver=None, *, vendor=False, **options):
    request = Request.parse(requirements.split(), **options)
    target = Target.parse([gpu] if gpu else [], driver, matrix=MATRIX)
    return resolve(request, target, vendor=vendor, matrix=MATRIX)


def test_packages_that_people_reported(shared_cases):
    cases = list(map(json.loads, (shared_cases / "packages/verdicts.jsonl").open()))
    assert cases
    for case in cases:
        found = answer(" ".join(case["requires"]), case["gpu"], case["driver"])
        cause = found.problems[0].cause if found.problems else None
        assert (found.compatible, cause) == (case["works"], case["cause"]), case


@pytest.mark.parametrize(
    ("requirement", "gpu", "driver", "cause", "words"),
    [
        ("vllm==0.9.1", "GTX 1080 Ti", None, "arch-unsupported", "runs on Volta (7.0) to"),
        ("vllm==0.11.2", "H100", "550", "ptx-too-new", "_vllm_fa2_C"),
        ("vllm==0.20.0", "A100", "570", "driver-too-old", "CUDA 13"),
        ("numba-cuda[cu13]", "V100", "535", "arch-unsupported", "needs CUDA 13"),
        ("flash-attn", "T4", None, "arch-unsupported", "capability 8.0"),
        ("sglang", "T4", None, "arch-unsupported", "capability 8.0"),
        ("cudf", "P100", None, "arch-unsupported", "capability 7.0"),
        ("cudf-cu13", "A100", "535", "driver-too-old", "580"),
        ("xformers==0.0.31", "RTX 5090", None, "arch-unsupported", "FlashAttention 3"),
        ("paddlepaddle-gpu", "RTX 5090", None, "arch-unsupported", "own index"),
        ("faster-whisper==1.0.2", "5.0", None, "arch-unsupported", "1.0.2 needs ctranslate2"),
        ("triton==3.9.0", "H100", "570", "driver-too-old", "CUDA 13"),
        ("tensorrt==10.7.0", "RTX 5090", None, "arch-unsupported", "ends at capability 9.0"),
        # The matrix has no row for this release, but its limits hold.
        ("vllm==0.1.4", "P100", None, "arch-unsupported", "capability 7.0"),
    ],
)
def test_a_release_that_cannot_run_is_refused(requirement, gpu, driver, cause, words):
    found = answer(requirement, gpu, driver)
    assert found.problems[0].cause == cause
    assert words in found.problems[0].message


def test_an_older_release_is_chosen_with_its_framework_and_the_reason():
    found = answer("vllm", "V100", "535")
    chosen = found.stack.packages["vllm"]
    assert (
        f"torch=={found.stack.frameworks['torch']}" in MATRIX.find_release("vllm", chosen).requires
    )
    assert found.stack.cuda.startswith("12.")
    assert f"vllm {chosen} is not the newest release" in found.warnings[0]
    assert "V100" in found.warnings[0]
    assert "7.0" in found.serves.compute_capabilities


def test_the_oldest_driver_is_for_the_gpu_that_was_asked_about():
    assert answer("vllm==0.11.2", "A100").serves.min_driver.startswith("525")
    assert answer("vllm==0.11.2", "H100").serves.min_driver.startswith("570")


@pytest.mark.parametrize("name", [name for name, row in MATRIX.packages.items() if row.oldest])
def test_every_package_has_a_release_for_an_a100(name):
    assert name in answer(name, "A100").stack.packages


def test_a_plain_name_gets_the_cuda_of_the_driver():
    assert answer("cudf", "T4", "535").stack.cuda.startswith("12.")
    assert answer("cudf", "T4", "580").stack.cuda.startswith("13.")
    assert answer("cudf", "T4", "580", cuda="12").stack.cuda.startswith("12.")


def test_a_release_gets_no_cuda_that_is_newer_than_it_supports():
    assert answer("numba-cuda==0.4.0", "T4", "580").stack.cuda == "12.9"


def test_a_package_and_a_framework_share_their_cuda():
    assert answer("torch ctranslate2==4.9.5", "A100").stack.cuda.startswith("12.")


def test_bitsandbytes_gets_a_torch_whose_cuda_it_has_a_library_for():
    assert answer("bitsandbytes==0.45.5", "A100").stack.cuda == "12.8"
    refused = answer("bitsandbytes==0.45.5 torch==2.16.0", "A100")
    assert "libbitsandbytes_cuda132.so" in refused.problems[0].message


def test_a_dependency_that_goes_unused_does_not_refuse_its_dependent():
    assert not answer("xformers==0.0.32.post1", "RTX 5090").compatible
    assert answer("vllm==0.11.0", "RTX 5090").stack.packages["xformers"] == "0.0.32.post1"
    assert not answer("vllm==0.11.0 xformers", "RTX 5090").compatible
    assert not is_optional_dependency("xformers", ["vllm", "diffusers"], MATRIX)


def test_an_extra_brings_its_dependencies():
    assert answer("sglang==0.5.2").stack.frameworks == {}
    assert answer("sglang[all]==0.5.2").stack.frameworks == {"torch": "2.8.0"}


def test_options_constraints_and_overrides_apply():
    assert answer("vllm", as_of="2025-06-15").stack.packages["vllm"] == "0.9.1"
    assert answer("vllm", constraints=["vllm<0.9"]).stack.packages["vllm"] == "0.8.5.post1"
    assert answer("vllm torch==2.7.0").stack.packages["vllm"] == "0.9.2"
    overridden = answer("vllm==0.9.1", overrides=["torch==2.7.1"])
    assert overridden.stack.frameworks == {"torch": "2.7.1"}


@pytest.mark.parametrize(
    ("requirements", "options", "words"),
    [
        ("vllm==0.9.1 torch==2.8.0", {}, "needs torch==2.7.0"),
        ("vllm==0.9.1", {"python": "3.14"}, "Python 3.9-3.12"),
        ("vllm==0.9.1", {"cuda": "11.8"}, "CUDA 12"),
        ("vllm==90", {}, "`envbuild refresh`"),
        ("vllm==0.2.99", {}, "`envbuild lock` judges it"),
        ("cudf==0.6.1.post1", {}, "placeholder"),
    ],
)
def test_a_request_without_a_known_build_says_what_exists(requirements, options, words):
    found = answer(requirements, "A100", **options)
    assert found.problems[0].cause == "no-such-build"
    assert words in found.problems[0].message
    assert found.alternatives


def test_an_answer_without_kernels_to_go_by_says_so():
    assert "no kernels of tensorrt-cu12" in answer("tensorrt==10.4.0", "A100").warnings[0]
    assert answer("faster-whisper", "A100").warnings == ()


def test_a_cap_keeps_the_framework_that_a_release_was_built_for():
    assert answer("vllm==0.2.2", "V100").stack.frameworks == {"torch": "2.1.2"}


def test_forward_compatibility_is_offered():
    assert answer("vllm==0.20.0", "A100", "570").with_cuda_compat.packages["vllm"] == "0.20.0"


@pytest.mark.parametrize(
    "arguments",
    [
        "numba-cuda[cu13] --gpu V100 --driver 535",
        "vllm==0.11.2 --gpu H100 --driver 550",
        "cudf-cu13 --gpu T4 --driver 535",
        "xformers==0.0.31 torch==2.7.1 --gpu 'RTX 5090'",
    ],
)
def test_each_suggested_command_resolves(cli, arguments):
    reply = cli("resolve", *shlex.split(arguments))
    commands = [line for line in reply.out.splitlines() if "envbuild make " in line]
    assert reply.code == 1
    assert commands
    for command in commands:
        assert cli("resolve", *shlex.split(command)[2:]).code == 0, command


def test_list_shows_the_releases_that_fit(cli):
    stacks = cli("list", "tensorrt>=10", "--gpu", "V100", "--json").json
    assert stacks[0]["packages"] == {"tensorrt": "10.4.0"}
    table = cli("list", "torch==2.7.0", "vllm==0.9.1").out
    assert "FRAMEWORK" in table
    assert "torch 2.7.0" in table.partition("PACKAGE")[2]
    assert cli("list", "flash-attn>=2", "--gpu", "T4").code == 1


@pytest.mark.parametrize(
    "requirement", ["vllm[rocm]", "vllm==0.11.0+rocm700", "vllm-tpu", "sglang[all_hip]"]
)
def test_a_build_for_other_hardware_is_bad_input(cli, requirement):
    reply = cli("resolve", requirement)
    assert (reply.code, "other hardware" in reply.err) == (2, True)


def test_a_request_for_a_framework_does_not_read_the_packages():
    matrix = Matrix(MATRIX.folder)
    assert resolve(Request.parse(["torch", "torchvision"]), Target(), matrix=matrix).compatible
    assert "packages" not in vars(matrix)


@pytest.mark.parametrize(
    ("requirement", "majors", "for_cuda_12"),
    [
        ("cudf>=25.10", ["13", "12"], "cudf-cu12>=23.6,>=25.10"),
        ("cudf-cu12", ["12"], "cudf-cu12"),
        ("numba-cuda>=0.20", ["13", "12"], "numba-cuda[cu12]>=0.14,>=0.20"),
        ("tensorrt==8.6.1", None, "tensorrt==8.6.1"),
        ("numpy", None, "numpy"),
    ],
)
def test_a_plain_name_becomes_a_real_one(requirement, majors, for_cuda_12):
    assert list_cuda_majors([requirement], MATRIX) == majors
    assert to_real_requirements([requirement], "12.6", MATRIX) == [for_cuda_12]


@pytest.mark.parametrize(("capability", "fits"), [("12.0", True), ("7.5", False)])
def test_a_checkout_with_no_stated_version_counts_as_the_newest(capability, fits):
    machine, matrix = Machine(None, capability), load_matrix()
    assert (not judge_limits("flash-attn", "0", machine, None, matrix).problems) == fits
    assert not matrix.package_named("cudf").is_placeholder("0")


def test_a_release_from_before_the_rows_is_not_refused_but_keeps_its_limits(cli):
    reply = cli("resolve", "xgboost==0.82", "torch==2.5.1", "--gpu", "GTX 1080 Ti", "--json")
    assert (reply.code, reply.json["stack"]["frameworks"]) == (0, {"torch": "2.5.1"})
    assert reply.json["warnings"][0].startswith("xgboost==0.82 is older than the releases")
    reply = cli("resolve", "vllm==0.1.7", "--gpu", "GTX 1080 Ti", "--json")
    assert (reply.code, reply.json["problems"][0]["cause"]) == (1, "arch-unsupported")


@pytest.mark.parametrize("name", ["flashinfer-python", "flashinfer-cubin"])
def test_vllm_works_without_any_part_of_flashinfer(name):
    assert is_optional_dependency(name, ["vllm"], load_matrix())
