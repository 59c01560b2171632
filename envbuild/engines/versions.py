"""The oldest releases of Docker and Podman that can build envbuild's Dockerfile."""

import re

from envbuild.util.errors import UnavailableError

# Both need RUN --mount with the types bind, cache, secret and tmpfs, and the option "sharing".
_OLDEST = {"Docker": (20, 10), "Podman": (4, 1)}


class EngineTooOldError(UnavailableError):
    """An engine is installed, but cannot build envbuild's images."""


def parse_release(text: str) -> tuple[int, int] | None:
    """Return the major and minor numbers of the first version in a text, if it has one."""
    match = re.search(r"([0-9]+)\.([0-9]+)", text)
    return (int(match[1]), int(match[2])) if match else None


def require_recent_engine(product: str, version_text: str) -> None:
    """Raise ``EngineTooOldError`` if a version of ``Docker`` or ``Podman`` is too old."""
    release = parse_release(version_text)
    oldest = _OLDEST[product]
    if release and release < oldest:
        raise EngineTooOldError(
            f"{product} {release[0]}.{release[1]} is too old: "
            f"envbuild needs {oldest[0]}.{oldest[1]} or later.",
            "Upgrade it, or use --engine embedded.",
        )
