"""The options of ``certify`` and ``worker`` that are about a machine or a fleet."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from envbuild.util.errors import BadInputError, quoted

_HERE = "This machine"
FLEET = "A fleet"
DEFAULT_MIN_FREE = "5GB"

Jobs = Annotated[
    int,
    Option(
        "--jobs", "-j", metavar="N", min=1, max=256, help="Images at a time.", rich_help_panel=_HERE
    ),
]
MinFree = Annotated[
    str,
    Option(
        "--min-free",
        metavar="SIZE",
        help="Remove finished images where a build would leave less disk than this.",
        rich_help_panel=_HERE,
    ),
]
Patience = Annotated[
    int,
    Option(
        "--patience",
        metavar="SECONDS",
        min=1,
        max=86400,
        help="How long to wait for the scheduler, or for a worker.",
        rich_help_panel=FLEET,
    ),
]
TlsCaFile = Annotated[
    Path | None,
    Option("--tls-ca-file", metavar="FILE", help="The fleet's authority.", rich_help_panel=FLEET),
]
TlsCert = Annotated[
    Path | None,
    Option("--tls-cert", metavar="FILE", help="This side's certificate.", rich_help_panel=FLEET),
]
TlsKey = Annotated[
    Path | None, Option("--tls-key", metavar="FILE", help="Its private key.", rich_help_panel=FLEET)
]


def parse_size(text: str) -> int:
    """A unit is needed, since a bare 20 is meant as gigabytes as often as not."""
    found = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?)b?|b)|0", text.strip().lower()
    )
    if not found:
        raise BadInputError(f"--min-free {quoted(text)} is not a size.", "Write it like 20GB.")
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1] or 0) * (1024 if found[3] else 1000) ** power)
