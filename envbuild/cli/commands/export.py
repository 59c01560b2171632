"""``envbuild export``."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from envbuild.cli.options import shared
from envbuild.cli.options.overwrite import Force

_NEXT = {"tar": "docker load -i {}", "sif": "envbuild run {}"}


def export(
    image: shared.Image,
    path: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="FILE.tar for Docker and Podman, FILE.sif for Apptainer, or FILE.cdx.json.",
            show_default=False,
        ),
    ],
    sbom: Annotated[
        Path | None, Option("--sbom", metavar="FILE", help="Also write a CycloneDX SBOM.")
    ] = None,
    force: Force = False,
    engine: shared.Engine = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Write an image to a .tar or .sif file, or list its packages in an SBOM."""
    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.image.lookup import open_image
    from envbuild.publishing.export_image import destinations, export
    from envbuild.util.progress import human_size

    wanted = destinations(path, sbom, force=force)
    with progress_display() as progress, open_image(image, engine, progress) as (found, named):
        result = export(named, found, wanted, progress)
    if as_json:
        printing.print_json(result)
        return 0
    printing.command("Image", result.image.ref)
    for file in result.files:
        printing.command("Wrote", f"{file.path} ({human_size(file.size)}, sha256 {file.sha256})")
    if step := _NEXT.get(result.files[0].format):
        printing.command("Next", step.format(shlex.quote(result.files[0].path)))
    return 0
