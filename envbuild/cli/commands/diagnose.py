"""``envbuild diagnose``."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from envbuild.cli.options import shared
from envbuild.cli.output import printing

if TYPE_CHECKING:
    from collections.abc import Iterator

    from envbuild.diagnosis.logs.diagnose_log import Diagnosis

Log = Annotated[
    str,
    Argument(
        metavar="FILE",
        help="A log, a notebook or a saved post. - is standard input.",
        show_default=False,
    ),
]
Gpus = Annotated[
    list[str] | None,
    Option("--gpu", metavar="GPU", help="The GPU that it failed on. Default: what the log says."),
]
Driver = Annotated[
    str | None,
    Option("--driver", metavar="535", help="Its driver. Default: what the log says."),
]


def diagnose(
    file: Log,
    gpu: Gpus = None,
    driver: Driver = None,
    host: shared.Host = None,
    platform: shared.Platform = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Read a failure's log, name its cause, and say what to run."""
    from msgspec import structs

    from envbuild.cli.options.build_inputs import given_target, without_project_flag
    from envbuild.diagnosis.logs.diagnose_log import diagnose_stream
    from envbuild.indexes.settings import Sources
    from envbuild.util.errors import BadInputError

    if file == "-" == str(host):
        raise BadInputError("The log and --host cannot both be standard input.")
    target = given_target(gpu, driver, host, platform)
    vendor = Sources.discover(mirrors_only=mirrors_only).vendor_allowed
    found = diagnose_stream(_read(file), target, None, vendor=vendor)
    if found.command:
        flags = " --mirrors-only" if mirrors_only else ""
        found = structs.replace(found, command=found.command + flags + without_project_flag())
    if as_json:
        printing.print_json(found)
    else:
        show_diagnosis(found)
    return 0


def _read(file: str) -> "Iterator[str]":
    import sys

    from envbuild.util.errors import BadInputError
    from envbuild.util.textfile import stream_text

    if file == "-" and sys.stdin is None:
        raise BadInputError("Standard input is closed.")
    try:
        if file == "-":
            yield from stream_text(sys.stdin.buffer, "Standard input")
        else:
            with open(file, "rb") as log:
                yield from stream_text(log, file)
    except OSError as error:
        raise BadInputError(f"Cannot read {file}: {error.strerror}.") from error


def show_diagnosis(found: "Diagnosis") -> None:
    doubt = "probably " if found.cause in found.candidates else ""
    printing.field("Cause", f"{found.summary} [{doubt}{found.cause}]")
    sections = {
        "Could be": [", ".join(found.candidates)] if found.candidates else [],
        "Evidence": found.evidence,
        "Facts": [", ".join(f"{k.replace('_', ' ')} {v}" for k, v in found.facts.items())],
        "Note": found.notes,
        "Fix": [f"{number}. {step}" for number, step in enumerate(found.fix, start=1)],
    }
    for label, lines in sections.items():
        for index, line in enumerate(filter(None, lines)):
            printing.field("" if index else label, line)
    if found.command:
        printing.command("Run", found.command)
