"""Driver numbers, Linux's and Windows', and which CUDA they run."""

import re
from functools import cache
from typing import Literal

from envbuild.matrix.schema import DriverBranch
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import series, version
from envbuild.util.errors import BadInputError, quoted

# Also as distributions name their packages: nvidia-driver-535-server, 535.104.05-0ubuntu1.
_DRIVER = re.compile(
    r"(?:[rv]|nvidia-(?:driver-)?)?([1-9][0-9]{2}(?:\.[0-9]{1,3}){0,2})(?:\.[x*]+)?"
    r"(?:-server|-open|-[0-9]{1,2}(?:[a-z.~+][a-z0-9.~+]*)?)*"
)


def parse_driver(text: str) -> str:
    """A driver version as typed: ``535``, ``R535``, ``535.104.05`` or Windows' ``536.25``."""
    cleaned = text.strip().lower()
    # Windows' Device Manager shows 31.0.15.3625 for 536.25: the last five digits count.
    if device_manager := re.fullmatch(r"[0-9]{2}\.[0-9]+\.1([0-9])\.([0-9]{1,4})", cleaned):
        digits = device_manager[1] + device_manager[2].zfill(4)
        cleaned = f"{digits[:3]}.{digits[3:]}"
    found = _DRIVER.fullmatch(cleaned)
    if found:
        return found[1]
    hint = "Write it as nvidia-smi prints it, like 535 or 535.104.05."
    if branch := next((row for row in GLOBAL.drivers if row.max_cuda == cleaned), None):
        hint = f"{cleaned} is a CUDA version. The driver that reports it is {branch.branch}."
    raise BadInputError(f"{quoted(text)} is not a driver version.", hint)


@cache
def branch_of(driver: str) -> DriverBranch | None:
    """The driver's branch. Windows counts upwards within one, so 536.25 belongs to 535."""
    major = version(driver).major
    return next((row for row in reversed(GLOBAL.drivers) if row.branch <= major), None)


@cache
def support(driver: str, cuda: str) -> Literal["full", "minor", "none"]:
    """How well a driver runs a CUDA series: fully, by minor-version compatibility, or not."""
    toolkit = GLOBAL.toolkits[cuda]
    if _reaches(driver, toolkit.linux, toolkit.windows):
        return "full"
    if toolkit.floor_linux and _reaches(driver, toolkit.floor_linux, toolkit.floor_windows):
        return "minor"
    return "none"


def oldest_driver(cuda: str) -> str:
    """The oldest Linux driver that runs a CUDA series at all."""
    toolkit = GLOBAL.toolkits[cuda]
    return min(toolkit.floor_linux or toolkit.linux, toolkit.linux, key=version)


def known_series(cuda: str | None) -> str | None:
    """The series itself, or else the newest known one before it of the same major release."""
    wanted = version(series(cuda or "0"))
    older = (c for c in reversed(GLOBAL.toolkits) if version(c) <= wanted)
    return next((c for c in older if version(c).major == wanted.major), None)


def series_for_ptx(language: str) -> str:
    """The first CUDA series whose driver compiles this version of PTX, or else the newest."""
    rows = list(GLOBAL.toolkits.values())
    able = (row for row in rows if row.ptx and version(row.ptx) >= version(language))
    return next(able, rows[-1]).cuda


def _reaches(driver: str, linux: str, windows: str | None) -> bool:
    have = version(driver)
    if len(have.release) == 1:
        # Only the branch is known: assume its last release, as distributions ship it.
        return have.major >= version(linux).major
    if len(have.release) > 2:
        return have >= version(linux)
    # Two numbers are a Windows driver, or a Linux one with its third number left off.
    if windows and have >= version(windows):
        return True
    could_be_linux = not windows or any(row.branch == have.major for row in GLOBAL.drivers)
    return could_be_linux and have >= version(series(linux))
