"""``envbuild report``: merge the results of ``certify`` into one report."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options.common import ForceOption, JsonOption
from envbuild.cli.output.printing import mask_control_characters, print_json, print_utf8


class FormatName(StrEnum):
    """The values of ``--format``."""

    html = "html"
    junit = "junit"
    markdown = "markdown"


def report_command(
    folders: Annotated[
        list[Path],
        Argument(
            metavar="DIR...",
            help="Result folders that `envbuild certify` wrote, or folders that contain them.",
            show_default=False,
        ),
    ],
    format_name: Annotated[
        FormatName | None,
        Option(
            "--format",
            case_sensitive=False,
            help="Format of the report. Default: html for an output file that ends in .html, junit "
            "for .xml, and otherwise markdown.",
        ),
    ] = None,
    file: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="File to write the report to. Default: standard output.",
        ),
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        Option(
            "--baseline",
            metavar="DIR",
            help="Result folder of an earlier run to compare with. The report then marks each "
            "cell (one combination of versions on one GPU and driver) that broke or was fixed "
            "since that run. Repeatable.",
        ),
    ] = None,
    check: Annotated[
        bool,
        Option(
            "--check",
            help="Exit with code 1 if any cell (one combination of versions on one target) "
            "failed or was not run, or if no cell passed. Without this option, writing the report "
            "exits with 0.",
        ),
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> int:
    """Merge the results of `envbuild certify` into one HTML, JUnit XML or Markdown report."""
    from envbuild.certification.reports import formats, summary
    from envbuild.certification.reports.merge_results import read_merged_results
    from envbuild.certification.reports.safe_text import escape_invisible
    from envbuild.util.output_files import OutputFile

    if file == Path("-"):
        file = None
    report_format = formats.choose_format(format_name, file)
    output = OutputFile(file, force, "report") if file else None
    if output and not output.is_stream:
        output.check()

    cells, baseline_cells, notes = read_merged_results(folders, baseline or [])
    for note in notes:
        print("note:", mask_control_characters(note), file=sys.stderr)
    text = formats.render_report(report_format, cells, baseline_cells)
    if output:
        output.write_bytes(text.encode())
    if as_json:
        document = summary.summarize_as_json(cells, baseline_cells)
        document["format"] = report_format
        # JSON must be valid UTF-8, and a file name need not be.
        document["file"] = escape_invisible(str(file)) if file else None
        document["text"] = None if file else text
        print_json(document)
    elif not file:
        print_utf8(text)
    print(summary.format_summary(cells, baseline_cells), file=sys.stderr)
    return 1 if check and summary.judge_run(cells) != "passed" else 0
