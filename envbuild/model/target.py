"""Where an image must run."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct

from envbuild.matrix.tables import GLOBAL
from envbuild.model.platform import DEFAULT_PLATFORM, Platform, parse_platform
from envbuild.model.platform import check_gpu_platform as check_gpu_platform  # ALIAS
from envbuild.nvidia.drivers import parse_driver
from envbuild.nvidia.gpus import find_gpu, sm_name

PLATFORM = DEFAULT_PLATFORM.docker_name  # ALIAS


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
    platform: str = DEFAULT_PLATFORM.docker_name
    origin: Literal["given", "detected", "none"] = "none"

    @classmethod
    def parse(
        cls, gpus: Iterable[str] = (), driver: str | None = None, platform: str | None = None
    ) -> Self:
        """From ``--gpu``, ``--driver`` and ``--platform``."""
        parse_platform(platform)
        machines = [Machine.parse(gpu, driver) for gpu in gpus]
        if not machines and driver is not None:
            machines = [Machine.parse(None, driver)]
        return cls.of(machines, "given")

    @classmethod
    def of(cls, machines: Iterable[Machine], origin: Literal["given", "detected"]) -> Self:
        """From machines that are already understood."""
        distinct = tuple(dict.fromkeys(machines))
        return cls(distinct, DEFAULT_PLATFORM.docker_name, origin if distinct else "none")

    @property
    def image_platform(self) -> Platform:
        """The platform that the stored name ``platform`` stands for."""
        return parse_platform(self.platform)

    @property
    def capabilities(self) -> list[str]:
        found = (machine.compute_capability for machine in self.machines)
        return list(dict.fromkeys(capability for capability in found if capability))


check_platform = parse_platform  # ALIAS
