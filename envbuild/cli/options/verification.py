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
        help="Do not compare the installed packages with the lock file inside the image. Use this "
        "if you added packages to an image that envbuild built.",
    ),
]


class LevelName(StrEnum):
    """The values of ``--require``. This is a copy of ``Level``, whose module is slow to import."""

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
            help="Fail unless verification reaches this level: built (the installed packages "
            "match the lock), audited (the binaries suit the target GPU and driver), cpu (the "
            "test workloads pass on the CPU) or gpu (they pass on a GPU). Default: the highest "
            "level that this machine can reach.",
        ),
    ] = None
    workloads: Annotated[
        WorkloadsName,
        Option(
            "--workloads",
            case_sensitive=False,
            help="Set of test workloads to run in the image. The full set adds slow tests, such "
            "as torch.compile, to the quick set.",
        ),
    ] = WorkloadsName.quick

    @property
    def required_level(self) -> "Level | None":
        """The level that ``--require`` names, if it is given."""
        from envbuild.model.certificate import Level

        return Level(self.require) if self.require else None
