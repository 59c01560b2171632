"""Let a dependency on a plain name, such as ``cudf``, be met by the real build, ``cudf-cu12``.

On the index, the plain name is a placeholder, or installs the build for the newest CUDA. So the
stub index lists an *alias* under it for each release of the real build: a stub wheel that only
requires that release. The aliases are left out of the solution.
"""

from envbuild.indexes.python_index import IndexFile
from envbuild.locking.solvers.catalog import PackageCatalog


class PackageAliases:
    """Decides which releases the plain names stand for."""

    def __init__(self, catalog: PackageCatalog) -> None:
        self._catalog = catalog
        self.cuda_major: str | None = None
        """The major CUDA version whose builds are meant. If it is None, there are no aliases."""
        self.listed: dict[str, str] = {}
        """The real name for each plain name that a solver has asked about."""

    def is_private(self, name: str) -> bool:
        """Return whether an index that has priority over the default one has wheels of this name.

        Such a package is the user's own, and a public build must not replace it.
        """
        index = self._catalog.index
        extra_indexes = index.index_urls[:-1] if index.sources.first_index else []
        return any(file.tags for url in extra_indexes for file in index.files_on_index(url, name))

    def list_real_releases(self, name: str, major: str | None) -> dict[IndexFile, str]:
        """Return a file of each release that a plain name stands for, with its real name."""
        package = self._catalog.matrix.package_named(name)
        if package is None or name != package.name or self.is_private(name):
            return {}
        releases: dict[IndexFile, str] = {}
        for row in package.variants:
            if row.cuda == major and row.distribution != name:
                self.listed[name] = row.distribution
                files = self._catalog.index.list_files(row.distribution)
                by_version = {file.version: file for file in files if row.covers(str(file.version))}
                releases |= dict.fromkeys(by_version.values(), row.distribution)
        return releases

    def is_hidden(self, name: str, sdist: IndexFile, major: str | None) -> bool:
        """Return whether an sdist under a plain name gives way to the aliases."""
        package = self._catalog.matrix.package_named(name)
        if package is None or name != package.name or major is None:
            return False
        renamed = [row for row in package.variants if row.distribution != name]
        version = str(sdist.version)
        return bool(renamed) and (
            package.is_placeholder(version) or any(row.covers(version) for row in renamed)
        )
