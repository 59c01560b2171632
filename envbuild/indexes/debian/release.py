"""Fetch a suite's ``InRelease`` file from a mirror, and check that Debian signed it.

The keys in ``templates/bootstrap/debian-keys.asc`` are the root of trust. A signed release has the
hash of the package index, and the index has the hash of each package.
"""

import hashlib
import re
import time
from datetime import UTC, datetime
from email.parser import HeaderParser
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from envbuild.indexes import urls
from envbuild.indexes.http import HttpClient
from envbuild.util.errors import UnavailableError
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir
from envbuild.util.resources import data_path

SUITE = "bookworm"
SECURITY_SUITE = f"{SUITE}-security"
MIRROR_HINT = "Check the network and apt's sources, or name a Debian mirror in ENVBUILD_APT_MIRROR."
_KEYRING = data_path("templates") / "bootstrap/debian-keys.asc"
_FRESH_SECONDS = 600
_MAX_RELEASE_BYTES = 4 * 2**20


class IndexFile(NamedTuple):
    """A suite's list of packages for one architecture."""

    path: str
    """Its path under ``dists/SUITE``."""
    sha256: str
    size: int


class Release(NamedTuple):
    """What Debian has signed about one suite, such as ``bookworm``."""

    suite: str
    date: datetime
    valid_until: datetime | None
    indexes: dict[str, IndexFile]
    """The index of the component ``main``, by architecture."""

    @property
    def has_expired(self) -> bool:
        """Whether the release is too old to use, since it may hide security updates."""
        return self.valid_until is not None and self.valid_until < datetime.now(UTC)


def fetch_release(mirror: str, suite: str, http: HttpClient) -> Release:
    """Return a mirror's verified release of a suite.

    A cached copy is used for ten minutes, and after that only if the mirror cannot be reached.
    """
    url = f"{mirror}/dists/{suite}/InRelease"
    path = cache_dir("apt") / f"release-{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"
    cached = _read_cached_release(path)
    if cached and 0 <= time.time() - path.stat().st_mtime < _FRESH_SECONDS:
        return cached
    try:
        with http.get(url) as response:
            is_missing = response.status_code == 404
            signed = b"" if is_missing else http.read_body(response, _MAX_RELEASE_BYTES)
    except UnavailableError as error:
        if cached:
            return cached
        raise UnavailableError(error.message, choose_mirror_hint(error)) from error
    shown_mirror = urls.without_credentials(mirror)
    if is_missing:
        raise UnavailableError(f"{shown_mirror} does not have Debian's {suite}.", MIRROR_HINT)
    release = _parse_release(_verify_signature(signed, shown_mirror))
    if release.suite != suite:
        message = f"{shown_mirror} gives Debian's {release.suite} in place of {suite}."
        raise UnavailableError(message, MIRROR_HINT)
    if release.has_expired:
        raise UnavailableError(
            f"The index of {suite} on {shown_mirror} expired on {release.valid_until:%Y-%m-%d}.",
            "Check this machine's clock, or name a mirror that is up to date in "
            "ENVBUILD_APT_MIRROR.",
        )
    write_atomic(path, msgspec.json.encode(release))
    return release


def choose_mirror_hint(error: UnavailableError) -> str:
    """Return a download error's hint, unless it is the one for Python indexes."""
    return error.hint if error.hint and "--index-url" not in error.hint else MIRROR_HINT


def _read_cached_release(path: Path) -> Release | None:
    try:
        release = msgspec.json.decode(path.read_bytes(), type=Release)
    except (OSError, msgspec.MsgspecError):
        return None
    return None if release.has_expired else release


def _verify_signature(signed: bytes, mirror: str) -> str:
    """Return the text that one of Debian's keys has signed, and nothing that surrounds it."""
    # Imported late, since a cached release needs no check.
    import pysequoia

    keys = pysequoia.Cert.split_file(str(_KEYRING))
    try:
        verified = pysequoia.verify(signed, store=lambda key_ids: keys)
    except RuntimeError as error:
        message = f"The package index on {mirror} is not signed by Debian."
        raise UnavailableError(message, MIRROR_HINT) from error
    return (verified.bytes or b"").decode()


def _parse_release(text: str) -> Release:
    fields = HeaderParser().parsestr(text)
    indexes = {}
    pattern = r"(\w{64}) +([0-9]+) (main/binary-(\w+)/Packages\.xz)"
    for sha256, size, path, architecture in re.findall(pattern, fields["SHA256"]):
        indexes[architecture] = IndexFile(path, sha256, int(size))
    valid_until = fields["Valid-Until"]
    return Release(
        suite=fields["Codename"],
        date=parsedate_to_datetime(fields["Date"]),
        valid_until=parsedate_to_datetime(valid_until) if valid_until else None,
        indexes=indexes,
    )
