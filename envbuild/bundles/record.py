"""``bundle.json``: what was run, where, and what came of it.

It comes from a stranger, so every value has a bound.
"""

from datetime import datetime
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from envbuild.model.target import Machine

SCHEMA: Final = 1
MAX_TIME_LIMIT = 24 * 3600
VARIABLE_NAME = r"^[A-Za-z_][A-Za-z0-9_]{0,200}\Z"
MAX_WORDS, MAX_WORD, MAX_VARIABLES = 1000, 100_000, 200
MAX_MISSED = 5

Word = Annotated[str, Meta(pattern=r"^[^\x00]*\Z", max_length=MAX_WORD)]
VariableName = Annotated[str, Meta(pattern=VARIABLE_NAME)]


class RecordedCommand(Struct, frozen=True, omit_defaults=True):
    """A command, and what it is given."""

    command: Annotated[tuple[Word, ...], Meta(min_length=1, max_length=MAX_WORDS)]
    variables: Annotated[dict[VariableName, Word], Meta(max_length=MAX_VARIABLES)]
    time_limit: Annotated[float, Meta(gt=0, le=MAX_TIME_LIMIT)]
    network: bool = False
    """Whether the sender allowed one. This and the next two grant a replay nothing."""
    mounted: tuple[str, ...] = ()
    """Where in the container the sender mounted folders."""
    withheld: tuple[VariableName, ...] = ()
    """Variables that the sender set to a secret."""


class CommandResult(Struct, frozen=True, omit_defaults=True):
    exit_code: int
    error: Word | None
    """The line of the output that names the failure."""
    timed_out: bool = False


class Device(Struct, frozen=True):
    gpu: str | None
    compute_capability: Annotated[str, Meta(pattern=r"^[0-9]{1,2}\.[0-9]\Z")] | None
    driver: str | None

    @property
    def machine(self) -> Machine:
        return Machine(self.gpu, self.compute_capability, self.driver)


class Setting(Struct, frozen=True):
    """All around the command that its lock does not fix."""

    envbuild: str
    engine: str
    emulated: bool
    gpus: Annotated[tuple[Device, ...], Meta(max_length=64)]
    """Those that the command was given."""
    base: str
    """A digest of the base's files."""
    system: dict[str, str]
    """The versions of the image's Debian packages."""


class Record(Struct, frozen=True):
    schema: Literal[1]
    created: datetime
    call: RecordedCommand
    result: CommandResult
    setting: Setting
    executable: tuple[str, ...] = ()
    """Among the files. Their modes would not survive being packed again on Windows."""
    missed: Annotated[tuple[Word, ...], Meta(max_length=MAX_MISSED)] = ()
    """The sender's files that were left out, and that the command's output reports as missing."""


Result = CommandResult  # ALIAS
Call = RecordedCommand  # ALIAS
