"""The child process behind :func:`envbuild.indexes.conda_forge.solve`.

Arguments: a cache folder, the image's glibc (empty for this machine), and the specs.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import rattler
from rattler.exceptions import SolverError


async def solve(cache: Path, glibc: str, specs: list[str]) -> list[rattler.RepoDataRecord]:
    if glibc:
        subdir = rattler.Subdir("linux-64")
        provided = {"__unix": "0", "__linux": "4.18", "__glibc": glibc}
        virtual = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(number), rattler.BuildString("0")
            )
            for name, number in provided.items()
        ]
    else:
        subdir = rattler.Subdir.current()
        virtual = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    client = rattler.Client.default_client(
        max_retries=int(os.environ.get("UV_HTTP_RETRIES", 3)),
        timeout=int(os.environ.get("UV_HTTP_TIMEOUT", 120)),
    )
    return await rattler.solve(
        [os.environ.get("CONDA_CHANNEL") or "conda-forge"],
        specs,
        gateway=rattler.Gateway(cache, client=client),
        platforms=[subdir, rattler.Subdir("noarch")],
        virtual_packages=virtual,
    )


def main() -> int:
    cache, glibc, *specs = sys.argv[1:]
    try:
        records = asyncio.run(solve(Path(cache), glibc, specs))
    except Exception as error:
        text = " ".join(str(error).split())
        print(text, file=sys.stderr)
        return 4 if isinstance(error, SolverError) and "Cannot solve" in text else 3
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
