"""``envbuild export``: save an image, or its SBOM, to a file."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options.common import EngineOption, ForceOption, JsonOption
from envbuild.cli.options.indexes import MirrorsOnlyOption
from envbuild.cli.output.printing import print_copyable_field, print_json

_NEXT_COMMANDS = {"tar": "docker load -i", "sif": "envbuild run"}


def export_command(
    image_name: Annotated[
        str, Argument(metavar="IMAGE", help="Name or id of the image to save.", show_default=False)
    ],
    path: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="File to write. Its suffix chooses the format: .tar for Docker and Podman, .sif "
            "for Apptainer, or .cdx.json to write only the list of packages (the SBOM).",
            show_default=False,
        ),
    ],
    sbom: Annotated[
        Path | None,
        Option(
            "--sbom",
            metavar="FILE",
            help="Also write a software bill of materials (SBOM), which lists the image's "
            "packages, to this file as CycloneDX JSON.",
        ),
    ] = None,
    force: ForceOption = False,
    engine: EngineOption = None,
    mirrors_only: MirrorsOnlyOption = False,
    as_json: JsonOption = False,
) -> int:
    """Save an image as a .tar or .sif file, or write the list of its packages (an SBOM)."""
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.image.lookup import open_image
    from envbuild.publishing.export_image import export_image, parse_destinations
    from envbuild.util.progress import human_size

    destinations = parse_destinations(path, sbom, force=force)
    with (
        progress_display() as progress,
        open_image(image_name, engine, progress) as (open_engine, image),
    ):
        result = export_image(image, open_engine, destinations, progress)
    if as_json:
        print_json(result)
        return 0
    print_copyable_field("Image", result.image.ref)
    for file in result.files:
        print_copyable_field(
            "Wrote", f"{file.path} ({human_size(file.size)}, sha256 {file.sha256})"
        )
    main_file = result.files[0]
    if main_file.format in _NEXT_COMMANDS:
        command = f"{_NEXT_COMMANDS[main_file.format]} {shlex.quote(main_file.path)}"
        print_copyable_field("Next", command)
    return 0
