import json

import pytest
from msgspec import structs

from envbuild.compatibility.resolver import IncompatibleError, require_buildable, resolve
from envbuild.compatibility.supported_targets import describe_supported_targets
from envbuild.matrix.schema import build_sort_key
from envbuild.matrix.tables import Matrix, load_shipped_matrix
from envbuild.matrix.user_overlay import FrameworkAdditions, Overlay
from envbuild.matrix.versions import parse_version
from envbuild.model.request import Request
from envbuild.model.stack import find_stack_parts
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError

MATRIX = load_shipped_matrix()


def ask(requirements, gpus="", driver=None, vendor=False, **pins):
    request = Request.parse(requirements.split(), **pins)
    return resolve(request, Target.parse(gpus.split(), driver), vendor=vendor)


def short(stack):
    return " ".join([*stack.frameworks.values(), stack.cuda])


# Most cases cap the release, so that a new one in the matrix changes no answer.
@pytest.mark.parametrize(
    ("requirements", "gpus", "driver", "vendor", "stack"),
    [
        ("torch<2.17", "", None, False, "2.16.0 13.2"),
        ("torch<2.17", "T4", "580", False, "2.16.0 13.2"),
        ("torch", "T4", "535", False, "2.10.0 12.8"),
        ("torch", "1080ti", "580", False, "2.7.1 12.6"),
        ("torch", "1080ti", "580", True, "2.14.1 12.6"),
        ("torch", "A100", "470", False, "2.0.1 11.7"),
        ("torch", "A100", "470", True, "2.7.1 11.8"),
        ("torch", "K80", None, True, "2.3.1 11.8"),
        ("torch", "V100 B200", None, False, "2.10.0 12.8"),
        ("torch==2.8.0", "T4", "560", True, "2.8.0 12.6"),
        ("torch==2.8.0", "T4", "580", True, "2.8.0 12.8"),
        ("torch==2.7.1+cu126", "", None, False, "2.7.1 12.6"),
        ("torch==2.7.1+cu118", "", None, True, "2.7.1 11.8"),
        ("PyTorch~=2.5.0", "", None, False, "2.5.1 12.4"),
        ("torchvision==0.20.1", "", None, False, "2.5.1 12.4"),
        ("torch<2.4 numpy>=2", "", None, False, "2.3.1 12.1"),
        ("torch==2.1.0 numpy>1.24", "", None, False, "2.1.0 12.1"),
        ("torch==2.1.0;os_name=='nt' torch==2.6;os_name!='nt'", "", None, False, "2.6.0 12.4"),
        ("cupy<14.3", "1080ti", None, False, "14.2.0 12.9"),
        ("cupy<14.3", "H100", "535", False, "14.2.0 12.2"),
        ("cupy", "K80", None, False, "13.6.0 11.3"),
        ("tensorflow==1.15.5", "1080ti", None, False, "1.15.5 10.0"),
        ("tensorflow-gpu==2.4.0", "A100", None, False, "2.4.0 11.0"),
        ("jax[cuda12]<0.12", "T4", None, False, "0.11.2 12.9"),
        ("mxnet-cu112", "", None, False, "1.9.1 11.2"),
        ("mxnet", "K80", None, False, "1.9.1 10.2"),
        ("onnxruntime-gpu<1.19", "T4", "470", False, "1.18.1 11.8"),
        ("torch==1.10.0", "A100", None, True, "1.10.0 11.3"),
        ("matlab==R2023b", "", None, False, "R2023b 11.8"),
        ("matlab", "K80", None, False, "R2023b 11.8"),
        ("cupy-cuda11x", "", None, False, "13.6.0 11.8"),
        ("torch==2.7.1 cupy<14", "T4", None, False, "2.7.1 13.6.0 12.6"),
    ],
)
def test_the_stack_chosen(requirements, gpus, driver, vendor, stack):
    assert short(ask(requirements, gpus, driver, vendor).stack) == stack


@pytest.mark.parametrize(
    ("requirements", "python"),
    [("torch==2.7.1", "3.13"), ("torch==2.3.1", "3.11"), ("torch;python_version<'3.12'", "3.11")],
)
def test_the_python_chosen(requirements, python):
    assert ask(requirements).stack.python == python


def test_a_constraint_limits_a_framework_but_does_not_ask_for_it():
    assert short(ask("torch", constraints=["torch<2.6"]).stack) == "2.5.1 12.4"
    assert ask("rich", constraints=["torch<2.6"]).stack.frameworks == {}


def test_what_a_stack_serves():
    assert describe_supported_targets(ask("torch==2.7.1").serves, MATRIX) == (
        "Maxwell (5.0) to Hopper (9.0); driver 525.60.13 or newer (560.28.03 in full)"
    )


