"""``envbuild diagnose``: find the cause of a failure in its log."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options.common import JsonOption
from envbuild.cli.options.indexes import MirrorsOnlyOption
from envbuild.cli.options.target_options import PlatformOption, TargetOptions
from envbuild.cli.output.printing import print_json
from envbuild.util.errors import BadInputError


@dataclass(frozen=True)
class FailedMachineOptions(TargetOptions):
    """``TargetOptions``, with help texts about the machine on which the failure happened."""

    gpu: Annotated[
        list[str] | None,
        Option(
            "--gpu",
            metavar="GPU",
            help="GPU on which the failure happened, by name (T4, rtx4090) or compute capability "
            "(8.6). Repeatable. Default: read from the log.",
        ),
    ] = None
    driver: Annotated[
        str | None,
        Option(
            "--driver",
            metavar="VERSION",
            help="NVIDIA driver version with which the failure happened, like 535. Default: read "
            "from the log.",
        ),
    ] = None


def diagnose_command(
    file: Annotated[
        str,
        Argument(
            metavar="FILE",
            help="Log, Jupyter notebook or saved forum post that shows the failure. Use - for "
            "standard input.",
            show_default=False,
        ),
    ],
    machine: FailedMachineOptions,
    platform: PlatformOption = None,
    mirrors_only: MirrorsOnlyOption = False,
    as_json: JsonOption = False,
) -> int:
    """Find the cause of a GPU or CUDA failure in its log, and suggest a fix.

    This works offline, and the log does not have to come from an image that envbuild built.
    """
    from msgspec import structs

    from envbuild.cli.output.suggestions import format_no_project_flag
    from envbuild.cli.output.summaries import show_diagnosis
    from envbuild.diagnosis.logs.diagnose_log import diagnose_stream
    from envbuild.diagnosis.logs.failed_machine import parse_failed_machine
    from envbuild.indexes.settings import Sources
    from envbuild.matrix.tables import load_matrix

    if file == "-" and str(machine.host) == "-":
        raise BadInputError("The log and --host cannot both be standard input.")
    matrix = load_matrix()
    target = parse_failed_machine(machine.gpu or (), machine.driver, machine.host, platform, matrix)
    vendor_allowed = Sources.discover(mirrors_only=mirrors_only).vendor_allowed
    diagnosis = diagnose_stream(
        _stream_log(file), target, None, vendor=vendor_allowed, matrix=matrix
    )
    if diagnosis.command:
        flags = " --mirrors-only" if mirrors_only else ""
        flags += format_no_project_flag()
        diagnosis = structs.replace(diagnosis, command=diagnosis.command + flags)
    if as_json:
        print_json(diagnosis)
    else:
        show_diagnosis(diagnosis)
    return 0


def _stream_log(file: str) -> Iterator[str]:
    """Yield the text of a file, or of standard input, in pieces. A log can be very large."""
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
