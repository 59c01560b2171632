"""Name the kinds of failure, such as ``driver-too-old``.

The resolver, the audit and ``envbuild diagnose`` all report failures under these names.
"""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    """Why a stack or an image does not work."""

    DRIVER_TOO_OLD = "driver-too-old"
    ARCH_UNSUPPORTED = "arch-unsupported"
    PTX_TOO_NEW = "ptx-too-new"
    DRIVER_MISMATCH = "driver-mismatch"
    DRIVER_UNAVAILABLE = "driver-unavailable"
    CONTAINER_NO_GPU = "container-no-gpu"
    LIBRARY_MISSING = "library-missing"
    LIBRARY_CONFLICT = "library-conflict"
    CUDNN_MISMATCH = "cudnn-mismatch"
    CUDNN_BAD_PARAM = "cudnn-bad-param"
    TOOLCHAIN = "toolchain"
    EXTENSION_ABI = "extension-abi"
    CPU_ONLY_BUILD = "cpu-only-build"
    OUT_OF_MEMORY = "out-of-memory"
    ILLEGAL_MEMORY_ACCESS = "illegal-memory-access"
    SHARED_MEMORY = "shared-memory"
    NUMPY_ABI = "numpy-abi"
    NO_SUCH_BUILD = "no-such-build"
    WRONG_RESULT = "wrong-result"
    NOT_ENVIRONMENT = "not-environment"
    OTHER_HARDWARE = "other-hardware"
    NONE = "none"
    UNKNOWN = "unknown"


class Problem(Struct, frozen=True):
    """A compatibility rule that a stack breaks, with a message for the user."""

    cause: Cause
    message: str
