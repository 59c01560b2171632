"""Compare a CUDA series with the range of series that support a GPU architecture."""

from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version


def describe_needed_cuda(cuda: str, capability: str | None, matrix: Matrix) -> str | None:
    """Return a phrase such as ``12.8 or newer``, or None if ``cuda`` supports this capability."""
    architecture = matrix.architectures.get(capability or "")
    if architecture is None:
        return None
    if architecture.first_cuda and parse_version(cuda) < parse_version(architecture.first_cuda):
        return f"{architecture.first_cuda} or newer"
    if architecture.last_cuda and parse_version(cuda) > parse_version(architecture.last_cuda):
        return f"{architecture.last_cuda} or older"
    return None
