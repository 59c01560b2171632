"""A bundle in words: its README, and the summary for a bug report."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from envbuild.bundles.record import CommandResult, Record, RecordedCommand
from envbuild.certification.reports import markdown_escape
from envbuild.engines.container_job import WORK
from envbuild.model.certificate import Certificate
from envbuild.model.lock import Lock
from envbuild.util.progress import human_size

_LAST_LINES = 25
_LISTED = 12
_CONTENTS = {
    "bundle.json": "The command, its variables, how it ended, and the sender's GPU and driver",
    "output.txt": "What it printed",
    "files/": "Its working folder",
    "context/": "The lock, and a Dockerfile that installs exactly that",
    "certificate.json": "What envbuild's own checks found in the sender's image",
    "SHA256SUMS": "For `sha256sum -c SHA256SUMS`",
}


class Story(NamedTuple):
    record: Record
    lock: Lock
    certificate: Certificate
    output: str
    files: Collection[str]
    notes: Sequence[str]
    has_image: bool


def describe_ending(result: CommandResult, call: RecordedCommand) -> str:
    if result.timed_out:
        return f"no end after {call.time_limit:g} s"
    return f"exit code {result.exit_code}" + (f": {result.error}" if result.error else "")


def summary(story: Story, name: str, size: int, sha256: str) -> str:
    command = shlex.join(["envbuild", "replay", f"./{name}" if name[0] == "-" else name])
    return _paragraphs(
        *_facts(story),
        f"To run it ({human_size(size)}, sha256 `{sha256[:16]}`):",
        markdown_escape.code_block(command + " --network" * story.record.call.network),
    )


def readme(story: Story) -> str:
    contents = _CONTENTS | ({"image.tar": "The sender's image"} if story.has_image else {})
    rows = (markdown_escape.table_row([f"`{name}`", what]) for name, what in contents.items())
    return _paragraphs(
        "# A bug that runs",
        *_facts(story),
        "## With envbuild",
        "`envbuild replay` on the archive rebuilds the environment, runs the command confined, and "
        "says whether the same failure came back.",
        "## With plain Docker",
        "This runs the sender's Dockerfile and code, so read them first. From this folder:",
        markdown_escape.code_block("\n".join(_docker_commands(story)), limit=None),
        *["With no network, `docker load -i image.tar` prints an id to use in place of `bug`."]
        * story.has_image,
        "## Contents",
        "\n".join([markdown_escape.table_head("File", "Holds"), *rows]),
    )


def _facts(story: Story) -> Iterator[str]:
    record, lock, certificate = story.record, story.lock, story.certificate
    call, versions = record.call, {file.name: file.version for file in lock.distributions}
    failed = [check.name for check in certificate.checks if check.status == "failed"]
    checked = f"failed: {_some(failed)}" if failed else f"passed at level {certificate.level}"
    rows = {
        "Command": shlex.join(call.command),
        "Result": describe_ending(record.result, call),
        "Stack": str(lock.stack),
        "Packages": _some([f"{n}=={versions[n]}" for n in lock.requested if n in versions]),
        "GPU": "; ".join(str(device.machine) for device in record.setting.gpus) or "none",
        "Environment checks": checked,
        "Files": _some(list(story.files)),
        "Variables": shlex.join(f"{name}={value}" for name, value in call.variables.items()),
        "Secrets not included": ", ".join(call.withheld),
        "Mounts not included": ", ".join(call.mounted),
    }
    lines = (
        markdown_escape.table_row([name, markdown_escape.escape_inline(value)])
        for name, value in rows.items()
        if value
    )
    yield "\n".join(
        [markdown_escape.table_head("envbuild repro", f"{record.created:%Y-%m-%d}"), *lines]
    )
    if tail := "\n".join(story.output.rstrip().split("\n")[-_LAST_LINES:]):
        yield markdown_escape.code_block(tail)
    if story.notes:
        yield "\n".join(f"- {markdown_escape.escape_inline(note)}" for note in story.notes)


def _docker_commands(story: Story) -> Iterator[str]:
    call = story.record.call
    flags = ["--gpus", "all"] if story.record.setting.gpus else []
    flags += [] if call.network else ["--network", "none"]
    flags += [word for name, value in call.variables.items() for word in ("-e", f"{name}={value}")]
    mount = f' -v "$PWD/files:{WORK}"' if story.files else ""
    yield "docker build -t bug context"
    yield f"docker run --rm --shm-size 2g{mount} {shlex.join([*flags, 'bug', *call.command])}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {more} more" if more > 0 else "")


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(texts) + "\n"


ending = describe_ending  # ALIAS
