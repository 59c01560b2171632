"""``envbuild prune``."""

import sys
from typing import Annotated

import typer

from envbuild.cli.options import shared


def prune(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[IMAGE]...", help="Default: those that a later make superseded."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Every image of envbuild's, and its build cache.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    engine: shared.Engine = None,
    as_json: shared.Json = False,
) -> int:
    """Remove images that envbuild made, and nothing else."""
    from contextlib import nullcontext

    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import Lines
    from envbuild.engines.discovery import existing_engine
    from envbuild.image.inventory import prune
    from envbuild.util import home
    from envbuild.util.errors import BadInputError

    if names and everything:
        raise BadInputError("Give either images or --all.")
    if everything and not yes and sys.stdin.isatty() and sys.stderr.isatty():
        typer.confirm("Remove every image that envbuild made, and its cache?", abort=True, err=True)
    with (
        existing_engine(engine, Lines()) or nullcontext() as found,
        home.unused(Lines()) if everything else nullcontext(),
    ):
        result = prune(found, names or (), everything=everything)
    if as_json:
        printing.print_json(result)
        return 0
    for name in result.removed:
        print(f"Removed {name}")
    for name in result.kept:
        print(f"Kept {name}: a container, another image or a tag of yours needs it")
    if not result.removed and not result.kept:
        print("No image to remove." if everything else "No image is superseded; --all removes all.")
    return 0
