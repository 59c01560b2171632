"""Define the options that many commands share, and complete framework names in the shell."""

from typing import Annotated

from typer import Option

EngineOption = Annotated[
    str | None,
    Option(
        "--engine",
        metavar="NAME",
        help="Container engine to use: docker, podman, embedded (a Podman that envbuild installs) "
        "or auto, which tries those three in order. Default: the ENVBUILD_ENGINE variable, or "
        "else auto.",
    ),
]
GpusOption = Annotated[
    str | None,
    Option(
        "--gpus",
        metavar="WHICH",
        help="GPUs of this machine to use: all, none, a count, indexes like device=0,2, or UUIDs. "
        "Default: those in CUDA_VISIBLE_DEVICES, or else all.",
    ),
]
ForceOption = Annotated[
    bool,
    Option(
        "--force",
        help="Overwrite existing output files, even if envbuild did not write them or someone has "
        "edited them.",
    ),
]
JsonOption = Annotated[
    bool, Option("--json", help="Print the result as one JSON document on standard output.")
]


def complete_framework(incomplete: str) -> list[str]:
    """Return the frameworks and GPU packages that start with what the user has typed."""
    from envbuild.matrix.tables import load_matrix

    matrix = load_matrix()
    packages = [name for name, package in matrix.packages.items() if package.oldest]
    return [name for name in (*matrix.frameworks, *packages) if name.startswith(incomplete)]
