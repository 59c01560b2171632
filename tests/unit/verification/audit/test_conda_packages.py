"""The audit of an image whose framework and packages come from conda."""

from msgspec import structs

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.target import Machine
from envbuild.verification.inspected_stack import inspect_lock
from tests.unit.verification.observed import TORCH, Seen, binary, library


def conda(name, version, layer, **more):
    return structs.replace(TORCH.conda[0], name=name, version=version, layer=layer, **more)


LOCK = structs.replace(
    TORCH,
    requested=(),
    wheels=(),
    conda=(
        structs.replace(TORCH.conda[0], requested=True),
        conda("cuda-cudart", "12.6.77", "cuda"),
        conda("libcudnn", "9.5.1.17", "cuda"),
        conda("pytorch", "2.7.1", "framework", requested=True, provides={"torch": "2.7.1"}),
        conda("libmagma", "2.9.0", "framework"),
        conda("ffmpeg", "7.1", "packages", requested=True),
    ),
)


def seen():
    libraries = [library("cudart", package="cuda-cudart"), library("cudnn", package="libcudnn")]
    result = Seen(LOCK).set("packages", conda=[package.sha256 for package in LOCK.conda])
    result.set("packages", wheels=[{"name": "torch", "version": "2.7.1", "conda": True}])
    result.set("import ffmpeg", modules=[], programs=["ffmpeg"])
    return result.set("torch import", libraries=libraries)


def test_a_sound_image_passes_and_only_the_named_package_is_checked_besides():
    checks = {check.name: check.status for check in seen().certificate().checks}
    assert set(checks.values()) == {"passed"}
    assert [name for name in checks if name.startswith("import ")] == [
        "import torch",
        "import ffmpeg",
    ]


def test_the_binaries_decide_and_not_the_matrixs_wheels():
    # The wheel of this release has no kernels for sm_120, and has them for the T4.
    blackwell = Machine(compute_capability="12.0")
    matrix = load_shipped_matrix()
    wheel_problems = inspect_lock(TORCH, matrix).find_problems(blackwell)
    assert any("torch" in problem.message for problem in wheel_problems)
    conda_problems = inspect_lock(LOCK, matrix).find_problems(blackwell)
    assert not any("torch" in problem.message for problem in conda_problems)
    newer = seen().set("torch kernels", binaries=[binary("libtorch_cuda.so", "sm_80 sm_90")])
    assert newer.verdict("torch kernels") == ("failed", "arch-unsupported")


def test_a_dependencys_kernels_are_judged():
    magma = binary("libmagma.so.2", "sm_90", package="libmagma")
    result = seen().set("binaries", binaries=[magma])
    assert result.verdict("libmagma kernels") == ("failed", "arch-unsupported")


def test_a_library_of_another_version_than_its_conda_package_fails():
    libraries = [library("cudart", package="cuda-cudart", version="12.4")]
    result = seen().set("torch import", libraries=libraries)
    assert result.verdict("CUDA libraries") == ("failed", "library-conflict")


def test_the_optional_cuda_plugins_that_open_mpi_brings_do_not_fail():
    plugin = binary("libuct_cuda.so.0", "sm_90", package="ucx")
    result = seen().set("binaries", binaries=[plugin])
    assert "ucx libraries" not in result.names()
    assert result.verdict("other kernels") == ("warning", "arch-unsupported")
