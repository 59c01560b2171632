"""``envbuild images``."""

from envbuild.cli.options import shared


def images(engine: shared.Engine = None, as_json: shared.Json = False) -> int:
    """List the images that envbuild made."""
    from contextlib import nullcontext

    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import Lines
    from envbuild.engines.discovery import existing_engine
    from envbuild.image.inventory import list_images
    from envbuild.util.progress import human_size

    with existing_engine(engine, Lines()) or nullcontext() as found:
        entries = list_images(found) if found else []
    if as_json:
        printing.print_json(entries)
        return 0
    if not entries:
        print("No images yet. `envbuild make torch` makes one.")
        return 0
    rows = [("IMAGE", "SIZE", "LEVEL", "NOTE")]
    for entry in entries:
        notes = [*entry.tags, *["superseded"] * entry.superseded]
        notes += ["failed"] * (entry.status == "failed")
        rows.append((entry.ref, human_size(entry.size), entry.level or "-", ", ".join(notes)))
    printing.table(rows)
    return 0
