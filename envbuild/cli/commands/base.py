"""``envbuild base``."""

from envbuild.cli.options import shared


def base(
    engine: shared.Engine = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Pull or bootstrap the base image, and print its name."""
    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.engines.discovery import find_engine
    from envbuild.image.base_image import ensure_base
    from envbuild.indexes.settings import Sources

    sources = Sources.discover(mirrors_only=mirrors_only)
    with progress_display() as progress, find_engine(engine, sources, progress) as found:
        image = ensure_base(found, sources, progress)
    if as_json:
        printing.print_json({"ref": image.ref, "id": image.id})
    else:
        print(image.ref)
    return 0
