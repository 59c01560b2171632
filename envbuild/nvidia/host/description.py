"""What is known about a machine, and the target that follows from it."""

from typing import Literal, Self

from msgspec import Struct

from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.target import Machine, check_gpu_platform
from envbuild.nvidia.gpus import known_gpu, sm_name
from envbuild.util.errors import BadInputError, quoted


class Finding(Struct, frozen=True):
    """Something wrong with a machine, and what to do about it."""

    cause: str
    message: str
    fix: str
    severity: Literal["error", "warning"] = "error"


class Card(Struct, frozen=True):
    """A GPU, under the name that was reported for it."""

    name: str
    compute_capability: str | None

    @classmethod
    def of(cls, name: str, stated: str | None) -> Self:
        """A capability that was stated wins over the one that the name implies."""
        known = None if stated else known_gpu(name)
        return cls(name, known.capability if known else stated)


class Description(Struct, frozen=True):
    driver: str | None = None
    cuda: str | None = None
    """The newest CUDA that the driver supports."""
    gpus: tuple[Card, ...] = ()
    problems: tuple[Finding, ...] = ()

    @property
    def target_driver(self) -> str | None:
        """The driver, or else the oldest branch that supports the CUDA which it reported."""
        if self.driver or not self.cuda:
            return self.driver
        if toolkit := GLOBAL.toolkits.get(self.cuda):
            return str(version(toolkit.linux).major)
        rows = GLOBAL.drivers
        older = [row for row in rows if version(row.max_cuda) <= version(self.cuda)]
        return str((older[-1] if older else rows[0]).branch)

    def machines(self) -> list[Machine]:
        """One for each GPU. Raises BadInputError for a GPU that cannot be a target."""
        return [self._machine(card) for card in self.gpus]

    def gpu_hint(self) -> str:
        driver = f" --driver {self.target_driver}" if self.target_driver else ""
        return (
            "`nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv` tells. "
            f"Or give the full name or the compute capability yourself, like --gpu 8.6{driver}"
        )

    def _machine(self, card: Card) -> Machine:
        capability = card.compute_capability
        if capability is None:
            raise BadInputError(
                f"The name {quoted(card.name)} does not say which generation the GPU is.",
                self.gpu_hint(),
            )
        known = known_gpu(card.name)
        for gpu in filter(None, (known, known_gpu(capability))):
            check_gpu_platform(gpu)
        # The name goes into suggested commands, so it must be one that --gpu reads alike.
        is_exact = known and known.capability == capability
        name = card.name.removeprefix("NVIDIA ") if is_exact else sm_name(capability)
        return Machine(name, capability, self.target_driver)
