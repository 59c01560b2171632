"""Read what conda installed in an environment, and find its CUDA libraries on conda-forge."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.settings import Sources
from envbuild.locking.conda_packages import solve_without_dependencies
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import version_series
from envbuild.model.conda_package import CondaPackage
from envbuild.model.image_system import ImageSystem
from envbuild.util.errors import BadInputError

TOOLKIT_PACKAGES = ("cudatoolkit", "cudnn", "nccl")
"""The conda packages that an image can take from conda-forge to provide CUDA."""
_METADATA_FOLDER = re.compile(r"site-packages/([^/]+\.(?:dist-info|egg-info|egg))(?:/|$)")
# Python and its runtime. After an update, some of these may remain with nothing depending on them.
_PYTHON_RUNTIME = re.compile(r"_|python([-_]|$)|cpython$|lib(gcc|gomp|stdcxx)|ca-certificates$")


class CondaRecord(msgspec.Struct, frozen=True):
    """One installed package, as its file in ``conda-meta`` describes it."""

    name: str
    version: str
    build: str = ""
    depends: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


class CondaEnvironment:
    """The conda packages that are installed in an environment's folder, ``prefix``.

    There are none if ``prefix`` is None or is not a conda environment.
    """

    def __init__(self, prefix: Path | None, matrix: Matrix) -> None:
        self._matrix = matrix
        self._records: dict[str, CondaRecord] = {}
        if prefix is None:
            return
        for path in sorted(prefix.glob("conda-meta/*.json")):
            with suppress(OSError, msgspec.MsgspecError):
                record = msgspec.json.decode(path.read_bytes(), type=CondaRecord)
                # The name and the version go into specs and messages, so they must be plain.
                if re.fullmatch(r"[\w.-]+ [\w.+!]+", f"{record.name} {record.version}"):
                    self._records[record.name] = record

    @cached_property
    def by_metadata_folder(self) -> dict[str, CondaRecord]:
        """The conda package that installed each ``.dist-info`` or ``.egg-info``, by folder name."""
        records = {}
        for record in self._records.values():
            for file in record.files:
                match = _METADATA_FOLDER.search(file.replace("\\", "/"))
                if match:
                    records[match[1]] = record
        return records

    @cached_property
    def cuda(self) -> str | None:
        """The series of the CUDA that conda installed, if any."""
        for name in self._matrix.cuda_names:
            record = self._records.get(name)
            if record and re.match(r"[0-9]+\.[0-9]+", record.version):
                return version_series(record.version)
        return None

    def find_left_out(self, in_image: Collection[str]) -> list[CondaRecord]:
        """Return the installed conda packages that will be missing from the image.

        ``in_image`` names the conda packages that the image gets. Python, the Python packages, and
        the dependencies of all of these do not count as missing either.

        To keep the list short, a missing package is not listed if another missing package depends
        on it.
        """
        roots = {*in_image, *filter(_PYTHON_RUNTIME.match, self._records)}
        roots |= {record.name for record in self.by_metadata_folder.values()}
        covered = self._with_dependencies(roots)
        # A missing toolkit package is reported even if it is a dependency: no wheel replaces it.
        covered -= set(TOOLKIT_PACKAGES) - set(in_image)
        remaining = self._records.keys() - covered
        top_level = set(remaining)
        for name in remaining:
            top_level -= self._direct_dependencies(name)

        left_out = []
        for name in sorted(top_level):
            # A metapackage that brings no files is no loss.
            missing = self._with_dependencies([name]) & remaining
            if any(self._records[each].files for each in missing):
                left_out.append(self._records[name])
        return left_out

    def solve_toolkit(
        self, sources: Sources, system: ImageSystem
    ) -> tuple[tuple[CondaPackage, ...], list[str]]:
        """Find the installed cudatoolkit, cuDNN and NCCL on conda-forge.

        Return the packages, and a note for each package whose version differs from the installed
        version.
        """
        packages: list[CondaPackage] = []
        notes = []
        for name in TOOLKIT_PACKAGES:
            record = self._records.get(name)
            if record is None:
                continue
            # cuDNN and NCCL are taken only together with cudatoolkit, and must be built for it.
            if name != "cudatoolkit" and not packages:
                break
            same_cuda = [f"cudatoolkit {self.cuda}.*"] if packages else []
            package = _solve_nearest(record, same_cuda, sources, system)
            if package is None:
                continue
            packages.append(package)
            if not f"{package.version}.".startswith(f"{record.version}."):
                notes.append(
                    f"conda-forge has no {name} {record.version}, so the image has "
                    f"{package.version}."
                )
        return tuple(packages), notes

    def _direct_dependencies(self, name: str) -> set[str]:
        names = {re.split(r"[\s<>=!\[]", spec)[0] for spec in self._records[name].depends}
        return names & self._records.keys()

    def _with_dependencies(self, names: Iterable[str]) -> set[str]:
        """Return the installed packages among ``names``, with their dependencies at any depth."""
        visited: set[str] = set()
        pending = self._records.keys() & names
        while pending:
            name = pending.pop()
            visited.add(name)
            pending |= self._direct_dependencies(name) - visited
        return visited


def _solve_nearest(
    record: CondaRecord, other_specs: list[str], sources: Sources, system: ImageSystem
) -> CondaPackage | None:
    """Find an installed package on conda-forge, in the same version or else the same series.

    The package must be compatible with the conda specs in ``other_specs``. Return None if
    conda-forge has no such package.
    """
    with CondaSolver(sources, system) as solver:
        for version in (record.version, version_series(record.version)):
            spec = f"{record.name} {version}.*"
            with suppress(BadInputError):
                return solve_without_dependencies([spec], other_specs, solver)[0]
    return None
