"""Give this process the variables of the activated conda environment.

A .pth file imports this when the image's Python, 2.7 or newer, starts without the image's entry
point, as under ``docker exec``.
"""

import os
import subprocess


def import_variables():
    # type: () -> None
    """Run the entry point, and copy the variables that it gives its command."""
    environment = getattr(os, "environb", os.environ)
    output = subprocess.check_output(["/opt/envbuild/activate", "/usr/bin/env", "-0"])
    for entry in output.split(b"\0"):
        name, _, value = entry.partition(b"=")
        if name not in (b"", b"_", b"PWD", b"SHLVL"):
            environment[name] = value  # type: ignore[index, assignment, unused-ignore]


import_variables()
