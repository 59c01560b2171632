"""The ``envbuild`` program: its commands, and the one place where errors become exit codes."""

import gc
import importlib
import io
import signal
import sys
from typing import Annotated, NoReturn

import typer

from envbuild import __version__
from envbuild.cli.output import printing
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError, is_disk_full

INTERRUPTED = 130

# In the order of the help. Each has a module of its name in ``cli/commands``.
_COMMANDS = (
    *("make", "resolve", "list", "render", "run", "verify", "certify", "report", "worker"),
    *("repro", "replay", "bisect", "doctor", "diagnose", "base", "images", "export"),
    *("prune", "refresh"),
)


def application(only: str | None = None) -> typer.Typer:
    """The program. If ``only`` names a command the rest are left out, which starts it sooner."""
    app = typer.Typer(
        name="envbuild",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"envbuild.cli.commands.{name}")
        function = module.listing if name == "list" else getattr(module, name)
        app.command(name, cls=getattr(module, "Command", None))(function)
    return app


def _version(wanted: bool) -> None:
    if wanted:
        print(f"envbuild {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Build a GPU container image that fits your GPU and driver, and prove it."""


def main() -> NoReturn:
    # A CI system or a closing terminal ends us with these, and the same tidying up is due.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    # A log's own characters are printed, and not every terminal's encoding has them.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Most objects are made by imports and live to the end. Looking through them for garbage, on
    # the way and at the exit, would take a sixth of a short command's time.
    gc.set_threshold(100_000)
    status = invoke(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def invoke(arguments: list[str]) -> int:
    """Run one command line, and return its exit code."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    as_json = "--json" in own and own[:1] != ["run"]
    try:
        app = application(arguments[0] if arguments else None)
        status = app(arguments, prog_name="envbuild", standalone_mode=False)
    except EnvbuildError as error:
        return printing.report_error(error, as_json)
    except (KeyboardInterrupt, typer.Abort):
        status = INTERRUPTED
    except OSError as error:
        return printing.report_error(_from_system(error), as_json)
    except typer.TyperException as error:
        if not arguments:
            return 2
        hint = f"See `envbuild {own[0]} --help`." if own and own[0].isalpha() else None
        return printing.report_error(BadInputError(error.format_message(), hint), as_json)
    if status == INTERRUPTED and own[:1] != ["run"]:
        printing.report_error(EnvbuildError("Interrupted."), as_json)
    return status if isinstance(status, int) else 0


def _from_system(error: OSError) -> UnavailableError:
    place = f": {error.filename}" if error.filename else ""
    full = is_disk_full(error)
    hint = "Free some space, or set ENVBUILD_HOME to a folder on another disk." if full else None
    return UnavailableError(f"{error.strerror or error}{place}.", hint)
