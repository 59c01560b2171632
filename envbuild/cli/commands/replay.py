"""``envbuild replay``."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.cli.options import bundle_options, shared
from envbuild.cli.output import printing
from envbuild.util.errors import BadInputError, UnavailableError

if TYPE_CHECKING:
    from envbuild.bundles.replay_bundle import Bench, Replayed

_LAST_LINES = 30
_LISTED = 20


@shared.takes(bundle_options.replaying)
def replay(
    flags: shared.Flags,
    changes: Annotated[
        list[str] | None,
        Option("--with", metavar="REQUIREMENT", help="Try a fix, like numpy==1.23.5. Repeatable."),
    ] = None,
    shell: Annotated[bool, Option("--shell", help="Open a shell there, and run nothing.")] = False,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Build from the lock, even if the bundle has an image.")
    ] = False,
    as_json: shared.Json = False,
) -> int:
    """Rebuild a bundle's environment, run its command, and say whether the failure came back."""
    from msgspec import structs

    from envbuild.bundles import replay_bundle
    from envbuild.bundles.bundle import read_bundle
    from envbuild.cli.options.build_inputs import without_project_flag

    if shell and as_json:
        raise BadInputError("--shell has no result to print with --json.")
    bundle, changes = read_bundle(flags["path"]), changes or []
    own_image = bundle.has_image and not (changes or rebuild or flags["base"])
    with bundle_options.bench_for(bundle, flags, changes, builds=not own_image) as bench:
        if shell:
            with replay_bundle.opened(bench, changes, own_image=own_image) as (_, sandbox):
                bench.progress.note(f"The bundle's command is: {shlex.join(bench.call.command)}")
                bench.progress.pause()
                terminal = sys.stdin.isatty() and sys.stdout.isatty()
                return sandbox.shell(bench.call, terminal=terminal)
        replayed = replay_bundle.replay(bench, changes, own_image=own_image)
    if replayed.diagnosis and replayed.diagnosis.command:
        command = replayed.diagnosis.command + without_project_flag()
        diagnosis = structs.replace(replayed.diagnosis, command=command)
        replayed = structs.replace(replayed, diagnosis=diagnosis)
    if as_json:
        printing.print_json(replayed)
    else:
        _show(replayed, bench)
    if replayed.inconclusive:
        return UnavailableError.exit_code
    return 0 if replayed.reproduced else 1


def _show(replayed: "Replayed", bench: "Bench") -> None:
    from envbuild.bundles.readme import ending
    from envbuild.bundles.record import Result
    from envbuild.cli.commands.diagnose import show_diagnosis
    from envbuild.matrix.causes import Cause

    print()
    for line in replayed.output.splitlines()[-_LAST_LINES:]:
        print(f"  {printing.plain(line[:1000])}")
    print()
    now = Result(replayed.exit_code, replayed.error, replayed.timed_out)
    printing.field("Stack", str(replayed.stack))
    printing.field("Command", shlex.join(bench.call.command))
    printing.field("Sender", ending(replayed.recorded, bench.bundle.record.call))
    printing.field("Here", ending(now, bench.call))
    lines = [
        f"{d.what}: {d.sender or 'none'} there, {d.here or 'none'} here"
        for d in replayed.differences
    ]
    more = [f"and {len(lines) - _LISTED} more, which --json lists"] * (len(lines) > _LISTED)
    for number, line in enumerate(lines[:_LISTED] + more or ["in nothing that was recorded"]):
        printing.field("" if number else "Differs", line)
    for text in replayed.warnings:
        printing.field("Warning", text)
    if replayed.diagnosis and replayed.diagnosis.cause is not Cause.UNKNOWN:
        show_diagnosis(replayed.diagnosis)
    printing.field("Result", _verdict(replayed))


def _verdict(replayed: "Replayed") -> str:
    if replayed.inconclusive:
        return "inconclusive: the command hit a limit, which may have decided how it ended"
    if replayed.recorded.exit_code == replayed.exit_code == 0:
        same = replayed.reproduced
        return (
            "reproduced: the output is the same" if same else "not reproduced: the output differs"
        )
    if replayed.reproduced:
        return "reproduced: the same failure came back"
    if replayed.exit_code == 0:
        return "not reproduced: the command succeeds here"
    return "not reproduced: it fails in another way here"
