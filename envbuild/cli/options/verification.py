"""The options that say how thoroughly an image is verified."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from envbuild.model.certificate import Level

IgnoreLockOption = Annotated[
    bool,
    Option(
        "--ignore-lock",
        help="Do not compare the image's packages with the lock inside it. Use this for an image "
        "that adds packages to one that envbuild built.",
    ),
]


class LevelName(StrEnum):
    """The values of ``--require``. They repeat ``Level``, whose module is slow to import."""

    built = "built"
    audited = "audited"
    cpu = "cpu"
    gpu = "gpu"


class WorkloadsName(StrEnum):
    """The values of ``--workloads``."""

    quick = "quick"
    full = "full"


@dataclass(frozen=True)
class LevelOptions:
    """Which workloads run, and which level of verification counts as a pass."""

    require: Annotated[
        LevelName | None,
        Option(
            "--require",
            case_sensitive=False,
            help="Fail unless verification reaches this level: built (the packages match the "
            "lock), audited (the binaries suit the target), cpu or gpu (test workloads pass "
            "there). Default: the highest that this machine can reach.",
        ),
    ] = None
    workloads: Annotated[
        WorkloadsName,
        Option(
            "--workloads",
            case_sensitive=False,
            help="Test workloads to run in the image. full adds slow ones, such as torch.compile.",
        ),
    ] = WorkloadsName.quick

    @property
    def required_level(self) -> "Level | None":
        """The level that ``--require`` names, if it is given."""
        from envbuild.model.certificate import Level

        return Level(self.require) if self.require else None
