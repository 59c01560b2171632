"""Run the jobs of ``envbuild.workloads``, and collect their results.

A job is a probe, which reports facts, or a workload, which computes something. The runner takes a
JSON plan on its command line, and prints one JSON line when a job starts and one when it ends.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from envbuild.diagnosis.logs.diagnose_log import find_definite_cause
from envbuild.engines.gpu.gpu_request import GpuRequest
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, failed_check
from envbuild.util.process import last_line
from envbuild.util.progress import SILENT, Progress
from envbuild.verification.runtime import Runtime

T = TypeVar("T")

# Python escapes a file name's non-UTF-8 byte as a lone surrogate, which is not valid in JSON.
_LONE_SURROGATE = re.compile(r"(?<!\\)(?<!\\ud[89ab]..)\\udc[89a-f][0-9a-f]")


class JobResult(Struct, frozen=True):
    """The result of one probe or workload."""

    name: str
    status: Literal["started", "passed", "failed", "skipped"]
    detail: str = ""
    facts: dict[str, Any] = msgspec.field(default_factory=dict)
    output: str = ""
    seconds: float = 0
    peak_memory: int | None = None

    def parse_facts(self, schema: type[T]) -> T:
        """Return ``facts``, the JSON object that the job reported, as an instance of ``schema``."""
        return msgspec.convert(self.facts, schema)

    def to_failed_check(
        self, name: str, default_cause: Cause = Cause.UNKNOWN, *, on_cpu: bool = False
    ) -> Check:
        """Convert this result to a failed check, and diagnose the cause from its messages.

        ``default_cause`` is used if the messages show no cause. Pass ``on_cpu`` if the job was
        meant to run without a GPU, so that warnings about a missing GPU are ignored.
        """
        cause = find_cause(self.detail) or find_cause(self.output, on_cpu=on_cpu) or default_cause
        return structs.replace(failed_check(name, cause, self.detail), output=self.output or None)


class Observations:
    """The results of the probes and workloads in one run, by job name.

    Looking up a job that never started or never finished gives a failed result, not a KeyError.
    """

    def __init__(self, results: dict[str, JobResult], how_run_ended: str) -> None:
        self.results = results
        self._how_run_ended = how_run_ended

    def __getitem__(self, name: str) -> JobResult:
        result = self.results.get(name)
        if result and result.status != "started":
            return result
        return JobResult(name, "failed", f"it gave no result: {self._how_run_ended}")


def run_jobs(
    runtime: Runtime,
    plan: dict[str, object],
    runner_flags: Sequence[str] = ("--workloads=none",),
    *,
    gpus: GpuRequest | None = None,
    progress: Progress = SILENT,
) -> Observations:
    """Run probes and workloads in ``runtime``, and collect their results.

    ``plan`` says which probes to run, and ``runner_flags`` are extra command-line options for
    ``envbuild.workloads``. The jobs run on the CPU unless ``gpus`` is given.
    """
    results: dict[str, JobResult] = {}

    def record_line(line: str) -> None:
        result = parse_result_line(line)
        if result:
            results[result.name] = result
            if result.status == "started":
                progress.detail(result.name)

    device = "gpu" if gpus else "cpu"
    arguments = [f"--plan={json.dumps(plan)}", f"--device={device}", *runner_flags]
    outcome = runtime.run_workloads(arguments, gpus, record_line)
    return Observations(results, f"{last_line(outcome.stderr)} (exit code {outcome.exit_code})")


def parse_result_line(line: str) -> JobResult | None:
    """Parse a line that the workloads' runner printed. Return None if it is not a job's result."""
    try:
        return msgspec.json.decode(_LONE_SURROGATE.sub("?", line), type=JobResult)
    except (msgspec.MsgspecError, UnicodeError):
        return None


def find_cause(text: str, *, on_cpu: bool = False) -> Cause | None:
    """Diagnose the error text of a probe or workload. Return None if the cause is unclear.

    A diagnosis that blames the user's code also gives None, because these jobs do not run that
    code.
    """
    cause = find_definite_cause(text, on_cpu=on_cpu)
    return None if cause is Cause.NOT_ENVIRONMENT else cause
