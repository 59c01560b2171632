"""Install exactly the conda packages that a file lists: conda.py LIST PREFIX

Each line of LIST is a sha256 and a path within conda-forge. CONDA_CHANNEL names a mirror.
A package that lies beside LIST, in the folder "local" there, or in /opt/envbuild-downloads is not
downloaded. A layer's packages always do: only the installers' own are downloaded here.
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


def record(line: str, folder: Path) -> rattler.RepoDataRecord:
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


def forget_sources(prefix: Path) -> None:
    """The prefix's records name the mirror, with its credentials, and the time."""
    (prefix / "conda-meta" / "history").write_text("")
    for path in prefix.glob("conda-meta/*.json"):
        meta = json.loads(path.read_text())
        meta |= {"channel": "conda-forge", "url": f"file:///{meta['subdir']}/{meta['fn']}"}
        for key in ("extracted_package_dir", "package_tarball_full_path", "link"):
            meta.pop(key, None)
        path.write_text(json.dumps(meta, indent=1, sort_keys=True))


async def unless_stalled(work: Awaitable[None], folders: list[Path]) -> None:
    """rattler's own time limit is for a whole download, which can be gigabytes on a slow line."""
    patience = int(os.environ.get("UV_HTTP_TIMEOUT", 120))
    task, before = asyncio.ensure_future(work), 0
    while not (await asyncio.wait([task], timeout=patience))[0]:
        size = 0
        for folder in folders:
            for parent, _, names in os.walk(folder):
                for name in names:
                    with suppress(OSError):
                        size += os.lstat(os.path.join(parent, name)).st_size
        if size == before:
            raise TimeoutError(f"nothing has arrived for {patience} s")
        before = size
    task.result()


def main() -> int:
    listing, prefix = map(Path, sys.argv[1:])
    lines = [line for line in listing.read_text().splitlines() if line and line[0] != "#"]
    print(f"Installing {len(lines)} conda packages", flush=True)
    try:
        # After one package fails the others are still being unpacked, and that must not hide why.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            installing = rattler.install(
                [record(line, listing.parent) for line in lines],
                prefix,
                cache_dir=Path(cache),
                show_progress=False,
                client=rattler.Client.default_client(int(os.environ.get("UV_HTTP_RETRIES", 3))),
            )
            asyncio.run(unless_stalled(installing, [Path(cache), prefix]))
    except Exception as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    forget_sources(prefix)
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