@pytest.mark.parametrize(
    ("requirements", "options", "said"),
    [
        ("torch==2.7.1", {"driver": "535"}, "minor-version compatibility"),
        ("torch==2.3.1", {"python": "3.12"}, "compiles models only up to Python 3.11"),
        ("torch", {"python": "3.11.4"}, "any release of 3.11"),
        ("torch tf-nightly", {}, "tf-nightly goes in as a plain package"),
        ("mxnet-cu80==0.11.0", {}, "No index has CUDA 8.0"),
        ("mxnet-cu100==1.9.0", {}, "No index has CUDA 10.0 with cuDNN 7 and NCCL"),
        ("torch==2.0.1", {"gpus": "4090"}, "CUFFT_INTERNAL_ERROR"),
        ("transformers", {"gpus": "T4"}, "No framework was named"),
    ],
)
def test_warnings(requirements, options, said):
    (warning,) = ask(requirements, **options).warnings
    assert said in warning


ARCH, DRIVER, NONE = "arch-unsupported", "driver-too-old", "no-such-build"


@pytest.mark.parametrize(
    ("requirements", "options", "cause", "said"),
    [
        ("torch==2.7.1", {"gpus": "5090", "cuda": "12.6"}, ARCH, "it ends at sm_90."),
        ("torch==2.7.1", {"gpus": "5090"}, ARCH, "2.7.1 (CUDA 12.8) fits, but is only on"),
        ("torch", {"gpus": "1080ti 5090"}, ARCH, "make an image for each"),
        ("cupy", {"gpus": "V100", "cuda": "13"}, ARCH, "it starts at sm_75"),
        ("torch>=2", {"gpus": "T4", "driver": "440"}, DRIVER, "needs 450.80.02"),
        ("torch", {"gpus": "5090", "driver": "550"}, DRIVER, "needs 570"),
        ("torch==2.7.1+cu118", {}, NONE, "--torch-index"),
        ("torch==2.7.1+cpu", {}, NONE, "comes as +cu118, +cu126, +cu128"),
        ("torch==2.7.5", {}, NONE, "are 2.7.0, 2.7.1, 2.8.0"),
        ("torch==2.8.0 torch==2.9.0", {}, NONE, "torch==2.8.0 and torch==2.9.0 conflict"),
        ("cupy-cuda11x cupy-cuda12x", {}, NONE, "conflict"),
        ("torch==2.7.1 torchvision==0.15.2", {}, NONE, "goes with torchvision 0.22.1"),
        ("torch torchvision==0.1", {}, NONE, "releases of torchvision are 0.2.1"),
        ("torch==2.1.0 numpy>=2", {}, NONE, "needs numpy<2, which conflicts with numpy>=2"),
        ("tensorflow==2.22.0 numpy>=2.6", {}, NONE, "needs numpy<2.6, which conflicts"),
        ("torch==2.7.1", {"cuda": "12.2"}, NONE, "There is CUDA 11.8, 12.6, 12.8."),
        ("torch==2.0.1", {"python": "3.12"}, NONE, "There is Python 3.8, 3.9, 3.10, 3.11."),
        ("cupy", {"cudnn": "9"}, NONE, "There is cuDNN 8.9."),
        ("torch==2.0.1 cupy>=14", {}, NONE, "share one CUDA"),
        ("torch==2.1.0 jax==0.6.2", {}, NONE, "share one"),
        ("torch==2.3.1 jax==0.4.34", {}, NONE, "share one cuDNN: torch==2.3.1 has 8.9"),
        ("", {"python": "3.4"}, NONE, "No image has Python 3.4"),
        ("cupy-cuda102", {}, NONE, "does not know the GPU builds of cupy-cuda102"),
        ("tensorflow==1.15.5", {"gpus": "A100"}, ARCH, "has a known fault on the A100"),
        ("matlab==R2024b", {"gpus": "5090"}, ARCH, "it ends at capability 9.0"),
        ("jax", {"as_of": "2021-06-01"}, NONE, "No such build of jax existed on 2021-06-01"),
    ],
)
def test_refusals(requirements, options, cause, said):
    found = ask(requirements, **options)
    assert (found.compatible, found.stack, found.problems[0].cause) == (False, None, cause)
    assert said in found.problems[0].message


@pytest.mark.parametrize(
    ("requirements", "options", "first"),
    [
        ("torch==2.7.1", {"gpus": "5090", "cuda": "12.6", "vendor": True}, "2.7.1 12.8"),
        ("torch==2.7.1", {"gpus": "5090"}, "2.8.0 12.8"),
        ("torch", {"cuda": "12.2"}, "2.4.1 12.1"),
        ("torch>=2", {"python": "3.7"}, "2.4.1 12.1"),
        ("torch==2.1.0 numpy>=2", {}, "2.3.0 12.1"),
        ("torch==1.13.9", {}, "1.13.1 11.7"),
    ],
)
def test_the_first_alternative_is_the_nearest(requirements, options, first):
    assert short(ask(requirements, **options).alternatives[0]) == first


def test_a_framework_given_as_a_file_is_not_taken_for_the_newest():
    with pytest.raises(BadInputError, match="cannot be given as a file"):
        ask("/wheels/torch-2.1.0-cp311-cp311-linux_x86_64.whl")


def test_a_day_in_the_past_gives_the_release_of_that_day():
    assert str(ask("tensorflow", "V100", as_of="2021-06-01").stack) == (
        "tensorflow 2.5.0, Python 3.9, CUDA 11.2, cuDNN 8.1.0"
    )


