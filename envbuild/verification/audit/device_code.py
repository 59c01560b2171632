"""Read the GPU binaries that a probe found in an image."""

from msgspec import Struct

from envbuild.model.gpu_binary import GpuBinary
from envbuild.verification.observations import JobResult


class _BinaryScan(Struct):
    binaries: list[GpuBinary]


def read_binaries(result: JobResult) -> list[GpuBinary]:
    """Return the GPU binaries that a probe found, or an empty list if the probe did not pass."""
    if result.status != "passed":
        return []
    return result.parse_facts(_BinaryScan).binaries
