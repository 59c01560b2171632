"""List and rank the wheel tags that an image can install."""

from functools import cache

from packaging import tags

from envbuild.matrix.versions import parse_version
from envbuild.model.platform import Platform

# Before PEP 600, manylinux tags had these names for glibc 2.17, 2.12 and 2.5.
_OLD_MANYLINUX_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def python_abi_tag(python: str) -> str:
    """Return the ABI tag of conda-forge's default build of a Python series, such as ``cp37m``."""
    tag = "cp" + python.replace(".", "")
    if python == "2.7":
        return f"{tag}mu"
    if parse_version(python).release < (3, 8):
        return f"{tag}m"
    return tag


@cache
def rank_wheel_tags(python: str, glibc_minor: int, platform: Platform) -> dict[tags.Tag, int]:
    """Return the rank of each tag that an image can install. Installers prefer a higher rank.

    ``glibc_minor`` is the second part of the image's glibc version, such as 36 for glibc 2.36.
    """
    systems = []
    for minor in range(glibc_minor, min(_OLD_MANYLINUX_NAMES) - 1, -1):
        systems.append(f"manylinux_2_{minor}")
        if minor in _OLD_MANYLINUX_NAMES:
            systems.append(_OLD_MANYLINUX_NAMES[minor])
    platform_tags = [f"{system}_{platform.machine}" for system in (*systems, "linux")]
    release = parse_version(python).release
    best_first = [
        *tags.cpython_tags(release, [python_abi_tag(python)], platform_tags),
        *tags.compatible_tags(release, "cp" + python.replace(".", ""), platform_tags),
    ]
    ranks: dict[tags.Tag, int] = {}
    for position, tag in enumerate(best_first):
        ranks.setdefault(tag, -position)
    return ranks
