"""The glibc versions that wheels and conda packages are chosen for."""

from envbuild.matrix.tables import Matrix
from envbuild.model.lock import Lock

BASE_GLIBC = "2.36"
"""The glibc of envbuild's own base image."""

VENDOR_IMAGE_GLIBC = "2.31"
"""The glibc of Ubuntu 20.04, the oldest system under a framework vendor's image."""

COMMON_GLIBC = "2.28"
"""For an unknown base image. Current wheels need this version, and nearly every image has it."""


def glibc_for_lock(lock: Lock, matrix: Matrix) -> str:
    """Return the glibc for files that are added to a lock, which does not record its glibc."""
    if lock.base is None:
        return BASE_GLIBC
    return VENDOR_IMAGE_GLIBC if lock.uses_vendor_base(matrix) else COMMON_GLIBC
