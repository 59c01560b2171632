"""Running the probes and workloads in an image, and collecting what they report."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from envbuild.diagnosis.logs.diagnose_log import find_definite_cause
from envbuild.diagnosis.logs.fix_steps import list_steps_for_cause
from envbuild.engines.engine import GpuRequest
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, failed
from envbuild.model.stack import Stack
from envbuild.util.process import last_line
from envbuild.util.progress import SILENT, Progress
from envbuild.verification.runtime import Runtime

T = TypeVar("T")

# How Python writes a byte of a file's name that is not UTF-8. JSON has no such character.
_STRAY_BYTE = re.compile(r"(?<!\\)(?<!\\ud[89ab]..)\\udc[89a-f][0-9a-f]")


def cause_in(text: str, *, on_cpu: bool = False) -> Cause | None:
    """The cause that an error message shows, if it shows one. A workload is not the user's code."""
    cause = find_definite_cause(text, on_cpu=on_cpu)
    return None if cause is Cause.NOT_ENVIRONMENT else cause


def advised(check: Check, stack: Stack) -> Check:
    """A failed check with the steps that ``diagnose`` gives for its cause."""
    if check.status != "failed" or check.cause is None:
        return check
    named = (name for name in stack.frameworks if name in check.name.split())
    framework = next(named, None) or next(iter(stack.frameworks), None)
    steps = list_steps_for_cause(check.cause, f"{check.detail}\n{check.output or ''}", framework)
    return structs.replace(check, advice=tuple(steps) or None)


class Result(Struct, frozen=True):
    """One job's answer."""

    name: str
    status: Literal["started", "passed", "failed", "skipped"]
    detail: str = ""
    facts: dict[str, Any] = msgspec.field(default_factory=dict)
    output: str = ""
    seconds: float = 0
    peak_memory: int | None = None

    def facts_as(self, kind: type[T]) -> T:
        return msgspec.convert(self.facts, kind)

    def as_failure(self, name: str, cause: Cause = Cause.UNKNOWN, *, on_cpu: bool = False) -> Check:
        """A failed check, with the cause that the error shows, or else ``cause``."""
        shown = cause_in(self.detail) or cause_in(self.output, on_cpu=on_cpu)
        check = failed(name, shown or cause, self.detail)
        return structs.replace(check, output=self.output or None)


class Observations:
    """Every job's answer by name. A job that never answered has failed."""

    def __init__(self, results: dict[str, Result], ending: str) -> None:
        self.results = results
        self._ending = ending

    def __getitem__(self, name: str) -> Result:
        found = self.results.get(name)
        if found and found.status != "started":
            return found
        return Result(name, "failed", f"it gave no result: {self._ending}")


def observe(
    place: Runtime,
    plan: dict[str, object],
    options: Sequence[str] = ("--workloads=none",),
    *,
    gpus: GpuRequest | None = None,
    progress: Progress = SILENT,
) -> Observations:
    """Carry out a plan. ``options`` are those of the workloads' own command line."""
    results: dict[str, Result] = {}

    def on_line(line: str) -> None:
        if result := result_in(line):
            results[result.name] = result
            if result.status == "started":
                progress.detail(result.name)

    arguments = [f"--plan={json.dumps(plan)}", f"--device={'gpu' if gpus else 'cpu'}", *options]
    outcome = place.run(arguments, gpus, on_line)
    return Observations(results, f"{last_line(outcome.stderr)} (exit code {outcome.exit_code})")


def result_in(line: str) -> Result | None:
    with suppress(msgspec.MsgspecError, UnicodeError):
        return msgspec.json.decode(_STRAY_BYTE.sub("?", line), type=Result)
    return None
