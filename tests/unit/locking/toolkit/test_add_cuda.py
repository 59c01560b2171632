"""The CUDA that a lock gets without a framework, and beside one."""

import json
import zipfile

import pytest

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.image.render_context import render
from envbuild.locking.create_lock import lock as create_lock
from envbuild.locking.update.relock import relock
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from tests.support.cuda_wheels import LINUX_TAG, cuda_library
from tests.support.marks import large
from tests.support.offline import versions
from tests.support.projects import package, write_sdist

SERIES = ("12.2", "12.6", "12.9", "13.1", "13.2", "13.5")


@pytest.fixture
def shelf(shelf):
    """NVIDIA's wheels and conda's nvcc, for a few series. Each has its series as its version."""
    for series in SERIES:
        rows = [r for r in load_matrix().cuda_wheels if r.cuda == int(series[:2]) and r.extra]
        pins = [f"{row.wheel}=={series}.1; extra == '{row.extra}'" for row in rows]
        shelf.add("cuda-toolkit", f"{series}.0", requires=pins)
        for row in rows:
            needs = ["nvidia-nvjitlink-cu12"] if row.wheel == "nvidia-cusparse-cu12" else []
            shelf.add(row.wheel, f"{series}.1", tag=LINUX_TAG, requires=needs)
        for name in ("cuda-nvcc", "cuda-version", "cuda-nvml-dev"):
            shelf.add_conda(name, series)
    shelf.add("nvidia-cudnn-cu12", "8.9.7", tag=LINUX_TAG, requires=["nvidia-cublas-cu12"])
    shelf.add("wheel", "1.0")
    for name in ("cuda-profiler-api", "ninja", "cmake", "make", "cuda-driver-dev_linux-64"):
        shelf.add_conda(name, "12.9")
    shelf.add_conda("gxx_linux-64", "12.4")
    shelf.add_conda("sysroot_linux-64", "2.28")
    return shelf


def locked(shelf, *requirements, **options):
    return shelf.lock(*requirements, python="3.12", **options)


def libraries(lock):
    return {name: v for name, v in versions(lock).items() if name.startswith("nvidia-")}


def add_binary_wheel(shelf, name, *needs):
    path = shelf.add(name, "1.0", tag=LINUX_TAG)
    with zipfile.ZipFile(path, "a") as wheel:
        wheel.writestr(f"{name}/lib.so", cuda_library("sm_70 sm_75 sm_80", needs=needs))


def test_devel_alone_gives_a_toolkit_that_compiles_for_the_target(shelf):
    lock = locked(shelf, devel=True, gpu="RTX 4090", driver="560")
    assert (lock.stack.cuda, lock.cuda_architectures) == ("12.6", "89")
    assert {"nvidia-cublas-cu12", "nvidia-cufft-cu12"} <= libraries(lock).keys()
    assert set(libraries(lock).values()) == {"12.6.1"}
    assert {file.name for file in lock.files_in_layer("cuda")} == libraries(lock).keys()
    assert {"cuda-nvcc", "cmake", "make"} <= {each.name for each in lock.compiler}
    assert b'CUDAARCHS="89"' in render(lock, matrix=load_matrix()).files["Dockerfile"]


@large
def test_cuda_alone_gives_the_libraries_and_no_compiler(shelf):
    lock = locked(shelf, cuda="12.2", cudnn="8")
    assert (lock.stack.cuda, lock.stack.cudnn, lock.compiler) == ("12.2", "8.9.7", ())
    assert set(libraries(lock).values()) == {"12.2.1", "8.9.7"}


def test_a_package_gets_the_libraries_that_it_opens_by_name(shelf):
    shelf.add("ctranslate2", "4.4.0")
    lock = locked(shelf, "ctranslate2", gpu="T4", driver="535")
    assert libraries(lock) == {"nvidia-cublas-cu12": "12.2.1", "nvidia-cudnn-cu12": "8.9.7"}
    assert any("ctranslate2 4.4.0 needs: nvidia-cublas-cu12 12.2.1" in n for n in lock.notes)

    # A later lock keeps the series, although a newer one would fit.
    request = Request.parse(["ctranslate2"], python="3.12")
    again = create_lock(request, Target.parse(["T4"]), shelf.sources(), previous=lock)
    assert libraries(again) == libraries(lock)


def test_an_unknown_wheel_gets_what_it_links_to_and_all_of_one_series(shelf):
    add_binary_wheel(shelf, "sparse", "libcusparse.so.12", "libcufft.so.11")
    lock = locked(shelf, "sparse", gpu="A100", driver="560")
    names = ("cusparse", "cufft", "nvjitlink")
    assert libraries(lock) == {f"nvidia-{name}-cu12": "12.6.1" for name in names}


@large
def test_a_package_keeps_its_own_libraries_unless_cuda_names_others(shelf):
    shelf.add("app", "1.0", requires=["nvidia-cuda-runtime-cu12", "nvidia-cublas-cu12"])
    assert set(libraries(locked(shelf, "app", driver="535")).values()) == {"12.9.1"}
    moved = locked(shelf, "app", cuda="12.6")
    assert (moved.stack.cuda, set(libraries(moved).values())) == ("12.6", {"12.6.1"})


