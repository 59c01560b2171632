"""Solve conda specs with rattler. ``conda_forge.solve_conda_packages`` runs this as a script.

Usage: rattler_process.py CACHE_FOLDER SUBDIR GLIBC SPEC...

SUBDIR and GLIBC describe the image, and are empty to solve for this machine. The packages are
printed as JSON. On failure, rattler's message is printed on one line, and the exit status is 1.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import rattler


async def solve_specs(
    cache: Path, image_subdir: str, glibc: str, specs: list[str]
) -> list[rattler.RepoDataRecord]:
    """Return the records of the packages that satisfy the specs."""
    if glibc:
        subdir = rattler.Subdir(image_subdir)
        image_provides = {"__unix": "0", "__linux": "4.18", "__glibc": glibc}
        virtual_packages = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in image_provides.items()
        ]
    else:
        subdir = rattler.Subdir.current()
        virtual_packages = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    client = rattler.Client.default_client(
        max_retries=int(os.environ.get("UV_HTTP_RETRIES", 3)),
        timeout=int(os.environ.get("UV_HTTP_TIMEOUT", 120)),
    )
    return await rattler.solve(
        [os.environ.get("CONDA_CHANNEL") or "conda-forge"],
        specs,
        gateway=rattler.Gateway(cache, client=client),
        platforms=[subdir, rattler.Subdir("noarch")],
        virtual_packages=virtual_packages,
    )


def main() -> int:
    """Solve the specs on the command line, and return the exit status."""
    cache, subdir, glibc, *specs = sys.argv[1:]
    try:
        records = asyncio.run(solve_specs(Path(cache), subdir, glibc, specs))
    except Exception as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 1
    packages = [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "subdir": record.subdir,
            "file": record.file_name,
            "sha256": (record.sha256 or b"").hex(),
            "size": record.size or 0,
        }
        for record in sorted(records, key=lambda record: record.name.normalized)
    ]
    print(json.dumps(packages))
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
