"""Logs of GPU packages: the package at fault, its fix, and the command that changes it."""

import json
import shlex

import pytest

from envbuild import Request, Target, diagnose, resolve
from envbuild.diagnosis.logs.package_facts import PackageCollector
from envbuild.diagnosis.logs.signatures import load_package_profiles, load_signatures
from envbuild.matrix.tables import load_matrix
from envbuild.util.textfile import CHUNK_BYTES

NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
OLD_DRIVER = "RuntimeError: CUDA driver version is insufficient for CUDA runtime version\n"


def traceback(*files):
    folder = "/envs/triton/lib/python3.12/site-packages"
    frames = "".join(f'  File "{folder}/{file}", line 17, in run\n' for file in files)
    return f"Traceback (most recent call last):\n{frames}"


def collect(text):
    collector = PackageCollector()
    collector.add_text(" ".join(text.split()))
    return collector


def requirements_of(command):
    """Return the packages of a suggested command, after checking that `resolve` accepts it."""
    words = shlex.split(command)[2:]
    flags = dict(zip(words, [*words[1:], None], strict=True))
    first_flag = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
    target = Target.parse([flags["--gpu"]] if "--gpu" in flags else [], flags.get("--driver"))
    request = Request.parse(words[:first_flag], cuda=flags.get("--cuda"))
    assert not resolve(request, target).problems
    return words[:first_flag]


@pytest.mark.parametrize(
    ("text", "versions"),
    [
        ("vllm 0.9.2\ncudf-cu12   25.6.0", {"vllm": "0.9.2", "cudf": "25.6.0"}),
        ("flash_attn==2.7.4.post1", {"flash-attn": "2.7.4.post1"}),
        ("[pip3] triton==3.4.0\nvLLM Version : 0.11.0", {"triton": "3.4.0", "vllm": "0.11.0"}),
        ("Initializing a V1 LLM engine (v0.8.5.post1) with vllm", {"vllm": "0.8.5.post1"}),
        ("Warp 1.7.1 initialized:", {"warp-lang": "1.7.1"}),
        ("Using cached xformers-0.0.31-cp39-abi3-linux_x86_64.whl", {"xformers": "0.0.31"}),
        ("site-packages/bitsandbytes-0.38.1-py3.8.egg/a.py", {"bitsandbytes": "0.38.1"}),
        ("sglang 0.4.1\nSuccessfully installed six-1.17.0 sglang-0.5.2", {"sglang": "0.5.2"}),
        ("already satisfied: vllm>=0.6 in /v/lib (from trl) (0.7.3)", {"vllm": "0.7.3"}),
        ("tensorrt_cu13 10.13.3.9", {"tensorrt": "10.13.3.9"}),
        ("This requires vllm==0.6.3, or xformers>=0.0.20", {}),
        ("pytorch-triton 3.1.0, vllm-flash-attn 2.6.1", {}),
        ("vllm 0.9.2 and vllm 0.9.1", {}),
    ],
)
def test_versions_are_read_from_any_listing(text, versions):
    assert collect(text).versions() == versions


@pytest.mark.parametrize(
    ("text", "packages"),
    [
        (traceback("vllm/a.py", "xformers/triton/b.py", "torch/c.py"), ["xformers", "vllm"]),
        (traceback("transformers/integrations/deepspeed.py"), []),
        ('File "/envs/vllm/lib/python3.12/runpy.py", line 8', []),
        ("site-packages/bitsandbytes/cextension.py:34: UserWarning: old", []),
        ("C:\\v\\Lib\\site-packages\\flash_attn_2_cuda.cp312-win_amd64.pyd", ["flash-attn"]),
        ("Failed building wheel for llama-cpp-python", ["llama-cpp-python"]),
        ("deepspeed 0.15.0\nlmdeploy 0.9.2\nfaster-whisper 1.1.1", []),
    ],
)
def test_a_package_that_is_only_named_did_not_run(text, packages):
    assert collect(text).packages_that_ran() == packages


def test_the_profiles_agree_with_each_other_and_with_the_matrix():
    profiles = load_package_profiles()
    known = {*profiles, *load_matrix().frameworks}
    for profile in profiles.values():
        assert {*profile.pins, profile.part_of} - {None} <= known
    for row in load_signatures():
        assert set(row.package_fix) <= set(profiles)
        assert row.fix or not (row.package_fix or row.general_fix)
        assert row.package or not row.fixed_in


@pytest.mark.parametrize(
    ("log", "cause", "package", "advice"),
    [
        (
            traceback("vllm/a.py")
            + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate",
            "out-of-memory",
            "vllm",
            "--max-model-len",
        ),
        (
            traceback("vllm/a.py", "flashinfer/jit/core.py") + "RuntimeError: Could not find nvcc",
            "toolchain",
            "flashinfer-python",
            "VLLM_USE_FLASHINFER_SAMPLER=0",
        ),
        (
            traceback("sgl_kernel/a.py")
            + "ImportError: libnuma.so.1: cannot open shared object file",
            "library-missing",
            "sglang",
            "libnuma1",
        ),
        (
            "OSError: libcublas.so.12: cannot open shared object file",
            "library-missing",
            None,
            "pip install nvidia-cublas-cu12",
        ),
        (
            traceback("cuml/a.py") + "ImportError: libcuml++.so: undefined symbol: _ZN4raft3fooEv",
            "extension-abi",
            "cuml",
            "in one release",
        ),
        # The framework is at fault, and not the package that called it.
        (
            traceback("deepspeed/a.py", "torch/cuda/b.py") + "Torch not compiled with CUDA enabled",
            "cpu-only-build",
            None,
            "torch.version.cuda",
        ),
    ],
)
def test_the_first_step_is_the_fix_for_the_package_at_fault(log, cause, package, advice):
    found = diagnose(log)
    assert (found.cause, found.package) == (cause, package)
    assert advice in found.fix[0]


