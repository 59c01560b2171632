"""Define ``VerifyOptions``, the settings that control how an image or environment is verified."""

from typing import Literal

from msgspec import Struct, field

from envbuild.model.certificate import Level
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.util.errors import BadInputError

WorkloadChoice = Literal["quick", "full"]

_MAX_TIME_LIMIT = 3600


class VerifyOptions(Struct, frozen=True):
    """How to verify an image or a Python environment.

    Every field but ``reuse`` is part of the key under which a certificate is cached.
    """

    selection: GpuSelection = field(default_factory=lambda: GpuSelection.parse(None))
    """The GPUs that the workloads may use. By default, those of ``CUDA_VISIBLE_DEVICES``."""
    require: Level | None = None
    """The level that must be reached for the verification to pass.

    By default, this is the highest level that can be reached on this machine.
    """
    workloads: WorkloadChoice = "quick"
    time_limit: float | None = None
    """The time limit for each workload, in seconds."""
    python: str | None = None
    """The interpreter to check. If it is set, the image's lock is ignored."""
    ignore_lock: bool = False
    """Whether to inspect an image as if it had no lock."""
    reuse: bool = True
    """Whether a cached certificate may be returned in place of a new run."""

    def __post_init__(self) -> None:
        if self.time_limit is not None and not 0 < self.time_limit <= _MAX_TIME_LIMIT:
            raise BadInputError(
                f"A workload's time limit must be above 0 and at most {_MAX_TIME_LIMIT} seconds."
            )
