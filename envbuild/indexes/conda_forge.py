"""Solving and installing conda-forge packages on this machine.

rattler runs in a child process: it reads its proxy and its authorities from the environment, and
its memory and threads end with it.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from envbuild.indexes.cache_recovery import run_with_cache_recovery
from envbuild.indexes.download_errors import make_download_error
from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.process import capture, last_line, streamed
from envbuild.util.resources import data_path

Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Size = Annotated[int, Meta(ge=0)]
_FILE = r"^[a-z0-9_][a-z0-9._-]*-[A-Za-z0-9._+!]+-[A-Za-z0-9._+]+\.(conda|tar\.bz2)\Z"
_NO_SOLUTION = 4
_HINT = "Check the network, or name a mirror of conda-forge in ~/.condarc (channel_alias)."


class CondaPackage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[a-z0-9_][a-z0-9._-]*\Z")]
    version: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._+!]+\Z")]
    subdir: Literal["linux-64", "linux-aarch64", "noarch", "osx-64", "osx-arm64"]
    file: Annotated[str, Meta(pattern=_FILE, max_length=250)]
    sha256: Sha256
    size: Size


def solve_conda_packages(
    specs: Sequence[str], sources: Sources, *, glibc: str | None = None
) -> tuple[CondaPackage, ...]:
    """The packages for these specs: for an image with this glibc, or else for this machine."""
    script = Path(__file__).with_name("rattler_process.py")
    command, env = [sys.executable, "-P", str(script)], make_installer_environment(sources)
    result = run_with_cache_recovery(
        "conda", lambda cache: capture([*command, cache, glibc or "", *specs], env)
    )
    reason = sources.redact(last_line(result.stderr))
    if result.returncode == _NO_SOLUTION:
        raise BadInputError(f"conda-forge does not offer {' and '.join(specs)}: {reason}")
    if result.returncode < 0:
        raise UnavailableError(
            f"Solving the conda packages was ended by signal {-result.returncode}.",
            "The memory or the disk may be full. Free some, and run the same command.",
        )
    if result.returncode != 0:
        raise make_download_error("Cannot reach conda-forge", reason, _HINT)
    return msgspec.json.decode(result.stdout, type=tuple[CondaPackage, ...])


def format_package_list(packages: Iterable[CondaPackage]) -> str:
    """The packages as the installer reads them, which is also how ``sha256sum`` writes."""
    return "".join(f"{package.sha256}  {package.subdir}/{package.file}\n" for package in packages)


def conda_package_url(package: CondaPackage, sources: Sources) -> str:
    """Where the user's mirror, or else rattler's default, has a package."""
    from rattler import Channel

    root = sources.conda_channel or Channel("conda-forge").base_url
    return f"{root.rstrip('/')}/{package.subdir}/{package.file}"


def install_conda_packages(
    packages: Sequence[CondaPackage], prefix: Path, sources: Sources
) -> None:
    """Install exactly these packages, with the same script that does it inside a build."""
    script = data_path("templates") / "installers" / "conda.py"
    with home.scratch() as folder:
        wanted = folder / "conda.txt"
        wanted.write_text(format_package_list(packages))
        env = make_installer_environment(sources) | {"TMPDIR": str(folder)}
        # One that outlived a killed envbuild would write into the next one's prefix.
        with streamed([sys.executable, "-P", script, wanted, prefix], env) as process:
            output = process.communicate()[0]
    if process.returncode != 0:
        reason = sources.redact(last_line(output)).removeprefix("error: ")
        raise make_download_error("Cannot install from conda-forge", reason, _HINT)


solve = solve_conda_packages  # ALIAS
install = install_conda_packages  # ALIAS
package_url = conda_package_url  # ALIAS
listing = format_package_list  # ALIAS
