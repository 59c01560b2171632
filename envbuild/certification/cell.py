"""A cell: one combination of the matrix on one target, and what is known of it."""

import re
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Certificate
from envbuild.model.stack import Stack
from envbuild.model.target import Machine

MAX_CELLS = 10_000

Status = Literal["passed", "failed", "incompatible", "error", "planned"]
# An id is also a file's name, and may come from a stranger's results.
Id = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9.-]{0,99}\Z")]


class Cell(Struct, frozen=True, omit_defaults=True):
    id: Id
    status: Status
    """``error`` means that no certificate could be had, and ``planned`` that none was sought."""
    stack: Stack | None
    reason: str | None
    """Why it did not pass."""
    certificate: Certificate | None
    row: str
    """Its values of the matrix, as people read them: ``torch 2.8, Python 3.12``."""
    target: Machine | None
    """None stands for whichever machine runs it."""
    required: bool
    question: str
    """A digest of all that the plan asks of it."""
    command: str
    """Runs this cell alone, checks included, from where ``certify`` was run."""
    cause: Cause | None = None
    rebuild: str | None = None
    """Builds exactly its image again, from within the results' folder."""
    inputs: str | None = None
    """A digest of what it was answered with: the image's content, and the rules."""
    files: str | None = None
    """A digest of the project's files, where it has checks. Checkouts of one commit share it."""
    gpu: Machine | None = None
    """The GPU that it was given. Only the certificate says what ran there."""
    worker: str | None = None
    seconds: float | None = None
    finished: datetime | None = None
    log: str | None = None
    """The steps taken, and the end of a failed build's output."""
    resumed: bool = False
    """Whether it was kept from an earlier run."""
    data: str | None = None
    """A digest of all that its checks could read on that machine, ignored files included."""

    @property
    def lock_file(self) -> str | None:
        """The path of its lock within the results' folder."""
        found = re.search(r"--lock (locks/[0-9a-f]+\.lock)", self.rebuild or "")
        return found[1] if found else None

    @property
    def fails_the_run(self) -> bool:
        return self.status in ("failed", "error") or (
            self.status == "incompatible" and self.required
        )
