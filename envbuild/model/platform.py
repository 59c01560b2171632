"""Describe the platform that an image is built for, and the name that each tool uses for it."""

from msgspec import Struct

from envbuild.matrix.schema import GpuModel
from envbuild.util.errors import BadInputError, quoted


class Platform(Struct, frozen=True):
    """Linux on one processor architecture."""

    architecture: str
    """The name that Docker, Podman and Debian use: ``amd64``."""
    machine: str
    """The name in ``uname -m``, wheel tags and the ``platform_machine`` marker: ``x86_64``."""
    label: str
    """The name to show in messages: ``x86-64``."""
    conda_subdir: str
    """The folder of a conda channel, and the suffix of conda's compilers: ``linux-64``."""
    dynamic_loader: str
    """The absolute path of glibc's dynamic loader."""

    @property
    def docker_name(self) -> str:
        """The name that Docker's ``--platform``, locks and targets use: ``linux/amd64``."""
        return f"linux/{self.architecture}"

    @property
    def multiarch_triplet(self) -> str:
        """The name of Debian's library folder under ``/usr/lib``: ``x86_64-linux-gnu``."""
        return f"{self.machine}-linux-gnu"

    def uv_python_platform(self, glibc_minor: int) -> str:
        """Return uv's ``--python-platform`` value: ``x86_64-manylinux_2_36`` for glibc 2.36.

        ``glibc_minor`` is the second number of the image's glibc version.
        """
        return f"{self.machine}-manylinux_2_{glibc_minor}"

    def matches_architecture(self, name: str | None) -> bool:
        """Return whether an architecture name, in any tool's spelling, means this platform."""
        return name in (self.architecture, self.machine, self.label)


LINUX_AMD64 = Platform(
    architecture="amd64",
    machine="x86_64",
    label="x86-64",
    conda_subdir="linux-64",
    dynamic_loader="/lib64/ld-linux-x86-64.so.2",
)
SUPPORTED_PLATFORMS = (LINUX_AMD64,)
DEFAULT_PLATFORM = LINUX_AMD64
"""The platform to use where no target or lock names one."""

_SUPPORTED_NAMES = [platform.docker_name for platform in SUPPORTED_PLATFORMS]
_UNSUPPORTED_HINT = f"envbuild builds {' and '.join(_SUPPORTED_NAMES)} images only."


def parse_platform(text: str | None) -> Platform:
    """Return the platform for a name such as ``linux/amd64`` or ``x86_64``, or the default.

    Raise ``BadInputError`` if envbuild cannot build images for it.
    """
    if text is None:
        return DEFAULT_PLATFORM
    architecture = text.strip().lower().removeprefix("linux/")
    for platform in SUPPORTED_PLATFORMS:
        if platform.matches_architecture(architecture):
            return platform
    if architecture.startswith(("arm64", "aarch64")):
        raise BadInputError("linux/arm64 is not supported yet.", _UNSUPPORTED_HINT)
    raise BadInputError(f"Unknown platform {quoted(text)}.", _UNSUPPORTED_HINT)


def is_gpu_platform_supported(gpu: GpuModel) -> bool:
    """Return whether a GPU is sold with a processor that envbuild builds images for.

    This is false for a Jetson, for example, which comes only with an Arm processor.
    """
    return gpu.platform is None or gpu.platform in _SUPPORTED_NAMES


def check_gpu_platform(gpu: GpuModel) -> None:
    """Raise ``BadInputError`` if a GPU is sold only with an unsupported processor."""
    if not is_gpu_platform_supported(gpu):
        raise BadInputError(
            f"The {gpu.name} implies {gpu.platform}, which is not supported yet.", _UNSUPPORTED_HINT
        )
