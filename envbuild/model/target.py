"""Define ``Target``: the GPUs and drivers that an image must run on."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct

from envbuild.matrix.tables import Matrix, load_matrix
from envbuild.matrix.versions import sm_name
from envbuild.model.platform import DEFAULT_PLATFORM, Platform, parse_platform


class Machine(Struct, frozen=True):
    """A GPU and its driver. Either may be unknown."""

    gpu: str | None = None
    compute_capability: str | None = None
    driver: str | None = None
    cuda_compat: str | None = None
    """The CUDA series of the forward-compatibility driver that the image brings to this machine.

    None if the image has no such driver.
    """

    @property
    def gpu_label(self) -> str:
        """The GPU as messages name it, such as ``Tesla T4 (sm_75)``."""
        if self.compute_capability is None:
            return "any GPU"
        architecture = sm_name(self.compute_capability)
        if self.gpu in (None, architecture):
            return f"{architecture} GPU"
        return f"{self.gpu} ({architecture})"

    def driver_or_newest(self, matrix: Matrix) -> str:
        """Return the driver version or, if unknown, the newest branch that supports the GPU."""
        if self.driver:
            return self.driver
        architecture = matrix.architectures.get(self.compute_capability or "")
        if architecture and architecture.last_driver:
            return str(architecture.last_driver)
        return str(matrix.drivers[-1].branch)

    def __str__(self) -> str:
        if self.driver:
            return f"{self.gpu_label}, driver {self.driver}"
        return self.gpu_label


class Target(Struct, frozen=True):
    """The machines that one image must run on. Any stack fits a target with no machines."""

    machines: tuple[Machine, ...] = ()
    platform: str = DEFAULT_PLATFORM.docker_name
    origin: Literal["given", "detected", "none"] = "none"

    @classmethod
    def parse(
        cls,
        gpus: Iterable[str] = (),
        driver: str | None = None,
        platform: str | None = None,
        *,
        matrix: Matrix | None = None,
    ) -> Self:
        """Return the target for the values of ``--gpu``, ``--driver`` and ``--platform``."""
        # This public method needs the parser of GPU names, which is in the layer above.
        from envbuild.nvidia.machines import parse_machine

        matrix = matrix or load_matrix()
        image_platform = parse_platform(platform)
        machines = [parse_machine(gpu, driver, matrix) for gpu in gpus]
        if not machines and driver is not None:
            machines = [parse_machine(None, driver, matrix)]
        return cls.from_machines(machines, "given", image_platform)

    @classmethod
    def from_machines(
        cls,
        machines: Iterable[Machine],
        origin: Literal["given", "detected"],
        platform: Platform = DEFAULT_PLATFORM,
    ) -> Self:
        """Return the target for these machines, without duplicates.

        ``origin`` says whether the user named the machines ("given") or envbuild found them on this
        computer ("detected").
        """
        distinct = tuple(dict.fromkeys(machines))
        return cls(distinct, platform.docker_name, origin if distinct else "none")

    @property
    def image_platform(self) -> Platform:
        """The ``platform`` field, such as ``linux/amd64``, as a ``Platform`` object."""
        return parse_platform(self.platform)

    @property
    def capabilities(self) -> list[str]:
        """The known compute capabilities of the machines, without duplicates."""
        capabilities = dict.fromkeys(machine.compute_capability for machine in self.machines)
        return [capability for capability in capabilities if capability]


class SupportedTargets(Struct, frozen=True):
    """The compute capabilities and Linux drivers that a stack runs on."""

    compute_capabilities: tuple[str, ...]
    min_driver: str
    full_driver: str
    """The oldest driver that runs the stack without relying on minor-version compatibility."""