def test_a_gpu_newer_than_the_day_is_told_the_earliest_stack():
    found = ask("torch", "5090", as_of="2021-06-01")
    assert "The earliest stack that fits is torch 2.8.0" in found.problems[-1].message
    assert short(found.alternatives[0]) == "2.8.0 12.8"


def test_cudnn_is_held_back_for_an_old_gpu():
    assert ask("tensorflow<2.23", "1080ti", "535").stack.cudnn == "9.10.2"
    assert parse_version(ask("tensorflow<2.23", "T4", "535").stack.cudnn) > parse_version("9.11")


def test_a_stack_that_no_index_has_is_judged_and_needs_a_base():
    wanted = Request.parse(["theano==0.9.0"], cuda="8", cudnn="5.1")
    target = Target.parse(["K40c"])
    assert resolve(wanted, target).needs_base
    require_buildable(structs.replace(wanted, base="mine:1"), target, vendor=False, matrix=MATRIX)
    with pytest.raises(IncompatibleError, match="pass --base") as caught:
        require_buildable(wanted, target, vendor=False, matrix=MATRIX)
    assert caught.value.resolution.alternatives[0].frameworks.keys() == {"theano"}


@pytest.mark.parametrize(("gpu", "helped"), [("A100", True), ("3090", False)])
def test_forward_compatibility_is_for_data_centre_gpus(gpu, helped):
    refusal = ask("torch==2.14.1", gpu, "535")
    assert (refusal.compatible, bool(refusal.with_cuda_compat)) == (False, helped)
    assert ask("torch==2.14.1", gpu, "535", cuda_compat=True).stack == refusal.with_cuda_compat


@pytest.mark.parametrize(
    ("requirement", "cuda", "built"),
    [
        ("tensorflow==2.10.1", "11.7", "11.2"),
        ("onnxruntime==1.20.2", "12.1", "12.2"),
        ("mxnet==1.9.1", "11.6", "11.2"),
        ("mxnet==1.9.1", "11.8", "11.7"),
    ],
)
def test_a_pinned_series_of_the_same_major_is_tolerated(requirement, cuda, built):
    found = ask(requirement, "T4", cuda=cuda)
    assert found.stack.cuda == cuda
    assert any(f"built for CUDA {built}" in warning for warning in found.warnings)
    assert [part.build.cuda[0] for part in find_stack_parts(found.stack, MATRIX)] == [built]


@pytest.mark.parametrize(
    ("requirement", "cuda"),
    [
        ("tensorflow==2.10.1", "12.0"),
        ("tensorflow==2.4.0", "11.2"),
        ("tensorflow==2.3.0", "10.2"),
        ("tensorflow==2.17.0", "12.4"),
        ("tensorflow==2.13.0", "11.7"),
        ("onnxruntime==1.14.1", "11.1"),
    ],
)
def test_other_sonames_and_pinned_libraries_are_not_tolerated(requirement, cuda):
    assert ask(requirement, cuda=cuda).problems[0].cause == "no-such-build"


def test_a_build_for_the_series_wins_over_one_that_tolerates_it():
    assert short(ask("tensorflow==2.10.1", cuda="11").stack) == "2.10.1 11.2"
    assert short(ask("onnxruntime", cuda="12.4").stack) == "1.23.2 12.4"


def test_older_libraries_do_not_make_ptx_older():
    found = ask("onnxruntime==1.20.2", "H100", "530", cuda="12.1")
    assert found.problems[0].cause == "ptx-too-new"


# That report is of the Windows wheel. The Linux wheel holds sm_35 kernels.
OTHER_PLATFORM = "tensorflow/tensorflow#22594"


def test_stacks_that_people_reported(shared_cases):
    lines = (shared_cases / "verdicts.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if case["source"] != OTHER_PLATFORM]
    assert cases
    for case in cases:
        request = Request.parse([f"{case['framework']}=={case['version']}"], cuda=case["cuda"])
        found = resolve(request, Target.parse([case["gpu"]], case["driver"]))
        cause = found.problems[0].cause if found.problems else None
        assert (found.compatible, cause) == (case["works"], case["cause"]), case


def test_a_range_of_pythons_limits_the_choice():
    def within(allowed):
        return resolve(Request.parse(["torch==2.7.1"], requires_python=allowed), Target())

    assert within(">=3.9.2,<3.12").stack.python == "3.11"
    assert within("==3.10.4").stack.python == "3.10"
    assert "has Python <3.8. There is Python 3.9," in within("<3.8").problems[0].message


def test_the_answer_comes_from_the_given_matrix_alone():
    newest = max(MATRIX.frameworks["torch"].builds, key=build_sort_key)
    addition = structs.replace(newest, version="99.0", index="default")
    larger = Matrix(MATRIX.folder, Overlay(1, {"torch": FrameworkAdditions((addition,))}))
    request = Request.parse(["torch"])
    releases = [
        resolve(request, Target(), matrix=matrix).stack.frameworks["torch"]
        for matrix in (MATRIX, larger, MATRIX)
    ]
    assert releases == [newest.version, "99.0", newest.version]
