"""The files that ``-r`` takes, and all that they say."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.request import MAX_REQUIREMENTS, Request, parse_requirement
from envbuild.projects import conda_environment
from envbuild.projects.conda_names import is_on_both, unknown_packages_error
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import MAX_YAML_BYTES
from envbuild.projects.project_file import prefix_errors
from envbuild.projects.pyproject.named_indexes import ProjectIndex
from envbuild.projects.pyproject.reader import from_pyproject
from envbuild.projects.python_range import SERIES_PIN, parse_python_range
from envbuild.projects.requirements_syntax import (
    check_spelling,
    located,
    logical_lines,
    remove_legacy_wildcards,
    split_editable,
    split_options,
)
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.textfile import read_text

MAX_FILES = 100
_MAX_ENTRIES = 2 * MAX_REQUIREMENTS
_MAX_REQUIREMENT = 2000
_ALREADY_SO = {"--only-binary", "--prefer-binary", "--require-hashes"}
_YAML_SUFFIXES = (".yml", ".yaml")
_UNREAD = ("setup.py", "setup.cfg", "pipfile", "pipfile.lock", "poetry.lock", "uv.lock")
# What pip freeze writes for a package that conda installed: a folder on conda's build machine.
_CONDA_BUILT = re.compile(
    r"([\w.-]+) *@ *file:/.*"
    r"(?:[_-][0-9]{10,13}/work\b|/conda-bld/|/feedstock_root/|/croot/|/rattler-build_"
    r"|/tmp/build/[0-9a-f]{8}/)"
)


@dataclass
class RequirementsFiles:
    """All that some requirements files say."""

    overridden: Collection[str] = ()
    """The packages that the user overrides, and so has decided where to take from."""
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    hashes: list[tuple[str, str]] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    requires_python: list[str] = field(default_factory=list)
    cuda: str | None = None
    cudnn: str | None = None
    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    no_index: bool = False
    indexes: list[ProjectIndex] = field(default_factory=list)
    """Those that a ``pyproject.toml`` names."""
    _notes: dict[str, list[str]] = field(default_factory=dict)
    """A sentence, or the start of one and what to list after it."""
    _unknown: list[str] = field(default_factory=list)
    """The packages of a freeze that conda built, and that are in no table."""
    _entries: int = 0
    _seen: set[tuple[Path, str, bool]] = field(default_factory=set)

    @property
    def ignored(self) -> list[str]:  # ALIAS
        return self.notes

    @property
    def notes(self) -> list[str]:
        """A sentence for each kind of thing that is not carried over as written."""
        return [
            f"{start}: {', '.join(dict.fromkeys(names))}." if names else start
            for start, names in self._notes.items()
        ]

    def read(self, path: Path, *, as_constraints: bool = False) -> None:
        """Add a file, and the files that it includes. ``pyproject.toml[train]`` adds an extra."""
        if re.match(r"https?:/", str(path)):
            raise BadInputError("-r takes a file on this machine, not a URL.", "Download it first.")
        path, extras = _with_extras(path)
        if (key := (Path(os.path.realpath(path)), extras, as_constraints)) in self._seen:
            return None
        self._seen.add(key)
        if len(self._seen) > MAX_FILES:
            raise BadInputError(f"More than {MAX_FILES} requirements files include each other.")
        if path.name.lower() in _UNREAD:
            raise BadInputError(
                f"-r reads requirements.txt, pyproject.toml and environment.yml, not {path.name}.",
                "Give the project's folder as a requirement, or export a requirements.txt.",
            )
        is_yaml = path.suffix.lower() in _YAML_SUFFIXES
        text = read_text(path, MAX_YAML_BYTES) if is_yaml else read_text(path)
        with prefix_errors(path):
            if is_yaml:
                return self._add(conda_environment.from_environment(text), path, as_constraints)
            if path.suffix.lower() == ".toml":
                names = re.findall(r"[^\s,]+", extras)
                return self._add(from_pyproject(text, names, path.parent), path, as_constraints)
            if conda_environment.is_export(text):
                listed = conda_environment.from_export(line for _, line in logical_lines(text))
                return self._add(listed, path, as_constraints)
            lines = list(logical_lines(text))
        for number, line in lines:
            with prefix_errors(f"{path}, line {number}"):
                # For pip, a requirement's path starts at the current folder.
                self._line(line, path, Path(), as_constraints)
        with prefix_errors(path):
            return self._refuse_unknown([], "write only its name and version")

    def _refuse_unknown(self, names: Iterable[str], how_to_keep: str) -> None:
        if unknown := [name for name in (*names, *self._unknown) if name not in self.overridden]:
            raise unknown_packages_error(unknown, how_to_keep)

    def _add(self, declared: DeclaredDependencies, path: Path, as_constraints: bool) -> None:
        for line in _cleaned([*declared.lines, *declared.unknown.values()]):
            self._line(line, path, path.parent, as_constraints)
        is_yaml = path.suffix.lower() in _YAML_SUFFIXES
        how_to_keep = "move it under `- pip:`" if is_yaml else "give it the build string pypi_0"
        self._refuse_unknown(declared.unknown, how_to_keep)
        self.constraints += Request.parse(constraints=declared.constraints).constraints
        self.overrides += Request.parse(overrides=declared.overrides).overrides
        self.apt += declared.apt
        self.indexes += declared.indexes
        if stated := (declared.requires_python or "").strip():
            self.requires_python.append(parse_python_range(stated))
        self.cuda, self.cudnn = declared.cuda or self.cuda, declared.cudnn or self.cudnn
        for note in declared.notes:
            self._note(path, note)
        for start, name in declared.changed:
            self._note(path, start, name)

    def _note(self, path: Path, start: str, *names: str) -> None:
        self._notes.setdefault(f"{path}: {start}", []).extend(names)

    def _line(self, line: str, path: Path, folder: Path, as_constraint: bool) -> None:
        self._entries += 1
        if self._entries > _MAX_ENTRIES:
            raise BadInputError(f"The files have more entries than the limit, {_MAX_ENTRIES:,}.")
        is_editable, line = split_editable(line)
        if line.startswith("-"):
            return self._options(line, path, as_constraint)
        text, *options = re.split(r"\s(?=--[a-z]|-[fi]\s)", line, maxsplit=1)
        if len(text := text.strip()) > _MAX_REQUIREMENT:
            raise BadInputError(f"It is longer than the limit, {_MAX_REQUIREMENT:,} characters.")
        check_spelling(text := remove_legacy_wildcards(text))
        text = "-e " * is_editable + located(self._without_conda_path(text, path), folder)
        item = _plain(text)
        if item is None:
            Request.parse([text])
        elif not (item := self._installable(item, path)):
            return None
        (self.constraints if as_constraint else self.requirements).append(str(item or text))
        if len(self.requirements) + len(self.constraints) > MAX_REQUIREMENTS:
            raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")
        for name, value in split_options("".join(options)):
            self._own_option(name, value, item or (item := parse_requirement(text)), path)
        return None

    def _own_option(self, name: str, value: str, item: Requirement, path: Path) -> None:
        if name != "--hash":
            self._note(path, "After a requirement, these options have no effect", name)
        elif not (digest := re.fullmatch(r"sha256:([0-9a-f]{64})", value.lower())):
            shown = quoted(f"--hash={value}")
            raise BadInputError(f"{shown} cannot follow a requirement.", "Only sha256 is checked.")
        else:
            self.hashes.append((item.name, digest[1]))

    def _without_conda_path(self, text: str, path: Path) -> str:
        found = _CONDA_BUILT.match(text)
        place = re.split(r"#|\s*;", text.partition("file://")[2])[0]
        if not found or os.path.exists(unquote(place.strip())):
            return text
        name = canonicalize_name(found[1])
        row = GLOBAL.naming(name)
        if row and row.kind == "system":
            return name
        if not is_on_both(name):
            self._unknown.append(name)
        if wheel := re.search(r"/[\w.]+-([0-9][\w.]*)-[^/]+\.whl", text):
            return f"{name}=={wheel[1]}"
        start = "These name a folder that conda built them in, and no version, so any will do"
        self._note(path, start, name)
        return name

    def _installable(self, item: Requirement, path: Path) -> Requirement | None:
        """What to install for a line. A freeze also lists what belongs to its machine."""
        row = None if item.url else GLOBAL.naming(item.name)
        pin = SERIES_PIN.fullmatch(str(item.specifier))
        if item.name == "python" and not item.url:
            self.requires_python.append(f"=={pin[1]}.*" if pin else str(item.specifier))
        elif item.name in ("cudatoolkit", "pytorch-cuda") and pin:
            self.cuda = pin[1]
        elif item.name == "cudnn" and pin:
            self.cudnn = pin[1]
        elif row and row.kind == "system" and not item.marker:
            start = "These belong to conda or to an operating system, and are left out"
            self._note(path, start, item.name)
        elif row and row.kind == "stub" and row.becomes:
            self._note(path, f"{item.name} is a stub, so the image has {row.becomes} in its place.")
            return Requirement(row.becomes)
        else:
            return item
        return None

    def _options(self, line: str, path: Path, as_constraints: bool) -> None:
        for name, value in split_options(line):
            if name in ("--requirement", "--constraint"):
                if "://" in value:
                    raise BadInputError(
                        f"{name} takes a file on this machine, not a URL.", "Download it first."
                    )
                included = path.parent / value.removeprefix("file:")
                self.read(included, as_constraints=as_constraints or name == "--constraint")
            elif name == "--index-url":
                self.index_url = value
            elif name == "--extra-index-url":
                self.extra_index_urls.append(value)
            elif name == "--find-links":
                beside = "://" not in value and os.path.exists(path.parent / value)
                self.find_links.append(str(path.parent / value) if beside else value)
            elif name == "--trusted-host":
                self.trusted_hosts.append(value)
            elif name == "--no-index":
                self.no_index = True
            elif name not in _ALREADY_SO:
                self._note(path, f"{name} has no effect in envbuild.")


def read_requirements_files(
    paths: Iterable[Path], *, overridden: Collection[str] = (), matrix: Matrix = GLOBAL
) -> RequirementsFiles:
    """Read the files given with ``-r``, and the files that they include."""
    files = RequirementsFiles(overridden)
    for path in paths:
        files.read(path)
    return files


def _with_extras(path: Path) -> tuple[Path, str]:
    found = re.fullmatch(r"(.*\.toml) *\[(.*)\]", str(path), re.IGNORECASE)
    return (Path(found[1]), found[2]) if found else (path, "")


def _cleaned(lines: Iterable[str]) -> Iterator[str]:
    return (line for text in lines for _, line in logical_lines(text))


def _plain(text: str) -> Requirement | None:
    """A requirement of the index or of a wheel. A source tree is passed on as it is written."""
    is_wheel = re.search(r"\.whl([?#\s]|$)", text)
    if not is_wheel and re.match(r"-e |/|[a-z+]+://|[\w.-]+ *(\[[^]]*\])? *@", text):
        return None
    return parse_requirement(text)


Requirements = RequirementsFiles  # ALIAS
