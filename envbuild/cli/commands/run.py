"""``envbuild run``."""

from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options import shared


def run(
    image: Annotated[
        str,
        Argument(
            metavar="IMAGE", help="An image's name or id, or a .sif file.", show_default=False
        ),
    ],
    command: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND...]", help="Default: a shell.")
    ] = None,
    volume: Annotated[
        list[str] | None, Option("--volume", "-v", metavar="HOST:INSIDE", help="As in Docker.")
    ] = None,
    env: Annotated[
        list[str] | None, Option("--env", "-e", metavar="NAME=VALUE", help="As in Docker.")
    ] = None,
    publish: Annotated[
        list[str] | None, Option("--publish", "-p", metavar="HOST:INSIDE", help="As in Docker.")
    ] = None,
    gpus: Annotated[
        str | None,
        Option(
            "--gpus",
            metavar="WHICH",
            help="all, none, a count, device=0,2, or UUIDs. Default: CUDA_VISIBLE_DEVICES, or all.",
        ),
    ] = None,
    engine: shared.Engine = None,
    mirrors_only: shared.MirrorsOnly = False,
) -> int:
    """Run a command with the GPUs, this folder, your user id and a home that lasts."""
    from envbuild.cli.output.progress_line import Lines
    from envbuild.engines.sif_container import is_sif
    from envbuild.image.lookup import open_image
    from envbuild.image.run_command import run
    from envbuild.image.run_sif import run_sif

    if is_sif(image):
        return run_sif(
            image,
            command or (),
            volumes=volume or (),
            variables=env or (),
            ports=publish or (),
            gpus=gpus,
            progress=Lines(),
        )
    with open_image(image, engine, Lines()) as (found, named):
        return run(
            found,
            named,
            command or (),
            volumes=volume or (),
            variables=env or (),
            ports=publish or (),
            gpus=gpus,
            progress=Lines(),
        )
