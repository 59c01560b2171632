import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.nvidia import packages

QUESTIONS = {
    "wheel": packages.is_nvidia_wheel,
    "package": packages.is_nvidia_package,
    "cudnn": packages.is_cudnn_wheel,
    "collectives": packages.is_collectives_wheel,
    "component": packages.is_cuda_component,
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvidia-cublas", "wheel package component"),
        ("nvidia-cudnn-cu12", "wheel package cudnn component"),
        ("nvidia-cudnn-frontend", "wheel package component"),
        ("nvidia-nccl-cu12", "wheel package collectives component"),
        ("nvidia-ml-py", "wheel package"),
        ("cuda-toolkit", "package component"),
        ("libcublas-dev", "component"),
        ("cuda-nvrtc", "component"),
        ("cuda-kernels", ""),
        ("torch", ""),
    ],
)
def test_a_package_is_in_its_groups_and_no_others(name, expected):
    assert [
        group for group, ask in QUESTIONS.items() if ask(name, load_shipped_matrix())
    ] == expected.split()


@pytest.mark.parametrize(
    ("name", "tags", "expected"),
    [
        ("nvidia-cublas-cu12", "py3-none-manylinux2014_x86_64", True),
        ("nvidia-ml-py", "py3-none-any", False),
        ("nvidia-cudnn-frontend", "cp312-cp312-manylinux2014_x86_64", False),
        ("ruff", "py3-none-manylinux2014_x86_64", False),
    ],
)
def test_a_library_wheel_is_native_and_suits_any_python(name, tags, expected):
    assert (
        packages.is_nvidia_library_wheel(name, f"x-1.0-{tags}.whl", load_shipped_matrix())
        is expected
    )
