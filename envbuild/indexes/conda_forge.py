"""Solve and install conda-forge packages, and say where a locked conda package comes from."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from envbuild.indexes.conda_solver import MIRROR_HINT, CondaConflictError, CondaQuery, CondaSolver
from envbuild.indexes.download_errors import make_download_error
from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.model.conda_package import CONDA_FORGE, CondaPackage
from envbuild.util.errors import BadInputError
from envbuild.util.process import last_line, run_streaming
from envbuild.util.resources import data_path
from envbuild.util.scratch_folders import scratch_folder


def solve_conda_packages(
    specs: Sequence[str], solver: CondaSolver, preferred: Sequence[CondaPackage] = ()
) -> tuple[CondaPackage, ...]:
    """Solve conda specs such as ``python 3.12.*``, and return the packages with dependencies.

    The ``preferred`` packages are kept if they satisfy the specs.
    """
    try:
        records = solver.solve(CondaQuery(specs, preferred=preferred))
    except CondaConflictError as error:
        reason = " ".join(error.message.split())
        where = f" for {solver.subdir}" if solver.subdir else ""
        message = f"conda-forge does not offer {' and '.join(specs)}{where}: {reason}"
        raise BadInputError(message) from error
    return tuple(record.as_package() for record in records)


def format_package_list(packages: Iterable[CondaPackage]) -> str:
    """Format the packages for the conda installer script, as ``HASH  SUBDIR/FILE`` lines.

    A line ends with the channel's name, unless that is conda-forge.
    """
    lines = []
    for package in packages:
        channel = "" if package.channel == CONDA_FORGE else f"  {package.channel}"
        lines.append(f"{package.sha256}  {package.subdir}/{package.file}{channel}\n")
    return "".join(lines)


def conda_package_url(package: CondaPackage, sources: Sources) -> str:
    """Return a package's URL, on the server that the user's settings give for its channel."""
    return f"{sources.conda_channel_url(package.channel)}/{package.subdir}/{package.file}"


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
        raise make_download_error("Cannot install from conda-forge", reason, MIRROR_HINT)
