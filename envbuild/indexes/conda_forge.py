"""Solve and install conda-forge packages on this machine, with the conda library rattler.

rattler runs in a child process, for two reasons: it takes its proxy and CA certificates from
environment variables, and its memory and threads are freed when the process ends.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from subprocess import CompletedProcess

import msgspec

from envbuild.indexes.cache_recovery import run_with_cache_recovery
from envbuild.indexes.download_errors import make_download_error, reports_no_solution
from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.model.conda_package import CondaPackage
from envbuild.model.platform import DEFAULT_PLATFORM
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.process import last_line, run_captured, run_streaming
from envbuild.util.resources import data_path
from envbuild.util.scratch_folders import scratch_folder

_NETWORK_HINT = "Check the network, or name a mirror of conda-forge in ~/.condarc (channel_alias)."


def solve_conda_packages(
    specs: Sequence[str], sources: Sources, *, glibc: str | None = None
) -> tuple[CondaPackage, ...]:
    """Solve conda specs such as ``python 3.12.*``, and return the packages with dependencies.

    If ``glibc`` is given, solve for an image with that glibc version. Otherwise, solve for this
    machine.
    """
    script = Path(__file__).with_name("rattler_process.py")
    image = [DEFAULT_PLATFORM.conda_subdir, glibc] if glibc else ["", ""]
    env = make_installer_environment(sources)

    def run_rattler(cache: Path) -> CompletedProcess[str]:
        # -P keeps the script's folder off the import path, where http.py would hide Python's own.
        return run_captured([sys.executable, "-P", script, cache, *image, *specs], env)

    result = run_with_cache_recovery("conda", run_rattler)
    if result.returncode == 0:
        return msgspec.json.decode(result.stdout, type=tuple[CondaPackage, ...])
    if result.returncode < 0:
        raise UnavailableError(
            f"Solving the conda packages was ended by signal {-result.returncode}.",
            "The memory or the disk may be full. Free some, and run the same command.",
        )
    reason = sources.redact(last_line(result.stderr))
    if reports_no_solution(reason):
        raise BadInputError(f"conda-forge does not offer {' and '.join(specs)}: {reason}")
    raise make_download_error("Cannot reach conda-forge", reason, _NETWORK_HINT)


def format_package_list(packages: Iterable[CondaPackage]) -> str:
    """Format the packages for the conda installer script, as ``HASH  SUBDIR/FILE`` lines."""
    return "".join(f"{package.sha256}  {package.subdir}/{package.file}\n" for package in packages)


def conda_package_url(package: CondaPackage, sources: Sources) -> str:
    """Return a package's URL on the user's mirror, or else on rattler's default server."""
    # Imported here, because rattler is slow to load.
    from rattler import Channel

    channel_url = sources.conda_channel or Channel("conda-forge").base_url
    return f"{channel_url.rstrip('/')}/{package.subdir}/{package.file}"


def install_conda_packages(
    packages: Sequence[CondaPackage], prefix: Path, sources: Sources
) -> None:
    """Install exactly these packages into ``prefix``, with the script that an image build uses."""
    script = data_path("templates") / "installers" / "conda.py"
    with scratch_folder() as scratch:
        package_list = scratch / "conda.txt"
        package_list.write_text(format_package_list(packages))
        env = make_installer_environment(sources) | {"TMPDIR": str(scratch)}
        # The installer is stopped even if envbuild is killed. Otherwise it would go on writing
        # into a prefix that the next run uses.
        with run_streaming([sys.executable, "-P", script, package_list, prefix], env) as process:
            output, _ = process.communicate()
    if process.returncode != 0:
        reason = sources.redact(last_line(output)).removeprefix("error: ")
        raise make_download_error("Cannot install from conda-forge", reason, _NETWORK_HINT)
