"""For each package in an environment, find the wheel or sdist that installs it in an image."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from packaging.version import InvalidVersion, Version

from envbuild.indexes import urls
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.from_env.installed_packages import DirectUrl, InstalledPackage
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFile, wheel_at_url
from envbuild.projects.conda.package_names import is_on_both_ecosystems
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError


class FileMatch(NamedTuple):
    """The file that an image gets for one installed package."""

    file: ChosenFile | None
    """The wheel or sdist, or None if the package is left out of the image."""
    note: str | None = None
    """A sentence on how the package differs in the image. It is always set if ``file`` is None."""
    direct_url: str | None = None
    """The path or URL of a wheel that no index lists."""
    vendor_variant: str | None = None
    """The CUDA variant, such as ``cu126``, if the wheel comes from PyTorch's index."""


class FileMatcher:
    """Looks up installed packages on the indexes, for an image with one Python series."""

    def __init__(self, python: str, resolver: DependencyResolver) -> None:
        self._python = python
        self._resolver = resolver
        self._catalog = resolver.catalog
        self._indexes = resolver.index

    def match_package(self, package: InstalledPackage) -> FileMatch:
        """Find the file for an installed package's version.

        If no index has that version, try the version that it was probably built from, such as 1.2
        for ``1.2+local``. If nothing is found, the result has only a note that says why.
        """
        if package.version is None:
            return _leave_out(package, "has no valid version")
        if package.direct_url:
            return self._match_direct_url(package, package.direct_url)
        if package.conda and not is_on_both_ecosystems(package.name, self._resolver.matrix):
            reason = "came from conda, may be another project on the Python index"
            return _leave_out(package, reason)

        file = self._find_on_indexes(package, package.version)
        if file:
            return FileMatch(ChosenFile.from_index_file(file))
        vendor_wheel = self._find_on_pytorch_index(package.name, package.version)
        if vendor_wheel:
            return FileMatch(vendor_wheel, vendor_variant=package.version.local)
        for version in _list_upstream_versions(package, package.version):
            file = self._find_on_indexes(package, version)
            if file:
                note = f"No package index has {package}, so the image has {version}."
                return FileMatch(ChosenFile.from_index_file(file), note)

        if any(file.version == package.version for file in self._indexes.list_files(package.name)):
            platform = f"{self._catalog.platform.label} Linux"
            return _leave_out(package, f"has no wheel for Python {self._python} on {platform}")
        return _leave_out(package, "is in no package index")

    def _find_on_indexes(self, package: InstalledPackage, version: Version) -> IndexFile | None:
        """Find a file of this version on the indexes.

        Prefer the wheel with the same tags as the installed package, then the best other wheel, and
        then an sdist that needs no compiler.
        """
        catalog = self._catalog
        python = self._python

        def rank_wheel(wheel: IndexFile) -> tuple[bool, int, str]:
            return wheel.tags == package.tags, catalog.wheel_rank(wheel, python), wheel.name

        all_wheels = catalog.wheels_of_release(package.name, version)
        wheels = [wheel for wheel in all_wheels if catalog.is_wheel_for(wheel, python)]
        if wheels:
            return max(wheels, key=rank_wheel)
        for file in catalog.best_files(package.name, python):
            if file.version == version and catalog.is_installable(package.name, file, python):
                return file
        return None

    def _find_on_pytorch_index(self, name: str, version: Version) -> ChosenFile | None:
        """Return the wheel for a version such as ``2.7.1+cu126`` from PyTorch's index, or None."""
        is_cuda_variant = re.fullmatch(r"cu[0-9]{2,4}", version.local or "")
        if not is_cuda_variant or not self._resolver.sources.vendor_allowed:
            return None
        pins = [f"{name}==={version}"]
        try:
            return self._resolver.find_vendor_wheels(pins, self._python, version.local).get(name)
        except (BadInputError, UnavailableError):
            return None

    def _match_direct_url(self, package: InstalledPackage, direct_url: DirectUrl) -> FileMatch:
        """Find the file for a package that was installed from a path or a URL.

        A package with the same name and version on an index may be an unrelated project, so it is
        not used as a substitute.
        """
        if direct_url.vcs_info is not None:
            system = "git" if direct_url.vcs_info.get("vcs") == "git" else "version control"
            return _leave_out(package, f"was installed from {system}")
        if direct_url.dir_info is not None:
            if direct_url.dir_info.get("editable"):
                return _leave_out(package, "is an editable install")
            return _leave_out(package, "was installed from a local folder")
        try:
            wheel = wheel_at_url(urls.parse_location(direct_url.url))
        except (ValueError, BadInputError):
            return _leave_out(package, "was built from an archive of its source")
        if not self._catalog.is_wheel_for(wheel, self._python):
            reason = f"came from a wheel that is not for Python {self._python} on Linux"
            return _leave_out(package, reason)

        path = urls.local_path(wheel.url)
        if path is None or not path.is_file():
            return self._match_absent_wheel(package, wheel._replace(sha256=direct_url.sha256))
        note = None
        if direct_url.sha256 and direct_url.sha256 != sha256_of(path):
            note = f"The wheel of {package} has changed since it was installed."
        return FileMatch(ChosenFile.from_index_file(wheel), note, direct_url=wheel.url)

    def _match_absent_wheel(self, package: InstalledPackage, wheel: IndexFile) -> FileMatch:
        """Find the wheel that a package was installed from, when that file is not on this machine.

        First look on the indexes for a wheel with the same name and hash. Then try to download it
        from its original URL.
        """
        for listed in self._indexes.list_files(package.name):
            if listed.name == wheel.name and wheel.sha256 and listed.sha256 == wheel.sha256:
                return FileMatch(ChosenFile.from_index_file(listed))
        if urls.local_path(wheel.url):
            return _leave_out(package, "came from a wheel file that is gone")

        sources = self._resolver.sources
        mirror_hosts = {urlsplit(url).hostname for url in sources.python_urls}
        if not sources.mirrors_only or urlsplit(wheel.url).hostname in mirror_hosts:
            with suppress(EnvbuildError):
                path = self._indexes.http.download(wheel.url, wheel.name, wheel.sha256)
                wheel = wheel._replace(sha256=sha256_of(path), size=path.stat().st_size)
                return FileMatch(ChosenFile.from_index_file(wheel), direct_url=wheel.url)
        return _leave_out(package, "came from a URL that cannot be downloaded")


def _list_upstream_versions(package: InstalledPackage, version: Version) -> list[Version]:
    """Return the published versions that a locally built or conda package may be based on.

    For example, ``1.2+local`` may have been built from ``1.2``.
    """
    candidates = [version.public]
    if package.conda:
        candidates += [package.conda.version, version.base_version]
    versions = []
    for text in candidates:
        with suppress(InvalidVersion):
            upstream = Version(text)
            if upstream != version and upstream not in versions:
                versions.append(upstream)
    return versions


def _leave_out(package: InstalledPackage, reason: str) -> FileMatch:
    return FileMatch(None, f"{package} {reason}, and is left out.")
