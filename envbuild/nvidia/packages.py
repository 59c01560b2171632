"""Recognise NVIDIA's packages by name, using the groups in ``matrices/nvidia-packages.csv``.

Every function takes a normalised package name.
"""

from envbuild.matrix.tables import Matrix


def is_nvidia_wheel(name: str, matrix: Matrix) -> bool:
    """Return whether a package is one of the ``nvidia-*`` wheels."""
    return matrix.is_in_nvidia_group(name, "wheel")


def is_nvidia_package(name: str, matrix: Matrix) -> bool:
    """Return whether a package is an ``nvidia-*`` wheel, or ``cuda-toolkit``, which pins them."""
    return is_nvidia_wheel(name, matrix) or matrix.is_in_nvidia_group(name, "metapackage")


def is_nvidia_library_wheel(name: str, file_name: str, matrix: Matrix) -> bool:
    """Return whether a file is an NVIDIA wheel of native libraries that works with any Python."""
    suits_any_python = "-py3-none-" in file_name
    is_pure_python = file_name.endswith("-any.whl")
    return suits_any_python and not is_pure_python and is_nvidia_wheel(name, matrix)


def is_cudnn_wheel(name: str, matrix: Matrix) -> bool:
    """Return whether a package is the wheel of the cuDNN library itself."""
    return matrix.is_in_nvidia_group(name, "cudnn")


def is_collectives_wheel(name: str, matrix: Matrix) -> bool:
    """Return whether a package is a wheel for communication between GPUs, such as NCCL."""
    return matrix.is_in_nvidia_group(name, "collectives")


def is_cuda_component(name: str, matrix: Matrix) -> bool:
    """Return whether a wheel or a conda package is a part of CUDA, cuDNN or NCCL.

    NVIDIA's other products, such as ``nvidia-dali``, are not. Neither is a third party's package
    with a name such as ``cuda-kernels``.
    """
    return matrix.is_in_nvidia_group(name, "component")
