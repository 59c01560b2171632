"""Install exactly the conda packages that a file lists: conda.py LIST PREFIX

Each line of LIST is a sha256 and a path within conda-forge. CONDA_CHANNEL names a mirror.
A package is not downloaded if it is next to LIST, in the folder "local" there, or in
/opt/envbuild-downloads. In a build, only the installers' own packages are ever downloaded here.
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

import rattler


def make_record(line: str, folder: Path) -> rattler.RepoDataRecord:
    """Return rattler's record for a line of the list, with a local file's URL if there is one."""
    sha256, path = line.split()
    subdir, file = path.split("/")
    name, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
    channel = rattler.Channel(os.environ.get("CONDA_CHANNEL") or "conda-forge").base_url
    url = f"{channel.rstrip('/')}/{path}"
    for local in (folder / file, folder / "local" / file, Path("/opt/envbuild-downloads", file)):
        if local.is_file():
            with local.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != sha256:
                    raise ValueError(f"hash mismatch for {file}")
            url = local.absolute().as_uri()
    package = rattler.PackageRecord(
        name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
    )
    return rattler.RepoDataRecord(package, file, url, channel)


def remove_origin_metadata(prefix: Path) -> None:
    """Remove the mirror's URL, its login and the time from the records in a prefix."""
    (prefix / "conda-meta" / "history").write_text("")
    for path in prefix.glob("conda-meta/*.json"):
        metadata = json.loads(path.read_text())
        metadata |= {
            "channel": "conda-forge",
            "url": f"file:///{metadata['subdir']}/{metadata['fn']}",
        }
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
    print(f"Installing {len(lines)} conda packages", flush=True)
    try:
        # After one package fails, others are still being unpacked. That must not hide the error.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            installing = rattler.install(
                [make_record(line, listing.parent) for line in lines],
                prefix,
                cache_dir=Path(cache),
                show_progress=False,
                client=rattler.Client.default_client(int(os.environ.get("UV_HTTP_RETRIES", 3))),
            )
            asyncio.run(run_unless_stalled(installing, [Path(cache), prefix]))
    except Exception as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    remove_origin_metadata(prefix)
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
