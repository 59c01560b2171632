"""Turn what the tests recorded into one Markdown report."""

import json
import re
from collections import Counter
from typing import NamedTuple

PASSED, FAILED, NOT_RUN, FORBIDDEN = "passed", "FAILED", "NOT RUN", "FORBIDDEN"
_FORBIDDEN_PREFIX = "This machine forbids"
_PYTEST_PASSED, _PYTEST_FAILED = 0, 1
_MAX_REASON_CHARACTERS = 300
_MAX_OUTPUT_CHARACTERS = 200_000


class Outcome(NamedTuple):
    name: str
    status: str
    reason: str = ""
    details: str = ""


class StepResult(NamedTuple):
    title: str
    records: list
    """The commands and the tests' results, in the order in which they ended."""
    exit_code: "int | None"
    log: str

    @property
    def outcomes(self):
        """The result of each test, and a failure if pytest itself did not end in order."""
        outcomes = [_read_outcome(record) for record in self.records if record["kind"] == "test"]
        has_failure = any(outcome.status == FAILED for outcome in outcomes)
        if self.exit_code != (_PYTEST_FAILED if has_failure else _PYTEST_PASSED):
            reason = "The step did not finish, so its other tests were not run."
            outcomes.append(Outcome("pytest", FAILED, reason, self.log))
        return outcomes

    @property
    def status(self):
        """The worst status of the step's tests."""
        statuses = {outcome.status for outcome in self.outcomes}
        return next(status for status in (FAILED, NOT_RUN, FORBIDDEN, PASSED) if status in statuses)


def choose_exit_code(results):
    statuses = {result.status for result in results}
    if FAILED in statuses:
        return 1
    return 3 if NOT_RUN in statuses else 0


def format_summary(results):
    """Return a line for each step and each test, after one that counts them."""
    counts = Counter(outcome.status for result in results for outcome in result.outcomes)
    lines = [
        f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} not run, "
        f"{counts[FORBIDDEN]} forbidden by this machine."
    ]
    gpus = _list_certified_gpus(results)
    if gpus:
        lines.append(f"A certificate reached the level gpu on: {'; '.join(gpus)}.")
    else:
        lines.append("No certificate reached the level gpu.")
    for result in results:
        lines += ["", f"{result.title}: {result.status}"]
        for name, status, reason, _ in result.outcomes:
            reason = _shorten(" ".join(reason.split()), _MAX_REASON_CHARACTERS)
            lines.append(f"  {status:9}  {name}: {reason}".removesuffix(": "))
    return "\n".join(lines)


def format_report(results, facts, seconds):
    """Return the summary, every command with its output, and the facts of the machine."""
    parts = ["# Report of envbuild's offline kit", f"The run took {seconds:.0f} s."]
    parts.append(_fence(format_summary(results)))
    for result in results:
        parts.append(f"## {result.title}")
        for record in result.records:
            if record["kind"] == "command":
                parts += _format_command(record)
            else:
                parts += _format_outcome(_read_outcome(record))
        if result.status == FAILED:
            parts += ["### pytest's output", _fence(result.log)]
    parts.append("## The machine")
    for title, text in facts.items():
        parts += [f"### {title}", _fence(text)]
    return "\n\n".join(parts) + "\n"


def _read_outcome(record):
    name, reason = record["name"], record["reason"]
    if record["outcome"] == "passed":
        return Outcome(name, PASSED)
    if record["outcome"] == "failed":
        return Outcome(name, FAILED, reason, record["details"])
    status = FORBIDDEN if reason.startswith(_FORBIDDEN_PREFIX) else NOT_RUN
    return Outcome(name, status, reason, reason)


def _format_outcome(outcome):
    line = f"**{outcome.status}:** `{outcome.name}`"
    return [line, _fence(outcome.details)] if outcome.details else [line]


def _format_command(record):
    ending = f"exit code {record['code']} after {record['seconds']} s"
    parts = [_fence(f"$ {record['command']}\n{record['stderr']}[{ending}]", "console")]
    if _read_certificate(record):
        parts += ["The certificate:", _fence(record["stdout"], "json")]
    elif record["stdout"]:
        parts += ["Its output:", _fence(record["stdout"])]
    return parts


def _read_certificate(record):
    try:
        document = json.loads(record.get("stdout", ""))
    except ValueError:
        return None
    return document if isinstance(document, dict) and "checks" in document else None


def _list_certified_gpus(results):
    gpus = set()
    for result in results:
        for certificate in filter(None, map(_read_certificate, result.records)):
            if certificate["level"] == "gpu":
                gpu = certificate["host"]["gpu"]
                gpus.add(f"{gpu['gpu']}, driver {gpu['driver']}")
    return sorted(gpus)


def _fence(text, language="text"):
    """Return text as a code block that nothing in the text can end."""
    if language != "json":
        text = _shorten(text, _MAX_OUTPUT_CHARACTERS)
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _shorten(text, limit):
    return text if len(text) <= limit else f"{text[: limit // 3]} [...] {text[-limit * 2 // 3 :]}"
