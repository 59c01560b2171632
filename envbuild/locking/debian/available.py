"""Look up the packages in Debian's ``Packages`` lists, by name or by what they provide."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, cmp_to_key

from envbuild.locking.debian.relations import Relation, compare_versions, parse_relations
from envbuild.model.debian_file import DebianFile, DebianLayer

_PRIORITIES = ("required", "important", "standard", "optional", "extra")


@dataclass(eq=False)
class AvailablePackage:
    """One version of a package. Its fields are read only when they are needed."""

    name: str
    paragraph: str
    snapshot: str
    architecture: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def version(self) -> str:
        """The version, with its epoch and revision."""
        return self.read_field("Version")

    @cached_property
    def depends(self) -> list[list[Relation]]:
        """The dependencies, each as a list of alternatives. Recommended packages are left out."""
        return self._read_relations("Pre-Depends") + self._read_relations("Depends")

    @cached_property
    def conflicts(self) -> list[Relation]:
        """The packages that cannot be installed together with this one."""
        items = self._read_relations("Conflicts") + self._read_relations("Breaks")
        return [relation for item in items for relation in item]

    @cached_property
    def provided_versions(self) -> dict[str, str]:
        """The version under each of its names. That of a virtual name may be empty."""
        provided = {item[0].name: item[0].version for item in self._read_relations("Provides")}
        return provided | {self.name: self.version}

    @property
    def priority_rank(self) -> int:
        """The package's priority as a number, which is lowest for the most important."""
        priority = self.read_field("Priority")
        return _PRIORITIES.index(priority) if priority in _PRIORITIES else len(_PRIORITIES)

    def satisfies(self, relation: Relation) -> bool:
        """Return whether this is, or provides, the package that a relation asks for."""
        version = self.provided_versions.get(relation.name)
        return version is not None and relation.allows(version)

    def to_lock_entry(self, layer: DebianLayer) -> DebianFile:
        """Return the package as a lock pins it."""
        folder, _, file = self.read_field("Filename").rpartition("/")
        return DebianFile(
            name=self.name,
            version=self.version,
            file=file,
            sha256=self.read_field("SHA256"),
            size=int(self.read_field("Size")),
            layer=layer,
            folder=folder,
            snapshot=self.snapshot,
        )

    def read_field(self, name: str) -> str:
        """Return a field's text, which is empty if the package lacks the field."""
        match = re.search(rf"\n{name}: *(.*(?:\n[ \t].*)*)", self.paragraph)
        return match[1].strip() if match else ""

    def _read_relations(self, name: str) -> list[list[Relation]]:
        return parse_relations(self.read_field(name), self.architecture)


class AvailablePackages:
    """The packages of one or more ``Packages`` lists."""

    def __init__(self, lists: Iterable[tuple[str, str]], architecture: str) -> None:
        """``lists`` has the text and the snapshot date of each list."""
        self._by_name: dict[str, list[AvailablePackage]] = defaultdict(list)
        for text, snapshot in lists:
            for paragraph in filter(None, text.split("\n\n")):
                name = paragraph[len("Package: ") : paragraph.find("\n")]
                package = AvailablePackage(name, paragraph, snapshot, architecture)
                self._by_name[name].append(package)

    @property
    def names(self) -> list[str]:
        """The name of every package."""
        return list(self._by_name)

    def list_versions(self, name: str) -> list[AvailablePackage]:
        """Return the versions of a package, newest first."""
        by_version: dict[str, AvailablePackage] = {}
        for package in self._by_name.get(name, ()):
            # Of a version that both archives have, the main archive's file is taken.
            by_version.setdefault(package.version, package)
        newest_first = sorted(by_version, key=cmp_to_key(compare_versions), reverse=True)
        return [by_version[version] for version in newest_first]

    def list_providers(self, name: str) -> list[str]:
        """Return the packages that provide a virtual package, the most important first."""
        providers = self._providers.get(name, [])
        ranked = sorted(providers, key=lambda package: (package.priority_rank, package.name))
        return list(dict.fromkeys(package.name for package in ranked))

    def list_required(self) -> list[str]:
        """Return the packages that every Debian system has."""
        required = set()
        for packages in self._by_name.values():
            # The main archive comes first, and decides a package's priority.
            paragraph = packages[0].paragraph
            if "\nPriority: required" in paragraph or "\nEssential: yes" in paragraph:
                required.add(packages[0].name)
        return sorted(required)

    @cached_property
    def _providers(self) -> dict[str, list[AvailablePackage]]:
        providers = defaultdict(list)
        for packages in self._by_name.values():
            for package in packages:
                # Only the names are read, since parsing every such field would take a second.
                if "\nProvides:" in package.paragraph:
                    for item in package.read_field("Provides").split(","):
                        providers[item.split()[0]].append(package)
        return providers
