"""Where an image must run."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct

from envbuild.matrix.schema import Gpu
from envbuild.matrix.tables import GLOBAL
from envbuild.nvidia.drivers import parse_driver
from envbuild.nvidia.gpus import find_gpu, sm_name
from envbuild.util.errors import BadInputError, quoted

PLATFORM = "linux/amd64"
_ONLY_AMD64 = f"envbuild builds {PLATFORM} images only."


class Machine(Struct, frozen=True):
    """A GPU and the driver under it. Either may be unknown."""

    gpu: str | None = None
    compute_capability: str | None = None
    driver: str | None = None
    cuda_compat: str | None = None
    """The CUDA series of a forward-compatibility driver that the image brings along."""

    @classmethod
    def parse(cls, gpu: str | None, driver: str | None) -> Self:
        """From a GPU's name or capability and a driver version, as people type them."""
        number = None if driver is None else parse_driver(driver)
        if gpu is None:
            return cls(driver=number)
        row = find_gpu(gpu)
        check_gpu_platform(row)
        return cls(row.name, row.capability, number)

    @property
    def gpu_label(self) -> str:
        """``Tesla T4 (sm_75)``."""
        if self.compute_capability is None:
            return "any GPU"
        sm = sm_name(self.compute_capability)
        return f"{sm} GPU" if self.gpu in (None, sm) else f"{self.gpu} ({sm})"

    @property
    def effective_driver(self) -> str:
        """The driver given, or else the newest that supports the GPU."""
        row = GLOBAL.architectures.get(self.compute_capability or "")
        return self.driver or str((row and row.last_driver) or GLOBAL.drivers[-1].branch)

    def __str__(self) -> str:
        return f"{self.gpu_label}, driver {self.driver}" if self.driver else self.gpu_label


class Target(Struct, frozen=True):
    """The machines that one image must serve. With none, any stack fits."""

    machines: tuple[Machine, ...] = ()
    platform: str = PLATFORM
    origin: Literal["given", "detected", "none"] = "none"

    @classmethod
    def parse(
        cls, gpus: Iterable[str] = (), driver: str | None = None, platform: str | None = None
    ) -> Self:
        """From ``--gpu``, ``--driver`` and ``--platform``."""
        check_platform(platform)
        machines = [Machine.parse(gpu, driver) for gpu in gpus]
        if not machines and driver is not None:
            machines = [Machine.parse(None, driver)]
        return cls.of(machines, "given")

    @classmethod
    def of(cls, machines: Iterable[Machine], origin: Literal["given", "detected"]) -> Self:
        """From machines that are already understood."""
        distinct = tuple(dict.fromkeys(machines))
        return cls(distinct, PLATFORM, origin if distinct else "none")

    @property
    def capabilities(self) -> list[str]:
        found = (machine.compute_capability for machine in self.machines)
        return list(dict.fromkeys(capability for capability in found if capability))


def check_gpu_platform(gpu: Gpu) -> None:
    """Refuse a GPU that only comes with another kind of processor."""
    if gpu.platform not in (None, PLATFORM):
        raise BadInputError(
            f"The {gpu.name} implies {gpu.platform}, which is not supported yet.", _ONLY_AMD64
        )


def check_platform(platform: str | None) -> None:
    """Refuse every platform but the one that images are built for."""
    if platform is None:
        return
    processor = platform.strip().lower().removeprefix("linux/")
    if processor.startswith(("arm64", "aarch64")):
        raise BadInputError("linux/arm64 is not supported yet.", _ONLY_AMD64)
    if processor not in ("amd64", "x86_64", "x86-64"):
        raise BadInputError(f"Unknown platform {quoted(platform)}.", _ONLY_AMD64)
