"""``envbuild images``: list the images that envbuild built."""

from contextlib import nullcontext

from envbuild.cli.options.common import EngineOption, JsonOption
from envbuild.cli.output.printing import print_json, print_table


def images_command(engine: EngineOption = None, as_json: JsonOption = False) -> int:
    """List the images that envbuild built, with their size and verification level."""
    from envbuild.cli.output.progress_line import PlainProgress
    from envbuild.engines.discovery import find_existing_engine
    from envbuild.image.inventory import list_images
    from envbuild.util.progress import human_size

    with find_existing_engine(engine, PlainProgress()) or nullcontext() as open_engine:
        images = list_images(open_engine) if open_engine else []
    if as_json:
        print_json(images)
        return 0
    if not images:
        print("No images yet. `envbuild make torch` makes one.")
        return 0
    rows = [("IMAGE", "SIZE", "LEVEL", "NOTE")]
    for image in images:
        notes = list(image.tags)
        if image.superseded:
            notes.append("superseded")
        if image.status == "failed":
            notes.append("failed")
        rows.append((image.ref, human_size(image.size), image.level or "-", ", ".join(notes)))
    print_table(rows)
    return 0