@large
def test_libraries_that_are_older_than_the_gpu_stay_if_a_package_pins_them(shelf):
    lock = locked(shelf, "nvidia-cuda-runtime-cu12==12.2.1", gpu="RTX 5090")
    assert (lock.stack.cuda, libraries(lock)) == ("12.2", {"nvidia-cuda-runtime-cu12": "12.2.1"})


@pytest.mark.parametrize(
    ("options", "cause", "said"),
    [
        ({"cuda": "13.1", "gpu": "V100"}, "arch-unsupported", "does not support the V100"),
        ({"gpu": "V100"}, "arch-unsupported", "needs CUDA 13.0 to"),
        ({"driver": "550"}, "driver-too-old", "Driver 550 is too old for CUDA 13"),
        ({"cuda": "12.6"}, "no-such-build", "rules out --cuda 12.6"),
    ],
)
def test_a_cuda_that_cannot_be_had_is_refused(shelf, options, cause, said):
    shelf.add("app", "1.0", requires=["nvidia-cuda-runtime"])
    with pytest.raises(IncompatibleError, match=said) as refusal:
        locked(shelf, "app", **options)
    assert refusal.value.resolution.problems[0].cause == cause


def test_a_framework_is_chosen_so_that_a_package_can_share_its_cuda(shelf):
    shelf.add("ctranslate2", "4.7.0")
    shelf.add("torch", "2.7.1", requires=["nvidia-cublas-cu12==12.6.1"])
    shelf.add("torch", "2.11.0", requires=["nvidia-cublas==13.1.1"])
    lock = locked(shelf, "torch", "ctranslate2", constraints=["torch<2.12"], gpu="A100")
    assert libraries(lock) == {"nvidia-cublas-cu12": "12.6.1"}
    assert "Chose torch 2.7.1 (CUDA 12.6), because ctranslate2 4.7.0 needs CUDA 12." in lock.notes

    pinned = locked(shelf, "torch==2.11.0", "ctranslate2", gpu="A100")
    assert libraries(pinned) == {"nvidia-cublas": "13.1.1", "nvidia-cublas-cu12": "12.9.1"}
    assert [file.name for file in pinned.files_in_layer("cuda")] == ["nvidia-cublas"]


def test_a_known_source_is_built_with_its_switch_and_not_with_a_faulty_nvcc(shelf):
    name = "llama-cpp-python"
    write_sdist(shelf.wheels, name, "0.3.16", package(name, "0.3.16") | {"a.cu": ""})
    lock = locked(shelf, name, gpu="RTX 4090", build_env=["CMAKE_ARGS=-DGGML_AVX2=off"])
    files = render(lock, matrix=load_matrix()).files
    recipe = json.loads(files[f"layers/built/{name}.json"])
    assert (lock.stack.cuda, recipe["cuda"], recipe["architectures"]) == ("13.1", "required", "8.9")
    assert recipe["switches"]["CMAKE_ARGS"].startswith("-DGGML_CUDA=on -DGGML_NATIVE=off")
    assert libraries(lock).keys() == {"nvidia-cublas", "nvidia-cuda-runtime"}
    assert not lock.devel

    named = locked(shelf, name, gpu="RTX 4090", cuda="13.2")
    compiler = {each.name: each.version for each in named.compiler}
    assert (named.stack.cuda, compiler["cuda-nvcc"]) == ("13.2", "13.1")

    for_cpu = locked(shelf, name, gpu="RTX 4090", build_env=["CMAKE_ARGS=-DGGML_CUDA=OFF"])
    assert (for_cpu.stack.cuda, for_cpu.compiler, for_cpu.recipes[name].cuda) == (None, (), None)


def test_an_unknown_cmake_project_gets_the_libraries_that_it_names(shelf):
    cmake = "project(fft LANGUAGES CXX CUDA)\ntarget_link_libraries(fft CUDA::cufft)\n"
    write_sdist(shelf.wheels, "fft", "1.0", package("fft") | {"CMakeLists.txt": cmake, "a.cu": ""})
    lock = locked(shelf, "fft", driver="560")
    assert libraries(lock).keys() == {"nvidia-cufft-cu12", "nvidia-cuda-runtime-cu12"}
    recipe = lock.recipes["fft"]
    assert (recipe.cuda, recipe.architectures) == ("required", "5.0;6.0;7.0;8.0;9.0")


def test_a_package_that_compiles_at_run_time_keeps_nvcc(shelf):
    write_sdist(shelf.wheels, "pycuda", "2025.1", package("pycuda", "2025.1") | {"a.cpp": ""})
    lock = locked(shelf, "pycuda", gpu="T4")
    assert (lock.devel, lock.stack.cuda, lock.cuda_architectures) == (True, "13.2", "75")
    assert any(
        note.startswith("The image has nvcc, for the kernels of pycuda") for note in lock.notes
    )


@large
def test_changing_a_lock_keeps_its_cuda(shelf):
    shelf.add("six", "1.0")
    lock = locked(shelf, devel=True, cuda="12.6", gpu="T4")
    changed = relock(lock, ["six"], Target(), shelf.sources(), matrix=load_matrix())
    assert (changed.stack, changed.compiler) == (lock.stack, lock.compiler)
    assert (libraries(changed), changed.cuda_architectures) == (libraries(lock), "75")
