"""Look up which releases of a package the conda channels and the Python indexes have."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet
from rattler import Version, VersionSpec

from envbuild.indexes.conda_solver import CondaRecord, CondaSolver
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.conda.channels import Channels
from envbuild.locking.solvers.catalog import PackageCatalog, supports_python
from envbuild.model.conda_spec import CondaSpec

_PYTHON_ABI = re.compile(r"^python_abi ([0-9]+\.[0-9]+)", re.MULTILINE)


class PackageListing:
    """The packages of the channels in use and of the Python indexes. Answers are cached."""

    def __init__(self, solver: CondaSolver, channels: Channels, catalog: PackageCatalog) -> None:
        self.channels = channels
        self._solver = solver
        self._catalog = catalog
        self._records: dict[str, list[CondaRecord]] = {}

    def load(self, names: Iterable[str]) -> None:
        """Fetch the records of several packages at once, which is faster than one by one."""
        missing = [name for name in dict.fromkeys(names) if name not in self._records]
        if not missing:
            return
        self._records |= {name: [] for name in missing}
        as_of = self._catalog.as_of
        for record in self._solver.search(missing):
            if not (as_of and record.date and record.date > as_of):
                self._records[record.name].append(record)

    def find_records(self, spec: CondaSpec) -> list[CondaRecord]:
        """Return the conda packages that match a spec, newest first."""
        self.load([spec.name])
        versions = VersionSpec(spec.version or "*")
        records = [
            record
            for record in self._records[spec.name]
            if spec.channel in ("", record.channel)
            and spec.checksum in ("", f"sha256={record.sha256}", f"md5={record.md5}")
            and matches_build(record.build, spec.build)
            and versions.matches(Version(record.version))
        ]
        return sorted(records, key=lambda record: Version(record.version), reverse=True)

    def has_build_for_pythons(self, spec: CondaSpec, pythons: Sequence[str]) -> bool:
        """Return whether a package matches the spec, and is not built for another Python only."""
        for record in self.find_records(spec):
            built_for = _PYTHON_ABI.search("\n".join(record.depends))
            if built_for is None or built_for[1] in pythons:
                return True
        return False

    def is_private(self, spec: CondaSpec) -> bool:
        """Return whether a spec means, or may mean, a package of a channel that is not public."""
        private = self.channels.private
        if spec.channel or not private:
            return spec.channel in private
        return any(record.channel in private for record in self.find_records(CondaSpec(spec.name)))

    def find_index_releases(
        self, distribution: str, specifier: SpecifierSet, pythons: Sequence[str]
    ) -> list[str]:
        """Return the Python indexes' releases in a range for any of these Pythons, oldest first."""
        releases = {
            file.version
            for file in self._catalog.index.list_files(distribution)
            if specifier.contains(file.version, prereleases=True)
            and any(self._is_file_for(file, python) for python in pythons)
        }
        return [release.public for release in sorted(specifier.filter(releases))]

    def _is_file_for(self, file: IndexFile, python: str) -> bool:
        is_sdist = not file.tags
        has_tags = is_sdist or self._catalog.is_wheel_for(file, python)
        return has_tags and supports_python(file.requires_python, python)


def matches_build(build: str, pattern: str) -> bool:
    """Return whether a build string matches conda's wildcard pattern or regular expression."""
    if pattern.startswith("^"):
        return bool(re.fullmatch(pattern, build))
    return fnmatchcase(build.lower(), pattern.lower() or "*")
