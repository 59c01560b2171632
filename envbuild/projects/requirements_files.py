"""Read the files given with ``-r``: requirements files, manifests and other tools' locks."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.matrix.tables import Matrix
from envbuild.model.request import MAX_REQUIREMENTS, Request
from envbuild.model.requirement import parse_requirement
from envbuild.projects.conda.environment_file import is_conda_export, read_conda_export
from envbuild.projects.conda.package_names import is_on_both_ecosystems, unmapped_packages_error
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import prefix_errors
from envbuild.projects.file_format import DependencyFile, FileRole, Manifest, Upgrades
from envbuild.projects.file_formats import (
    ProjectFiles,
    find_format,
    find_project_files,
    find_python_version_file,
)
from envbuild.projects.pyproject.reader import NoDependenciesError
from envbuild.projects.python_range import parse_python_range, pinned_series
from envbuild.projects.requirements_contents import FileRead, RequirementsFiles, allows_any_python
from envbuild.projects.requirements_syntax import (
    logical_lines,
    refuse_other_tools_syntax,
    remove_legacy_wildcards,
    split_editable,
    split_options,
    with_absolute_path,
)
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.textfile import read_text

MAX_FILES = 100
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
__all__ = ["FileRead", "RequirementsFiles", "read_requirements_files"]


def read_requirements_files(
    paths: Iterable[Path],
    *,
    overridden: Collection[str] = (),
    upgrade: bool = False,
    upgrade_packages: Collection[str] = (),
    requirements: Sequence[str] = (),
    folder: Path = Path(),
    matrix: Matrix,
) -> RequirementsFiles:
    """Read the files given with ``-r``, and the files that they include.

    A path such as ``pyproject.toml[train]`` selects extras or dependency groups. In the output of
    ``pip freeze``, a package that conda built and that has no known name on the Python index is an
    error, unless it is in ``overridden``, the names given with ``--override``.

    ``upgrade`` sets aside the versions in other tools' locks, and ``upgrade_packages`` only the
    versions of those packages. A version is also set aside if one of ``requirements``, which the
    user gave apart from the files, excludes it.

    Relative paths in a requirements file start at ``folder``.
    """
    paths = list(paths)
    upgrades = Upgrades(upgrade, set(map(canonicalize_name, upgrade_packages)), requirements)
    reader = _RequirementsReader(paths, overridden, upgrades, folder, matrix)
    for path in paths:
        reader.read_file(path, as_constraints=False)
    reader.check_default_python()
    reader.contents.notes = reader.format_notes()
    return reader.contents


class _RequirementsReader:
    """Collects the lines of several files into one :class:`RequirementsFiles`."""

    def __init__(
        self,
        given: Sequence[Path],
        overridden: Collection[str],
        upgrades: Upgrades,
        folder: Path,
        matrix: Matrix,
    ) -> None:
        self.contents = RequirementsFiles()
        self._given = [_split_extras(path)[0] for path in given]
        self._overridden = overridden
        self._upgrades = upgrades
        self._folder = folder
        self._matrix = matrix
        self._items_by_note: dict[str, list[str]] = {}
        self._unmapped_frozen_packages: list[str] = []
        """Packages in ``pip freeze`` output that conda built, with no known name on the index."""
        self._entry_count = 0
        self._visited: set[tuple[Path, str, bool]] = set()
        self._projects_read: set[tuple[object, ...]] = set()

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

    def read_file(self, path: Path, as_constraints: bool) -> None:
        """Read a file, in a format chosen by its name or content. No file is read twice.

        With ``as_constraints``, its requirements count as constraints, as with pip's ``-c``.
        """
        if re.match(r"https?:/", str(path)):
            raise BadInputError("-r takes a file on this machine, not a URL.", "Download it first.")
        path, extras = _split_extras(path)
        visit = (Path(os.path.realpath(path)), extras, as_constraints)
        if visit in self._visited:
            return
        self._visited.add(visit)
        if len(self._visited) > MAX_FILES:
            raise BadInputError(f"More than {MAX_FILES} requirements files include each other.")

        file_format = find_format(path)
        if file_format and file_format.role == "python":
            self._read_python_version(path)
            return
        if file_format:
            names = tuple(re.findall(r"[^\s,]+", extras))
            self._read_project(find_project_files(path, self._given), names, as_constraints)
            return

        text = read_text(path)
        role: FileRole = "constraints" if as_constraints else "requirements"
        self.contents.files_read.append(FileRead(path, role))
        if is_conda_export(text):
            with prefix_errors(path):
                self._add_declared(read_conda_export(text), path, as_constraints)
        else:
            self._read_requirements_txt(text, path, as_constraints)

    def check_default_python(self) -> None:
        """Add a note if ``.python-version`` names a Python that cannot be used."""
        default = self.contents.default_python
        allowed = ",".join(filter(None, self.contents.requires_python))
        if not default or allows_any_python(f"{allowed},{default}".strip(","), self._matrix):
            return
        path = next(file.path for file in self.contents.files_read if file.role == "python")
        reason = "envbuild has no such Python"
        if allows_any_python(default, self._matrix):
            reason = f"the project needs Python {allowed}"
        self._add_note(path, f"Python {default} is not used, because {reason}.")

    def _read_project(
        self, files: ProjectFiles, extras: tuple[str, ...], as_constraints: bool
    ) -> None:
        """Read a manifest with its lock, or one of them alone."""
        paths = [os.path.realpath(path) for path in (files.manifest, files.lock) if path]
        key = (*paths, extras, as_constraints)
        if key in self._projects_read:
            return
        self._projects_read.add(key)
        lock = None if self._upgrades.everything and files.manifest else files.lock

        # The lock applies only to its own manifest, so these two are collected apart.
        earlier, self.contents = self.contents, RequirementsFiles()
        manifest = None
        if files.manifest:
            # A lock says all that is needed, even if the manifest's dependencies are computed.
            tolerated = [NoDependenciesError] if lock else []
            with prefix_errors(files.manifest), suppress(*tolerated):
                declared = self._read_declared(files.manifest, extras)
                self._add_declared(declared, files.manifest, as_constraints=False)
                extras = (*extras, *declared.default_groups)
                manifest = Manifest(
                    files.manifest,
                    [parse_requirement(text) for text in self.contents.requirements],
                    [parse_requirement(text) for text in self.contents.constraints],
                )
        if lock:
            self._read_lock(lock, extras, manifest)
            for other in files.other_locks:
                self._add_note(lock, "It is used, and not", str(other))
        elif files.lock:
            self._add_note(files.lock, "Its versions are set aside, because of --upgrade.")
        if as_constraints:
            self.contents.constraints += self.contents.requirements
            self.contents.requirements = []
            self.contents.pins = []
        earlier.extend(self.contents)
        self.contents = earlier

        python_version = find_python_version_file(files)
        if python_version and not as_constraints:
            self.read_file(python_version, as_constraints=False)

    def _read_lock(self, path: Path, extras: tuple[str, ...], manifest: Manifest | None) -> None:
        # Imported here, so that a command that reads no lock starts faster.
        from envbuild.projects.locks.merge_lock import merge_lock

        with prefix_errors(path):
            declared = self._read_declared(path, extras, manifest)
            merge_lock(self.contents, declared, manifest, self._upgrades, self._matrix)
            self._add_declared(declared, path, as_constraints=False)

    def _read_python_version(self, path: Path) -> None:
        with prefix_errors(path):
            self._add_declared(self._read_declared(path, ()), path, as_constraints=False)

    def _read_declared(
        self, path: Path, extras: tuple[str, ...], manifest: Manifest | None = None
    ) -> DeclaredDependencies:
        """Run the reader of a file's format, and record that the file was read."""
        file_format = find_format(path)
        assert file_format
        text = read_text(path, file_format.max_bytes)
        declared = file_format.read(DependencyFile(path, text, extras, self._matrix, manifest))
        for each in (path, *declared.other_files):
            if FileRead(each, file_format.role) not in self.contents.files_read:
                self.contents.files_read.append(FileRead(each, file_format.role))
        return declared

    def _read_requirements_txt(self, text: str, path: Path, as_constraints: bool) -> None:
        with prefix_errors(path):
            lines = list(logical_lines(text))
        for number, line in lines:
            with prefix_errors(f"{path}, line {number}"):
                # pip resolves a requirement's path against the current folder, not the file's.
                self._add_line(line, path, self._folder, as_constraints)
        with prefix_errors(path):
            self._refuse_unmapped_packages()

    def _add_declared(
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
        contents.apt += declared.apt
        contents.conda += declared.conda
        contents.channels += declared.channels
        contents.variables += declared.variables
        self._add_no_binary(declared.no_binary, path)
        contents.conda_pins += declared.conda_pins
        contents.indexes += declared.indexes
        if declared.requires_python and declared.requires_python.strip():
            contents.requires_python.append(parse_python_range(declared.requires_python))
        contents.default_python = contents.default_python or declared.default_python
        contents.cuda = declared.cuda or contents.cuda
        contents.cudnn = declared.cudnn or contents.cudnn
        for note in declared.notes:
            self._add_note(path, note)
        for heading, item in declared.changed:
            self._add_note(path, heading, item)

    def _refuse_unmapped_packages(self) -> None:
        unmapped = [name for name in self._unmapped_frozen_packages if name not in self._overridden]
        if unmapped:
            raise unmapped_packages_error(unmapped, "write only its name and version")

    def _add_note(self, path: Path, heading: str, *items: str) -> None:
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
                self._add_note(path, "After a requirement, these options have no effect", name)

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
        self._add_note(path, heading, name)
        return name

    def _filter_requirement(self, requirement: Requirement, path: Path) -> Requirement | None:
        """Return what to install for a requirement, or None if it is not an installable package.

        ``pip freeze`` may also list Python, CUDA, cuDNN and system packages. The versions of
        Python, CUDA and cuDNN are recorded as settings, and system packages are left out with a
        note.
        """
        if requirement.url:
            return requirement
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
            self._add_note(path, heading, name)
            return None
        if row and row.kind == "stub" and row.becomes:
            self._add_note(path, f"{name} is a stub, so the image has {row.becomes} in its place.")
            return Requirement(row.becomes)
        return requirement

    def _add_options(self, line: str, path: Path, as_constraints: bool) -> None:
        """Apply a line that holds only options."""
        for name, value in split_options(line):
            if name in ("--requirement", "--constraint"):
                if "://" in value:
                    message = f"{name} takes a file on this machine, not a URL."
                    raise BadInputError(message, "Download it first.")
                included = path.parent / value.removeprefix("file:")
                self.read_file(included, as_constraints or name == "--constraint")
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
                self._add_note(path, f"{name} has no effect in envbuild.")

    def _add_no_binary(self, names: Iterable[str], path: Path) -> None:
        for name in filter(None, map(str.strip, names)):
            if name == ":none:":
                self.contents.no_binary.clear()
            elif name == ":all:":
                self._add_note(
                    path, "no-binary :all: has no effect in envbuild. Name each package."
                )
            else:
                self.contents.no_binary.append(name)


def _split_extras(path: Path) -> tuple[Path, str]:
    """Split ``pyproject.toml[a,b]`` into the path and ``a,b``."""
    match = re.fullmatch(
        r"(.*(?:\.toml|\.lock|\.ya?ml|\.cfg|\.py|pipfile)) *\[(.*)\]", str(path), re.IGNORECASE
    )
    return (Path(match[1]), match[2]) if match else (path, "")


def _is_source_tree(text: str) -> bool:
    """Return whether a requirement gives a path or a URL, and that location is not a wheel."""
    if re.search(r"\.whl([?#\s]|$)", text):
        return False
    return bool(re.match(r"-e |/|[a-z+]+://|[\w.-]+ *(\[[^]]*\])? *@", text))


def _parse_sha256(value: str) -> str:
    """Return the digest in the value of a ``--hash`` option."""
    match = re.fullmatch(r"sha256:([0-9a-f]{64})", value.lower())
    if not match:
        shown = quoted(f"--hash={value}")
        raise BadInputError(f"{shown} cannot follow a requirement.", "Only sha256 is checked.")
    return match[1]