def test_an_unknown_error_inside_a_package_points_at_that_package():
    found = diagnose(traceback("deepspeed/a.py") + "AttributeError: 'Field' has no 'required'")
    assert any("came up in deepspeed" in step for step in found.fix)


def test_a_package_is_changed_through_the_one_that_pins_it():
    found = diagnose(traceback("vllm/a.py", "xformers/ops/b.py") + NO_KERNEL)
    assert (found.package, found.command) == ("xformers", "envbuild make vllm")


def test_a_known_fault_gets_a_release_that_has_the_fix():
    log = "Failed to get driver entry point 'cuDeviceGetUuid' (CUDA error 1)\nWarp {} initialized"
    assert requirements_of(diagnose(log.format("1.7.1")).command) == ["warp-lang>=1.10"]
    assert requirements_of(diagnose(log.format("1.10.1")).command) == ["warp-lang>=1.10,>1.10.1"]


@pytest.mark.parametrize(
    ("name", "failed", "error", "gpu", "driver"),
    [
        ("vllm", "0.20.2", OLD_DRIVER, "H100", "570"),
        ("xformers", "0.0.31", NO_KERNEL, "RTX 5090", "575"),
        ("cudf", "25.6.0", NO_KERNEL, "P100", "535"),
    ],
)
def test_the_command_changes_the_release_that_failed(name, failed, error, gpu, driver):
    log = f"{name}=={failed}\n{traceback(f'{name}/a.py')}{error}"
    found = diagnose(log, Target.parse([gpu], driver))
    (requirement,) = requirements_of(found.command)
    assert requirement.startswith(f"{name}==")
    assert requirement != f"{name}=={failed}"
    assert found.fix[-1].startswith(f"Change {name} {failed} to ")


def test_the_same_release_is_proposed_only_in_another_build():
    log = f"tensorrt 10.13.3.9\n{traceback('tensorrt/a.py')}{OLD_DRIVER}"
    command = diagnose(log, Target.parse(["T4"], "535")).command
    assert requirements_of(command) == ["tensorrt-cu12==10.13.3.9"]


def test_with_no_release_for_the_gpu_there_is_no_command():
    found = diagnose(f"vllm 0.9.2 on a GTX 1080 Ti\n{traceback('vllm/a.py')}{NO_KERNEL}")
    assert found.command is None
    assert "vllm 0.9.2 does not support" in found.notes[0]


def test_a_framework_that_fits_the_gpu_is_not_proposed_again():
    found = diagnose(f"torch 2.8.0+cu128 on a GeForce RTX 5090\n{NO_KERNEL}")
    assert found.command is None
    assert "itself fits this machine" in found.fix[-1]


def test_no_text_of_the_log_reaches_the_command():
    log = traceback("vllm/$(id).py", "vllm/a.py") + f"vllm==0.9.2+x`id`;reboot\n{NO_KERNEL}"
    command = diagnose(log).command
    assert "id" not in command
    assert "reboot" not in command
    requirements_of(command)


def test_a_version_is_found_deep_in_a_long_log():
    filler = "step 1200 loss 0.3172\n" * (2 * CHUNK_BYTES // 22)
    assert diagnose(f"{filler}sglang: 0.4.6\n{filler}{NO_KERNEL}").packages == {"sglang": "0.4.6"}


WHAT_FIXED_IT = {
    "101.txt": "TRITON_PTXAS_PATH",
    "103.txt": "HSA_OVERRIDE_GFX_VERSION=10.3.0",
    "105.txt": "again with an older CUDA toolkit",
    "107.txt": "compute_type to float16",
    "109.txt": "cuda-compat",
    "111.txt": "/usr/local/nvidia/lib64",
    "113.txt": "Uninstall every copy of torch",
    "115.txt": "VLLM_WORKER_MULTIPROC_METHOD=spawn",
    "117.txt": "Upgrade warp-lang to 1.10",
    "119.txt": "libnvidia-compute",
    "121.txt": "CUDA toolkit of the same release",
    "123.txt": "build for a CUDA that knows the GPU",
}


@pytest.mark.parametrize("name", WHAT_FIXED_IT)
def test_a_public_report_gets_its_cause_and_what_fixed_it(shared_cases, name):
    folder = shared_cases / "packages"
    cases = map(json.loads, (folder / "reports.jsonl").read_text().splitlines())
    case = next(case for case in cases if case["file"] == name)
    found = diagnose((folder / "reports" / name).read_text())
    assert (found.cause, found.facts) == (case["cause"], case["facts"])
    assert WHAT_FIXED_IT[name] in " ".join(found.fix[:2])
    if found.command:
        requirements_of(found.command)


def test_numbas_linker_error_gets_numbas_fix_without_a_traceback():
    log = "LinkerError: [222] Call to cuLinkAddData results in CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
    diagnosis = diagnose(log)
    assert diagnosis.package == "numba-cuda"
    assert "nvJitLink" in diagnosis.fix[0]


def test_vllm_without_a_gpu_is_not_blamed_on_its_extension():
    missing = """ModuleNotFoundError("No module named 'vllm._C'")\n"""
    error = "RuntimeError: Failed to infer device type, please set the environment variable"
    assert (
        diagnose(f"Failed to import from vllm._C: {missing}{error}").cause == "driver-unavailable"
    )
    assert diagnose(f"Failed to import from vllm._C with {missing}").cause == "extension-abi"
