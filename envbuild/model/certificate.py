"""The certificate, and its levels of evidence."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from msgspec import Struct, structs

from envbuild.compatibility.rules import Verdict
from envbuild.compatibility.supported_targets import Reach
from envbuild.matrix.causes import Cause
from envbuild.model.stack import Stack
from envbuild.model.target import Machine, Target

Status = Literal["passed", "failed", "warning", "skipped"]


class Level(StrEnum):
    """Each level includes those before it."""

    BUILT = "built"
    """The image holds what the lock names. What has no lock passes this level by."""
    AUDITED = "audited"
    """Its CUDA libraries load and agree, and it has kernels for every target."""
    CPU = "cpu"
    """The mandatory workloads computed right answers on the CPU."""
    GPU = "gpu"
    """They computed right answers on a real GPU."""

    def reaches(self, other: "Level") -> bool:
        return list(Level).index(self) >= list(Level).index(other)


class Check(Struct, frozen=True, omit_defaults=True):
    name: str
    status: Status
    cause: Cause | None
    detail: str
    seconds: float | None = None
    """How long a workload's process ran."""
    peak_memory: int | None = None
    peak_gpu_memory: int | None = None
    """In bytes, as is ``peak_memory``."""
    output: str | None = None
    """The end of what a failed job, or one of the project's own checks, printed."""
    command: str | None = None
    """What one of the project's own checks runs. No other check has one."""
    advice: tuple[str, ...] | None = None
    """What to do about a failed check."""


class ImageName(Struct, frozen=True):
    ref: str
    id: str


class Host(Struct, frozen=True, omit_defaults=True):
    """Where the checks ran, which need not be the target."""

    engine: str
    emulated: bool
    gpu: Machine | None
    """The GPU on which a workload gave a right answer, if there is one."""
    gpu_access: str | None = None
    """How that GPU was reached."""


class Evidence(Struct, frozen=True):
    """What was observed for one machine of the target."""

    machine: Machine
    evidence: Literal["ran", "audited", "none"]
    """Only ``ran`` says that the workloads passed on such a GPU, under such a driver."""


class WorkloadSet(Struct, frozen=True):
    choice: Literal["none", "quick", "full"]
    digest: str
    """Of the probes' and workloads' code."""


class Pushed(Struct, frozen=True):
    """Where ``make --push`` put the image."""

    ref: str
    digest: str
    """Of the image's manifest in that registry."""
    certificate: str
    """The digest of the manifest that attaches this certificate to it."""


class Certificate(Struct, frozen=True, omit_defaults=True):
    """What was observed of an image, and the level that this earns."""

    schema: Literal[1]
    status: Literal["passed", "failed"]
    level: Level | None
    required: Level
    image: ImageName
    stack: Stack
    target: Target
    host: Host
    checks: tuple[Check, ...]
    serves: Reach | None
    """According to the kernels found in the image."""
    warnings: tuple[str, ...]
    not_tested: tuple[str, ...]
    targets: tuple[Evidence, ...] | None = None
    workloads: WorkloadSet | None = None
    python: str | None = None
    """The interpreter that was checked, where it was not the one of a lock."""
    observed: datetime | None = None
    reused: bool | None = None
    """Whether it was kept from the time ``observed``, and nothing was run now."""
    pushed: tuple[Pushed, ...] | None = None

    def renamed(self, ref: str) -> "Certificate":
        """The same certificate, under another name of the same image."""
        return structs.replace(self, image=ImageName(ref, self.image.id))


def passed(name: str, detail: str) -> Check:
    return Check(name, "passed", None, detail)


def failed(name: str, cause: Cause, detail: str) -> Check:
    return Check(name, "failed", cause, detail)


def warning(name: str, detail: str, cause: Cause | None = None) -> Check:
    return Check(name, "warning", cause, detail)


def skipped(name: str, detail: str) -> Check:
    return Check(name, "skipped", None, detail)


def from_verdict(name: str, verdict: Verdict, otherwise: str) -> Check:
    if verdict.problems:
        return failed(name, verdict.problems[0].cause, verdict.problems[0].message)
    return (
        warning(name, " ".join(verdict.warnings)) if verdict.warnings else passed(name, otherwise)
    )
