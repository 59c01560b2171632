"""The ``--force`` option of every command that writes to a place that the user names."""

from typing import Annotated

from typer import Option

Force = Annotated[
    bool,
    Option("--force", help="Replace files that envbuild did not write, or that were edited since."),
]
