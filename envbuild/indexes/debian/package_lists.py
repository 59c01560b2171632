"""Download the package indexes of Debian's main and security archives."""

import lzma
from typing import NamedTuple

from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.debian.release import (
    SECURITY_SUITE,
    SUITE,
    Release,
    choose_mirror_hint,
    fetch_release,
)
from envbuild.indexes.http import HashMismatchError, HttpClient
from envbuild.model.debian_file import SNAPSHOT_FORMAT
from envbuild.util.errors import UnavailableError


class PackageList(NamedTuple):
    """One suite's ``Packages`` file on a mirror, not yet downloaded."""

    mirror: str
    release: Release
    architecture: str

    @property
    def sha256(self) -> str:
        """The hash of the compressed file, which Debian has signed."""
        return self.release.indexes[self.architecture].sha256

    @property
    def snapshot(self) -> str:
        """The date on which Debian published the list."""
        return self.release.date.strftime(SNAPSHOT_FORMAT)

    def read(self, http: HttpClient) -> str:
        """Return the list's text, from the cache or the mirror."""
        index = self.release.indexes[self.architecture]
        by_name = f"{self.mirror}/dists/{self.release.suite}/{index.path}"
        # The file under this name stays the same while the mirror is updated. Not all mirrors
        # have it.
        by_hash = f"{by_name.rpartition('/')[0]}/by-hash/SHA256/{index.sha256}"
        for url in (by_hash, by_name):
            try:
                path = http.download(url, "Packages.xz", index.sha256, index.size)
                # The fields that matter are ASCII. As UTF-8, the text takes four times the memory.
                return lzma.decompress(path.read_bytes()).decode("latin-1")
            except UnavailableError as error:
                failure = UnavailableError(error.message, choose_mirror_hint(error))
            except HashMismatchError:
                failure = UnavailableError(
                    f"The mirror's list of {self.release.suite} is not the one that Debian signed.",
                    "The mirror may be in the middle of an update. Try again in ten minutes.",
                )
        raise failure


def find_package_lists(
    mirror: DebianMirror, architecture: str, http: HttpClient
) -> list[PackageList]:
    """Return the list of the main archive, and that of the security archive if there is one."""
    suites = [(mirror.main, SUITE), (mirror.security, SECURITY_SUITE)]
    return [
        PackageList(url, fetch_release(url, suite, http), architecture)
        for url, suite in suites
        if url
    ]
