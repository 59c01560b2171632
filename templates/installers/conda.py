"""Add exactly the conda packages that a file lists to a prefix: conda.py LIST PREFIX

Each line of LIST is a sha256, a path within a channel, and the channel's name unless it is
conda-forge. No script of a package is run.

A package is not downloaded if it is next to LIST, in the folder "local" there, or in
/opt/envbuild-downloads. Only envbuild's own tools are ever downloaded here, from conda-forge or
the mirror that CONDA_CHANNEL names.
"""

import asyncio
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import rattler


class ListedPackage(NamedTuple):
    """One line of the list."""

    sha256: str
    path: str
    channel: str = "conda-forge"

    @property
    def file(self) -> str:
        """The package's file name."""
        return self.path.partition("/")[2]


async def make_record(package: ListedPackage, folder: Path) -> rattler.RepoDataRecord:
    """Return rattler's record for a package, with a local file's URL if there is one."""
    for parent in (folder, folder / "local", Path("/opt/envbuild-downloads")):
        local = parent.absolute() / package.file
        if local.is_file():
            with local.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != package.sha256:
                    raise ValueError(f"hash mismatch for {package.file}")
            # The archive says whether it is a noarch Python package, and what it depends on.
            return await rattler.RepoDataRecord.from_package_archive(local)

    subdir = package.path.partition("/")[0]
    stem = package.file.removesuffix(".conda").removesuffix(".tar.bz2")
    name, version, build = stem.rsplit("-", 2)
    channel = rattler.Channel(os.environ.get("CONDA_CHANNEL") or "conda-forge").base_url
    record = rattler.PackageRecord(
        name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(package.sha256)
    )
    url = f"{channel.rstrip('/')}/{package.path}"
    return rattler.RepoDataRecord(record, package.file, url, channel)


def remove_origin_metadata(packages: list[ListedPackage], prefix: Path) -> None:
    """Remove the mirror's URL, its login and the time from the records in a prefix."""
    (prefix / "conda-meta" / "history").write_text("")
    packages_by_file = {package.file: package for package in packages}
    for path in prefix.glob("conda-meta/*.json"):
        metadata = json.loads(path.read_text())
        package = packages_by_file.get(metadata["fn"])
        if package is None:
            continue
        metadata |= {"channel": package.channel, "url": f"file:///{package.path}"}
        for key in ("extracted_package_dir", "package_tarball_full_path", "link"):
            metadata.pop(key, None)
        path.write_text(json.dumps(metadata, indent=1, sort_keys=True))


def measure_folder(folder: Path) -> int:
    """Return the total size of the files in a folder, which may be changing."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


async def install_packages(
    packages: list[ListedPackage], folder: Path, prefix: Path, cache: Path
) -> None:
    """Install packages beside those that earlier layers have put in the prefix."""
    records = [await make_record(package, folder) for package in packages]
    # rattler removes any package that it is not given. It also needs Python's record, to place the
    # files of noarch packages.
    records += map(rattler.PrefixRecord.from_path, sorted(prefix.glob("conda-meta/*.json")))
    installing = rattler.install(
        records,
        prefix,
        cache_dir=cache,
        execute_link_scripts=False,
        show_progress=False,
        client=rattler.Client.default_client(int(os.environ.get("UV_HTTP_RETRIES", 3))),
    )
    if any(not record.url.startswith("file:") for record in records):
        await run_unless_stalled(installing, [cache, prefix])
    else:
        await installing


async def run_unless_stalled(work: Awaitable[None], folders: list[Path]) -> None:
    """Wait for work, and raise if the folders stop growing.

    rattler's own timeout covers a whole download, which may be gigabytes on a slow connection.
    """
    timeout = int(os.environ.get("UV_HTTP_TIMEOUT", 120))
    task = asyncio.ensure_future(work)
    previous_size = 0
    while True:
        finished, _ = await asyncio.wait([task], timeout=timeout)
        if finished:
            break
        size = sum(map(measure_folder, folders))
        if size == previous_size:
            raise TimeoutError(f"nothing has arrived for {timeout} s")
        previous_size = size
    task.result()


def main() -> int:
    listing, prefix = map(Path, sys.argv[1:])
    lines = [line for line in listing.read_text().splitlines() if line and line[0] != "#"]
    packages = [ListedPackage(*line.split()) for line in lines]
    print(f"Installing {len(packages)} conda packages", flush=True)
    try:
        # After one package fails, others are still being unpacked. That must not hide the error.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            asyncio.run(install_packages(packages, listing.parent, prefix, Path(cache)))
    except Exception as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    remove_origin_metadata(packages, prefix)
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
