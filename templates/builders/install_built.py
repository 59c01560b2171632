"""Install the wheels that are next to this file: install_built.py INSTALLER [ARGUMENT...]

The installer gets them as a layer folder with a requirements.txt, like any locked layer.
"""

import hashlib
import os
import re
import sys
from pathlib import Path

# This folder is a tmpfs, so nothing is left in the image.
LAYER = Path("/run/secrets/layer")


def main() -> None:
    LAYER.mkdir()
    with (LAYER / "requirements.txt").open("w") as listing:
        for wheel in sorted(Path(__file__).parent.glob("*.whl")):
            (LAYER / wheel.name).symlink_to(wheel)
            name, version = wheel.name.split("-")[:2]
            with wheel.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            normalized_name = re.sub("[_.]+", "-", name).lower()
            listing.write(f"{normalized_name}=={version} --hash=sha256:{digest}\n")
    os.execvp("sh", ["sh", sys.argv[1], str(LAYER), *sys.argv[2:]])


if __name__ == "__main__":
    main()
