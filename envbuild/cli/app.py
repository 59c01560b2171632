"""Run the ``envbuild`` program: register its commands, and turn errors into exit codes."""

import gc
import importlib
import inspect
import io
import shlex
import signal
import sys
from typing import Annotated, NoReturn

import typer

from envbuild import __version__
from envbuild.cli.options.groups import expand_option_groups
from envbuild.cli.output.printing import report_error
from envbuild.util.errors import (
    AmbiguousProjectError,
    BadInputError,
    EnvbuildError,
    UnavailableError,
    is_disk_full,
)

INTERRUPTED = 130

# In the order of --help. The command NAME is the function NAME_command in commands/NAME.py.
_COMMANDS = (
    "make",
    "init",
    "lock",
    "resolve",
    "list",
    "render",
    "run",
    "verify",
    "certify",
    "report",
    "worker",
    "repro",
    "replay",
    "bisect",
    "doctor",
    "diagnose",
    "base",
    "images",
    "export",
    "prune",
    "refresh",
)


def main() -> NoReturn:
    """Run the command line of this process, and exit."""
    # A CI system or a closing terminal sends these. They need the same clean-up as Ctrl-C.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)
    # Text from logs is printed, and a terminal's encoding may lack some of its characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Most objects are created by imports and live until the end. Scanning them for garbage, while
    # running and at exit, would take a sixth of a short command's time.
    gc.set_threshold(100_000)
    exit_code = invoke(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)


def invoke(arguments: list[str]) -> int:
    """Run one command line, print its error if there is one, and return its exit code."""
    # What follows -- is the user's own command, and may have a --json of its own.
    own_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    command = own_arguments[0] if own_arguments else ""
    # `run` has no JSON output, and passes on the exit code of the user's command.
    as_json = "--json" in own_arguments and command != "run"
    try:
        app = create_app(only=command)
        exit_code = app(arguments, prog_name="envbuild", standalone_mode=False)
    except AmbiguousProjectError as error:
        return report_error(_with_commands_to_choose_from(error, arguments), as_json)
    except EnvbuildError as error:
        return report_error(error, as_json)
    except (KeyboardInterrupt, typer.Abort):
        exit_code = INTERRUPTED
    except OSError as error:
        return report_error(_explain_os_error(error), as_json)
    except typer.TyperException as error:
        if not arguments:
            # Typer has already printed the help.
            return BadInputError.exit_code
        hint = f"See `envbuild {command} --help`." if command.isalpha() else None
        return report_error(BadInputError(error.format_message(), hint), as_json)
    if exit_code == INTERRUPTED and command != "run":
        report_error(EnvbuildError("Interrupted."), as_json)
    return exit_code if isinstance(exit_code, int) else 0


def create_app(only: str | None = None) -> typer.Typer:
    """Return the Typer application.

    If ``only`` is the name of a command, only that command is loaded, which starts faster.
    """
    app = typer.Typer(
        name="envbuild",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root_options)
    names = (only,) if only in _COMMANDS else _COMMANDS
    for name in names:
        module = importlib.import_module(f"envbuild.cli.commands.{name}")
        function = getattr(module, f"{name}_command")
        # Typer would keep the docstring's line breaks, whatever the terminal's width.
        paragraphs = inspect.cleandoc(function.__doc__ or "").split("\n\n")
        help_text = "\n\n".join(paragraph.replace("\n", " ") for paragraph in paragraphs)
        parser = getattr(module, "CommandParser", None)
        app.command(name, cls=parser, help=help_text)(expand_option_groups(function))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"envbuild {__version__}")
        raise typer.Exit


def _root_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Print envbuild's version and exit.",
        ),
    ] = False,
) -> None:
    """Build a container image that fits your GPU and driver, and verify that it works."""


def _with_commands_to_choose_from(
    error: AmbiguousProjectError, arguments: list[str]
) -> BadInputError:
    """Return the error with the user's command line repeated for each choice of files."""
    from envbuild.indexes.urls import without_credentials

    command, *rest = arguments
    lines = [f"  envbuild {shlex.join([command, *choice, *rest])}" for choice in error.choices]
    return BadInputError(error.message, without_credentials("\n".join(["Choose one:", *lines])))


def _explain_os_error(error: OSError) -> UnavailableError:
    message = str(error.strerror or error)
    if error.filename:
        message += f": {error.filename}"
    hint = None
    if is_disk_full(error):
        hint = "Free some space, or set ENVBUILD_HOME to a folder on another disk."
    return UnavailableError(f"{message}.", hint)
