"""``envbuild prune``: remove images that envbuild built."""

import sys
from contextlib import nullcontext
from typing import Annotated

from typer import Argument, Option, confirm

from envbuild.cli.options.common import EngineOption, JsonOption
from envbuild.cli.output.printing import print_json
from envbuild.util.errors import BadInputError
from envbuild.util.mutexes import pruning_mutex


def prune_command(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[IMAGE]...",
            help="Names or ids of the images to remove. Default: the old images that were "
            "replaced when you repeated an `envbuild make` command.",
        ),
    ] = None,
    remove_all: Annotated[
        bool,
        Option(
            "--all",
            "-a",
            help="Remove every image that envbuild built, and envbuild's build cache, downloads "
            "and logs. Lock files and certificates are kept.",
        ),
    ] = False,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Do not ask for confirmation before --all removes images.")
    ] = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> int:
    """Remove images that envbuild built, to free disk space. Other images are never removed."""
    from envbuild.cli.output.progress_line import PlainProgress
    from envbuild.engines.discovery import find_existing_engine
    from envbuild.image.pruning import prune_images

    if names and remove_all:
        raise BadInputError("Give either images or --all.")
    if remove_all and not yes and sys.stdin.isatty() and sys.stderr.isatty():
        confirm("Remove every image that envbuild made, and its cache?", abort=True, err=True)
    progress = PlainProgress()
    with (
        find_existing_engine(engine, progress) or nullcontext() as open_engine,
        # --all empties the caches, so it waits until no other envbuild process uses them.
        pruning_mutex(progress) if remove_all else nullcontext(),
    ):
        result = prune_images(open_engine, names or (), everything=remove_all)
    if as_json:
        print_json(result)
        return 0
    for name in result.removed:
        print(f"Removed {name}")
    for name in result.kept:
        print(f"Kept {name}: a container, another image or a tag of yours needs it")
    if not result.removed and not result.kept:
        print("No image to remove." if remove_all else "No image is superseded; --all removes all.")
    return 0
