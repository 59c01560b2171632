"""Collect the locked Debian packages that this image lacks: download_debs.py LISTING FOLDER

Each is taken from next to LISTING, from the mirror or from a snapshot archive, and its hash is
checked. The mirror is the one in the secret, or else the one in this image's apt sources.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from download import (
    THREADS,
    Downloader,
    DownloadError,
    FileNotOfferedError,
    ListedFile,
    with_retries,
)


class ListedPackage(NamedTuple):
    """One line of the listing."""

    name: str
    version: str
    sha256: str
    archive: str
    """Either "debian" or "debian-security"."""
    path: str
    snapshot_dates: str
    """The dates under which a snapshot archive may have the file, joined by commas."""

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]


def find_archives() -> dict[str, str | None]:
    """Return the URLs of "debian", "debian-security" and "snapshot", where they are known."""
    archives = {
        "debian": os.environ.get("APT_MIRROR"),
        "debian-security": os.environ.get("APT_SECURITY_MIRROR"),
        "snapshot": os.environ.get("APT_SNAPSHOT"),
    }
    if archives["debian"]:
        return archives
    command = ["apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(REPO_URI)"]
    urls = dict(line.split() for line in subprocess.check_output(command, text=True).splitlines())
    # Debian's own image names, in a comment, the snapshot that it was built from.
    sources = "".join(path.read_text() for path in Path("/etc/apt").glob("*.d/debian.sources"))
    snapshot = re.search(r"(?m)^# (http\S+)/debian/[0-9]{8}T", sources)
    return {
        "debian": urls.get("bookworm"),
        "debian-security": archives["debian-security"] or urls.get("bookworm-security"),
        "snapshot": archives["snapshot"] or (snapshot[1] if snapshot else None),
    }


def list_urls(package: ListedPackage, archives: dict[str, str | None]) -> list[str]:
    """Return the URLs that may have a package, in the order in which to try them."""
    roots = [archives[package.archive]]
    if archives["snapshot"]:
        for date in package.snapshot_dates.split(","):
            roots.append(f"{archives['snapshot']}/{package.archive}/{date}")
    return [f"{root.rstrip('/')}/{quote(package.path)}" for root in roots if root]


def collect(package: ListedPackage, local: Path, urls: list[str], downloader: Downloader) -> None:
    """Put a package into the downloader's folder. ``local`` is where the context may have it."""
    if local.is_file() and hashlib.sha256(local.read_bytes()).hexdigest() == package.sha256:
        shutil.copyfile(local, downloader.folder / package.file)
        return
    listed = ListedFile(package.name, package.file, package.sha256, None)
    for url in urls:
        try:
            with_retries(downloader.save_file, listed, url, url)
        except FileNotOfferedError as error:
            if str(error).startswith("Hash mismatch"):
                raise
            continue
        print(f"Downloaded {package.name}", flush=True)
        return
    raise DownloadError(
        f"The Debian mirror no longer has {package.name} {package.version}. "
        "`envbuild lock --upgrade` moves to the current version."
    )


def main() -> None:
    listing, folder = Path(sys.argv[1]), Path(sys.argv[2])
    folder.mkdir(parents=True)
    command = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package} ${Version}\n"]
    states = subprocess.check_output(command, text=True).splitlines()
    archives = find_archives()
    downloader = Downloader(folder, None)
    pool = ThreadPoolExecutor(THREADS)
    jobs = []
    for line in listing.read_text().splitlines():
        package = ListedPackage(*line.split())
        if f"installed {package.name} {package.version}" not in states:
            local = listing.parent / package.file
            urls = list_urls(package, archives)
            jobs.append(pool.submit(collect, package, local, urls, downloader))
    for job in as_completed(jobs):
        job.result()


if __name__ == "__main__":
    try:
        main()
    except (DownloadError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        # An ordinary exit would wait for the other downloads.
        os._exit(1)
