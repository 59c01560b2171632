"""Collect requirements and options from the lines of requirements files and of manifests."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.indexes.urls import file_name
from envbuild.matrix.tables import Matrix
from envbuild.model.request import MAX_REQUIREMENTS, Request
from envbuild.model.requirement import parse_requirement
from envbuild.projects.conda.package_names import is_on_both_ecosystems, unmapped_packages_error
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import prefix_errors
from envbuild.projects.pyproject.named_indexes import has_framework_builds
from envbuild.projects.python_range import parse_python_range, pinned_series
from envbuild.projects.requirements_contents import RequirementsFiles
from envbuild.projects.requirements_syntax import (
    logical_lines,
    refuse_other_tools_syntax,
    remove_legacy_wildcards,
    split_editable,
    split_options,
    with_absolute_path,
)
from envbuild.util.errors import BadInputError, quoted

_MAX_ENTRIES = 2 * MAX_REQUIREMENTS
_MAX_REQUIREMENT_LENGTH = 2000
# These ask for what envbuild does anyway, so they need no note.
_REDUNDANT_OPTIONS = {"--only-binary", "--prefer-binary", "--require-hashes"}
_START_OF_OPTIONS = re.compile(r"\s(?=--[a-z]|-[fi]\s)")
# What pip freeze writes for a package that conda installed: a folder on conda's build machine.
_CONDA_BUILD_PATH = re.compile(
    r"(?P<name>[\w.-]+) *@ *file:/.*"
    r"(?:[_-][0-9]{10,13}/work\b|/conda-bld/|/feedstock_root/|/croot/|/rattler-build_"
    r"|/tmp/build/[0-9a-f]{8}/)"
)


class LineCollector:
    """Adds the lines of several files to one :class:`RequirementsFiles`."""

    def __init__(
        self, include: Callable[[Path, bool], None], overridden: Collection[str], matrix: Matrix
    ) -> None:
        """``include`` reads a file that a line names. It is told whether that was with ``-c``."""
        self.contents = RequirementsFiles()
        self._include = include
        self._overridden = overridden
        self._matrix = matrix
        self._items_by_note: dict[str, list[str]] = {}
        self._unmapped_frozen_packages: list[str] = []
        """Packages in ``pip freeze`` output that conda built, with no known name on the index."""
        self._entry_count = 0

    def format_notes(self) -> list[str]:
        """Return the notes for the user about changed or ignored entries.

        Entries with the same heading share one note, as in ``Heading: a, b.``
        """
        notes = []
        for heading, items in self._items_by_note.items():
            if items:
                notes.append(f"{heading}: {', '.join(dict.fromkeys(items))}.")
            else:
                notes.append(heading)
        return notes

    def add_requirements_file(
        self, text: str, path: Path, folder: Path, as_constraints: bool
    ) -> None:
        """Add a file in pip's format. The paths of its requirements start at ``folder``."""
        with prefix_errors(path):
            lines = list(logical_lines(text))
        for number, line in lines:
            with prefix_errors(f"{path}, line {number}"):
                # pip resolves a requirement's path against the current folder, not the file's.
                self._add_line(line, path, folder, as_constraints)
        with prefix_errors(path):
            self._refuse_unmapped_packages()

    def add_declared(
        self, declared: DeclaredDependencies, path: Path, as_constraints: bool
    ) -> None:
        """Add what the reader of a manifest or a lock returned."""
        for text in declared.lines:
            for _, line in logical_lines(text):
                self._add_line(line, path, path.parent, as_constraints)
        self._refuse_unmapped_packages()

        contents = self.contents
        contents.constraints += Request.parse(constraints=declared.constraints).constraints
        contents.overrides += Request.parse(overrides=declared.overrides).overrides
        contents.conda += declared.conda
        contents.channels += declared.channels
        contents.variables += declared.variables
        self._add_no_binary(declared.no_binary, path)
        contents.conda_pins += declared.conda_pins
        contents.indexes += declared.indexes
        if declared.requires_python and declared.requires_python.strip():
            contents.requires_python.append(parse_python_range(declared.requires_python))
        contents.default_python = contents.default_python or declared.default_python
        for note in declared.notes:
            self.add_note(path, note)
        for heading, item in declared.changed:
            self.add_note(path, heading, item)

    def _refuse_unmapped_packages(self) -> None:
        unmapped = [name for name in self._unmapped_frozen_packages if name not in self._overridden]
        if unmapped:
            raise unmapped_packages_error(unmapped, "write only its name and version")

    def add_note(self, path: Path, heading: str, *items: str) -> None:
        """Record a note about a file. Notes with the same heading are shown together."""
        self._items_by_note.setdefault(f"{path}: {heading}", []).extend(items)

    def _add_line(self, line: str, path: Path, base_folder: Path, as_constraint: bool) -> None:
        """Add one line of the file ``path``. Its relative paths start at ``base_folder``."""
        self._entry_count += 1
        if self._entry_count > _MAX_ENTRIES:
            raise BadInputError(f"The files have more entries than the limit, {_MAX_ENTRIES:,}.")
        editable_flag, line = split_editable(line)
        if line.startswith("-"):
            self._add_options(line, path, as_constraint)
            return

        text, *options = _START_OF_OPTIONS.split(line, maxsplit=1)
        text = text.strip()
        if len(text) > _MAX_REQUIREMENT_LENGTH:
            message = f"It is longer than the limit, {_MAX_REQUIREMENT_LENGTH:,} characters."
            raise BadInputError(message)
        text = remove_legacy_wildcards(text)
        refuse_other_tools_syntax(text)
        text = self._remove_conda_build_path(text, path)
        text = editable_flag + with_absolute_path(text, base_folder)

        requirement = parse_requirement(text)
        # A source tree is passed on as written, because its name is unknown until it is read.
        if not _is_source_tree(text):
            installable = self._filter_requirement(requirement, path)
            if installable is None:
                return
            requirement = installable
            text = str(installable)
        if as_constraint:
            self.contents.constraints.append(text)
        else:
            self.contents.requirements.append(text)
        if len(self.contents.requirements) + len(self.contents.constraints) > MAX_REQUIREMENTS:
            raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")

        for name, value in split_options("".join(options)):
            if name == "--hash":
                self.contents.hashes.append((requirement.name, _parse_sha256(value)))
            elif name == "--no-binary":
                self._add_no_binary(value.split(","), path)
            else:
                self.add_note(path, "After a requirement, these options have no effect", name)

    def _remove_conda_build_path(self, text: str, path: Path) -> str:
        """Repair a line that ``pip freeze`` prints for a package that conda installed.

        Such a line, like ``name @ file:///croot/...``, names a folder on conda's build machine. It
        becomes ``name``, or ``name==1.0`` if the path shows a version. Other lines are unchanged.
        """
        match = _CONDA_BUILD_PATH.match(text)
        if not match:
            return text
        build_folder = re.split(r"#|\s*;", text.partition("file://")[2])[0]
        if os.path.exists(unquote(build_folder.strip())):
            return text

        name = canonicalize_name(match["name"])
        row = self._matrix.find_naming(name)
        if row and row.kind == "system":
            return name
        if not is_on_both_ecosystems(name, self._matrix):
            self._unmapped_frozen_packages.append(name)
        wheel = re.search(r"/[\w.]+-(?P<version>[0-9][\w.]*)-[^/]+\.whl", text)
        if wheel:
            return f"{name}=={wheel['version']}"
        heading = "These have conda's build folder in place of a version, so they are not pinned"
        self.add_note(path, heading, name)
        return name

    def _filter_requirement(self, requirement: Requirement, path: Path) -> Requirement | None:
        """Return what to install for a requirement, or None if it is not an installable package.

        ``pip freeze`` may also list Python, CUDA, cuDNN and system packages. The versions of
        Python, CUDA and cuDNN are recorded as settings, and system packages are left out with a
        note.
        """
        if requirement.url:
            return self._replace_vendor_url(requirement, path)
        name = requirement.name
        series = pinned_series(requirement.specifier)
        if name == "python":
            specifier = f"=={series}.*" if series else str(requirement.specifier)
            self.contents.requires_python.append(specifier)
            return None
        if name in ("cudatoolkit", "pytorch-cuda") and series:
            self.contents.cuda = series
            return None
        if name == "cudnn" and series:
            self.contents.cudnn = series
            return None

        row = self._matrix.find_naming(name)
        if row and row.kind == "system" and not requirement.marker:
            heading = "These belong to conda or to an operating system, and are left out"
            self.add_note(path, heading, name)
            return None
        if row and row.kind == "stub" and row.becomes:
            self.add_note(path, f"{name} is a stub, so the image has {row.becomes} in its place.")
            return Requirement(row.becomes)
        return requirement

    def _replace_vendor_url(self, requirement: Requirement, path: Path) -> Requirement:
        """Turn the URL of a framework's wheel on its vendor's index into a pin of that build.

        The matrix must know a framework's build, and the wheel is for only one Python and platform.
        """
        url = requirement.url or ""
        if not (find_owning_framework(requirement.name, self._matrix) and url.startswith("http")):
            return requirement
        if not has_framework_builds(url, self._matrix):
            return requirement
        pinned = Requirement(str(requirement))
        pinned.url = None
        pinned.specifier = SpecifierSet(f"=={_read_wheel_version(url)}")
        self.add_note(
            path, "These wheels' URLs are read as pins", f"{pinned.name}{pinned.specifier}"
        )
        return pinned

    def _add_options(self, line: str, path: Path, as_constraints: bool) -> None:
        """Apply a line that holds only options."""
        for name, value in split_options(line):
            if name in ("--requirement", "--constraint"):
                if "://" in value:
                    message = f"{name} takes a file on this machine, not a URL."
                    raise BadInputError(message, "Download it first.")
                included = path.parent / value.removeprefix("file:")
                self._include(included, as_constraints or name == "--constraint")
            elif name == "--index-url":
                self.contents.index_url = value
            elif name == "--extra-index-url":
                self.contents.extra_index_urls.append(value)
            elif name == "--find-links":
                # pip looks next to the file first, and then in the current folder.
                if "://" not in value and os.path.exists(path.parent / value):
                    value = str(path.parent / value)
                self.contents.find_links.append(value)
            elif name == "--trusted-host":
                self.contents.trusted_hosts.append(value)
            elif name == "--no-index":
                self.contents.no_index = True
            elif name == "--no-binary":
                self._add_no_binary(value.split(","), path)
            elif name not in _REDUNDANT_OPTIONS:
                self.add_note(path, f"{name} has no effect in envbuild.")

    def _add_no_binary(self, names: Iterable[str], path: Path) -> None:
        for name in filter(None, map(str.strip, names)):
            if name == ":none:":
                self.contents.no_binary.clear()
            elif name == ":all:":
                self.add_note(path, "no-binary :all: has no effect in envbuild. Name each package.")
            else:
                self.contents.no_binary.append(name)


def _is_source_tree(text: str) -> bool:
    """Return whether a requirement gives a path or a URL, and that location is not a wheel."""
    if re.search(r"\.whl([?#\s]|$)", text):
        return False
    return bool(re.match(r"-e |/|[a-z+]+://|[\w.-]+ *(\[[^]]*\])? *@", text))


def _read_wheel_version(url: str) -> Version:
    try:
        return parse_wheel_filename(file_name(url))[1]
    except InvalidWheelFilename as error:
        raise BadInputError(f"{error}.") from error


def _parse_sha256(value: str) -> str:
    """Return the digest in the value of a ``--hash`` option."""
    match = re.fullmatch(r"sha256:([0-9a-f]{64})", value.lower())
    if not match:
        shown = quoted(f"--hash={value}")
        raise BadInputError(f"{shown} cannot follow a requirement.", "Only sha256 is checked.")
    return match[1]
