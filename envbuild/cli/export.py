"""``envbuild export``."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from envbuild.cli import options
from envbuild.cli.overwrite import Force

_NEXT = {"tar": "docker load -i {}", "sif": "envbuild run {}"}


def export(
    image: options.Image,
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
    engine: options.Engine = None,
    mirrors_only: options.MirrorsOnly = False,
    as_json: options.Json = False,
) -> int:
    """Write an image to a .tar or .sif file, or list its packages in an SBOM."""
    from envbuild.cli import output
    from envbuild.cli.display import progress_display
    from envbuild.image.lookup import open_image
    from envbuild.progress import human_size
    from envbuild.sharing.export import destinations, export

    wanted = destinations(path, sbom, force=force)
    with progress_display() as progress, open_image(image, engine, progress) as (found, named):
        result = export(named, found, wanted, progress)
    if as_json:
        output.print_json(result)
        return 0
    output.command("Image", result.image.ref)
    for file in result.files:
        output.command("Wrote", f"{file.path} ({human_size(file.size)}, sha256 {file.sha256})")
    if step := _NEXT.get(result.files[0].format):
        output.command("Next", step.format(shlex.quote(result.files[0].path)))
    return 0
