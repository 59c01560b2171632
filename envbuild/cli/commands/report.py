"""``envbuild report``."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options import shared
from envbuild.cli.options.overwrite import Force


class FormatName(StrEnum):
    html = "html"
    junit = "junit"
    markdown = "markdown"


Folders = Annotated[
    list[Path],
    Argument(
        metavar="DIR...",
        help="What `envbuild certify` wrote, or a folder of such folders.",
        show_default=False,
    ),
]
Format = Annotated[
    FormatName | None,
    Option(
        "--format", case_sensitive=False, help="Default: by the suffix of FILE, or else markdown."
    ),
]
File = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="Where to write it. Default: standard output."),
]
Baseline = Annotated[
    list[Path] | None,
    Option("--baseline", metavar="DIR", help="Earlier results: mark what newly broke. Repeatable."),
]
Check = Annotated[
    bool, Option("--check", help="Exit 1 if a cell fails the run or was not run, or none passed.")
]


def report(
    folders: Folders,
    name: Format = None,
    file: File = None,
    baseline: Baseline = None,
    check: Check = False,
    force: Force = False,
    as_json: shared.Json = False,
) -> int:
    """Merge the results of certify into an HTML page, JUnit XML or Markdown."""
    from envbuild.certification.reports import destination, formats, summary
    from envbuild.certification.reports.result_folders import read_runs
    from envbuild.cli.output import printing
    from envbuild.util.output_files import OutputFile

    file = None if file == Path("-") else file
    chosen = formats.choose(name, file)
    report_file = OutputFile(file, force, "report") if file else None
    if report_file and not report_file.is_stream:
        report_file.check()
    now, before, notes = read_runs(folders, baseline or [])
    for note in notes:
        print("note:", printing.plain(note), file=sys.stderr)
    text = formats.render(chosen, now, before)
    if report_file:
        report_file.write_bytes(text.encode())
    if as_json:
        where = {"file": destination.name_of(file), "text": None if file else text}
        printing.print_json(summary.document(now, before) | {"format": chosen, **where})
    elif not file:
        destination.show(text)
    print(summary.sentence(now, before), file=sys.stderr)
    return 1 if check and summary.verdict(now) != "passed" else 0
