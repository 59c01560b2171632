"""Write docs/reference/commands.md from the command line's own help."""

import inspect
import re
from pathlib import Path

import typer
from typer.main import get_command

from envbuild.cli.app import create_app

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/commands.md"
INTRODUCTION = """\
# Commands

<!-- Do not edit. `python scripts/cli_reference.py` writes this page from the help texts. -->

This page has the same text as `envbuild COMMAND --help`. See also
[JSON and exit codes](json.md) and [Environment variables](environment-variables.md).
"""


def render_page() -> str:
    """Return the Markdown for the program and each of its commands."""
    program = get_command(create_app())
    lines = [INTRODUCTION, "| Command | Description |", "|---|---|"]
    for name, command in program.commands.items():
        summary = help_paragraphs(command.help)[0]
        lines.append(f"| [`{name}`](#envbuild-{name}) | {summary} |")

    lines += ["", *render_parameter_tables(program, "envbuild")]
    for name, command in program.commands.items():
        lines += render_command(command, f"envbuild {name}")
    return "\n".join(lines)


def render_command(command, title: str) -> list[str]:
    """Return the lines of one command's section."""
    lines = [f"## `{title}`", ""]
    for paragraph in help_paragraphs(command.help):
        lines += [paragraph, ""]
    usage = command.collect_usage_pieces(typer.Context(command))
    lines += ["```text", " ".join([title, *usage]), "```", ""]
    return lines + render_parameter_tables(command, title)


def render_parameter_tables(command, title: str) -> list[str]:
    """Return one table for each group of arguments or options in a command's help."""
    context = typer.Context(command, info_name=title)
    rows_by_group: dict[str, list[str]] = {}
    for parameter in command.params:
        if parameter.hidden:
            continue
        default_group = "Arguments" if parameter.param_type_name == "argument" else "Options"
        group = parameter.rich_help_panel or default_group
        row = f"| {format_names(parameter, context)} | {describe_parameter(parameter)} |"
        rows_by_group.setdefault(group, []).append(row)

    lines = []
    for group, rows in rows_by_group.items():
        lines += [f"| {group} | Description |", "|---|---|", *rows, ""]
    return lines


def format_names(parameter, context: typer.Context) -> str:
    """Return a parameter's spellings and its placeholder, such as ``-o``, ``--output FILE``."""
    placeholder = parameter.make_metavar(context)
    if parameter.param_type_name == "argument":
        return f"`{placeholder}`"
    names = sorted(parameter.opts, key=len) + parameter.secondary_opts
    if not parameter.is_flag:
        # A list of choices has vertical bars, which would end the table's cell.
        names[-1] += " VALUE" if "|" in placeholder else f" {placeholder}"
    return ", ".join(f"`{name}`" for name in names)


def describe_parameter(parameter) -> str:
    """Return a parameter's help, with its choices and its default."""
    sentences = help_paragraphs(parameter.help)
    choices = getattr(parameter.type, "choices", ())
    if choices:
        sentences.append("Choices: " + ", ".join(f"`{choice}`" for choice in choices) + ".")
    if parameter.required:
        sentences.append("Required.")
    elif isinstance(parameter.show_default, str):
        sentences.append(f"Default: {parameter.show_default}.")
    elif parameter.show_default and parameter.default:
        sentences.append(f"Default: `{parameter.default}`.")
    return " ".join(sentences)


def help_paragraphs(text: str | None) -> list[str]:
    """Split a help text into paragraphs of one line each, escaped for Markdown."""
    paragraphs = inspect.cleandoc(text or "").split("\n\n")
    return [escape_markdown(" ".join(paragraph.split())) for paragraph in paragraphs]


def escape_markdown(text: str) -> str:
    """Escape the characters that Markdown would interpret, except inside backticks."""
    pieces = text.split("`")
    for index in range(0, len(pieces), 2):
        pieces[index] = re.sub(r"[*|]", r"\\\g<0>", pieces[index]).replace("<", "&lt;")
    return "`".join(pieces)


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
