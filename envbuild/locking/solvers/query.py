"""What a solver is asked, and what it answers."""

from functools import cache
from typing import NamedTuple

from packaging import tags

from envbuild.matrix.versions import version
from envbuild.util.errors import BadInputError, UnavailableError


class Query(NamedTuple):
    requirements: list[str]
    constraints: list[str]
    python: str
    variant: str | None = None
    """Adds the vendor's index for that variant."""
    excluded: tuple[str, ...] = ()
    """Packages to leave out, whichever other package asks for them."""
    undated: tuple[str, ...] = ()
    """Packages that ``--as-of`` does not hold back."""
    overrides: tuple[str, ...] = ()
    """Each stands in for every requirement of its package."""
    wheels_only: tuple[str, ...] = ()
    """Packages whose sdists are ignored."""


class Found(NamedTuple):
    """The file that was chosen for one package."""

    version: str
    file: str
    url: str
    sha256: str | None
    size: int | None

    @property
    def is_source(self) -> bool:
        return not self.file.endswith(".whl")


class ConflictError(BadInputError):
    """The requirements cannot all hold."""


class NoWheelError(ConflictError):
    """The requirements might hold if some package had a wheel for this Python."""


class IndexUnreachableError(UnavailableError):
    """An index did not answer."""


def abi_of(python: str) -> str:
    """The usual build's ABI tag, as conda-forge's Python has it."""
    suffix = "mu" if python == "2.7" else "m" if version(python).release < (3, 8) else ""
    return "cp" + python.replace(".", "") + suffix


@cache
def tag_order(python: str, glibc_minor: int) -> dict[tags.Tag, int]:
    """The wheel tags that an image can install. The higher the number, the better."""
    legacy = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
    platforms = [
        f"{name}_x86_64"
        for minor in range(glibc_minor, 4, -1)
        for name in (f"manylinux_2_{minor}", legacy.get(minor))
        if name
    ] + ["linux_x86_64"]
    release = version(python).release
    ordered = [
        *tags.cpython_tags(release, [abi_of(python)], platforms),
        *tags.compatible_tags(release, "cp" + python.replace(".", ""), platforms),
    ]
    return {tag: -place for place, tag in reversed(list(enumerate(ordered)))}
