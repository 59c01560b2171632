"""The file that gives an image the same package as an environment has."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from packaging.tags import Tag
from packaging.version import InvalidVersion, Version

from envbuild.indexes import urls
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.from_env.installed_packages import Installed, Origin
from envbuild.locking.solvers.query import Found, Query, tag_order
from envbuild.locking.solvers.resolvelib_solver import Provider, direct_file, found_of
from envbuild.locking.solvers.solver import Solver
from envbuild.matrix.tables import GLOBAL
from envbuild.projects.conda.package_names import is_on_both_ecosystems
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError


class Match(NamedTuple):
    found: Found | None
    remark: str | None = None
    """A sentence on what is not the same. With no file, there is one."""
    url: str | None = None
    """Set for a wheel that no source lists."""
    variant: str | None = None
    """Set for one from its vendor's index."""


@dataclass(frozen=True)
class Finder:
    python: str
    solver: Solver

    def match(self, package: Installed) -> Match:
        if package.version is None:
            return _left_out(package, "has no valid version")
        if package.origin:
            return self._direct(package, package.origin)
        if package.conda and not is_on_both_ecosystems(package.name, GLOBAL):
            return _left_out(package, "came from conda, may be another project on the Python index")
        if file := self._listed(package, package.version):
            return Match(found_of(file))
        if theirs := self._from_vendor(package, package.version):
            return Match(theirs, variant=package.version.local)
        for release in _published_as(package, package.version):
            if file := self._listed(package, release):
                remark = f"No package source has {package}, so the image has {release}."
                return Match(found_of(file), remark)
        if any(file.version == package.version for file in self.solver.index.files(package.name)):
            return _left_out(package, f"has no wheel for Python {self.python} on x86-64 Linux")
        return _left_out(package, "is in no package source")

    @cached_property
    def _order(self) -> dict[Tag, int]:
        return tag_order(self.python, self.solver.legacy.glibc_minor)

    def _listed(self, package: Installed, release: Version) -> IndexFile | None:
        """The wheel with the installed one's tags, or else the best, or else the source."""
        listed = self.solver.index.files(package.name)
        same = [f for f in listed if f.version == release and f.tags & self._order.keys()]
        if same:
            return max(same, key=lambda f: (f.tags == package.tags, self._rank(f), f.name))
        provider = Provider(self.solver.legacy, Query([], [], self.python))
        others = (file for file in provider.usable(package.name) if file.version == release)
        return next((file for file in others if provider.installs(package.name, file)), None)

    def _rank(self, file: IndexFile) -> int:
        return max(self._order[tag] for tag in file.tags & self._order.keys())

    def _from_vendor(self, package: Installed, release: Version) -> Found | None:
        if (
            re.fullmatch(r"cu[0-9]{2,4}", release.local or "")
            and self.solver.sources.vendor_allowed
        ):
            query = Query([f"{package.name}==={release}"], [], self.python, release.local)
            with suppress(BadInputError, UnavailableError):
                return self.solver.from_vendor(query).get(package.name)
        return None

    def _direct(self, package: Installed, origin: Origin) -> Match:
        """A package of the same name and version in an index may be anyone's, so none stands in."""
        if origin.vcs_info is not None:
            system = "git" if origin.vcs_info.get("vcs") == "git" else "version control"
            return _left_out(package, f"was installed from {system}")
        if origin.dir_info is not None:
            editable = origin.dir_info.get("editable")
            how = "is an editable install" if editable else "was installed from a local folder"
            return _left_out(package, how)
        try:
            file = direct_file(urls.parse_location(origin.url))
        except (ValueError, BadInputError):
            return _left_out(package, "was built from an archive of its source")
        if not file.tags & self._order.keys():
            return _left_out(package, f"came as a wheel that Python {self.python} on Linux refuses")
        if (path := urls.local_path(file.url)) and path.is_file():
            changed = origin.sha256 not in (None, sha256_of(path))
            remark = f"The wheel of {package} has changed since it was installed."
            return Match(found_of(file), remark if changed else None, file.url)
        return self._remote(package, file._replace(sha256=origin.sha256))

    def _remote(self, package: Installed, file: IndexFile) -> Match:
        index = self.solver.index
        for listed in index.files(package.name):
            if listed.name == file.name and file.sha256 and listed.sha256 == file.sha256:
                return Match(found_of(listed))
        if urls.local_path(file.url):
            return _left_out(package, "came from a wheel file that is gone")
        hosts = {urlsplit(url).hostname for url in index.sources.python_urls}
        if not index.sources.mirrors_only or urlsplit(file.url).hostname in hosts:
            with suppress(EnvbuildError):
                path = index.web.download(file.url, file.name, file.sha256)
                whole = file._replace(sha256=sha256_of(path), size=path.stat().st_size)
                return Match(found_of(whole), None, file.url)
        return _left_out(package, "came from a URL where it is now out of reach")


def _published_as(package: Installed, release: Version) -> list[Version]:
    """The releases that a local build, or conda's, was made from."""
    texts = [release.public]
    if package.conda:
        texts += [package.conda.version, release.base_version]
    found = []
    for text in texts:
        with suppress(InvalidVersion):
            found.append(Version(text))
    return [each for each in dict.fromkeys(found) if each != release]


def _left_out(package: Installed, reason: str) -> Match:
    return Match(None, f"{package} {reason}, and is left out.")
