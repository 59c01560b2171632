"""Choose which of a folder's dependency files describe its environment.

Another tool's lock comes first. Then come pixi's manifest, a conda file, a Pipfile, and last pip's
files: the requirements files together with the project's own package.
"""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from envbuild.matrix.tables import Matrix
from envbuild.model.direct_requirement import parse_direct_reference
from envbuild.model.request import Request
from envbuild.projects.discovery.file_names import (
    classify_name,
    list_conda_files,
    list_files,
    list_requirements_files,
    read_text_or_nothing,
)
from envbuild.projects.discovery.python_package import PythonPackage, inspect_python_package
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import AmbiguousProjectError, BadInputError
from envbuild.util.output_manifest import read_manifest

# The locks that belong to a pyproject.toml. A pylock.toml is usually exported from one of the rest.
_PYPROJECT_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock")
_OTHER_LOCKS = ("pixi.lock", "conda-lock.yml", "conda-lock.yaml", "pipfile.lock")
_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg", "pixi.toml", "pipfile")
_PROJECT_ITSELF = "-e ."
_MAX_SUBFOLDERS = 200
_MAX_LISTED = 12


class FoundFiles(NamedTuple):
    """The files that describe a project, out of all the dependency files in its folder."""

    files: tuple[Path, ...]
    """The files to read as ``-r`` does."""
    requirements: tuple[str, ...]
    """``-e .`` if the project itself is installed."""
    candidates: tuple[Path, ...]
    notes: tuple[str, ...] = ()

    def describe(self, files_read: Iterable[Path]) -> list[str]:
        """Return sentences on which files were read and which were not.

        ``files_read`` also has the files that the chosen ones brought with them.
        """
        read = list(dict.fromkeys(os.path.relpath(path) for path in files_read))
        what = [", ".join(read)] if read else []
        if self.requirements:
            what.append("the project itself, as with `-e .`")
            read += [str(path) for path in self.candidates if path.name.lower() in _MANIFESTS[:3]]
        sentences = [f"Reading {', and '.join(what)}.", *self.notes]
        if self.requirements and self.files:
            flags = shlex.join(_as_arguments(self.files))
            sentences.append(f"To install only its dependencies, give {flags}")
        unread = [str(path) for path in self.candidates if str(path) not in read]
        if unread:
            names = ", ".join(unread[:_MAX_LISTED]) + (", ..." if unread[_MAX_LISTED:] else "")
            sentences.append(f"Passed over {names}. To choose the files yourself, use -r FILE.")
        return sentences


def find_dependency_files(folder: Path, matrix: Matrix) -> FoundFiles | None:
    """Return the files that describe the project in a folder, or None if it has none.

    Raise ``AmbiguousProjectError`` if nothing tells which of several files is meant.
    """
    files = list_files(folder)
    package = inspect_python_package(folder, files)
    conda_files = list_conda_files(folder)
    pip_files = list_requirements_files(folder)
    names = (*_PYPROJECT_LOCKS, "pylock.toml", *_OTHER_LOCKS, *_MANIFESTS, "constraints.txt")
    candidates = (*(files[name] for name in names if name in files), *conda_files, *pip_files)

    lock = _choose_lock(files, package)
    notes = [package.note] if package.note else []
    if lock:
        is_installed = package.is_installed and lock.name.lower() not in _OTHER_LOCKS
        requirements = (_PROJECT_ITSELF,) if is_installed else ()
        # Unlike the other locks, a pylock.toml does not bring its manifest along.
        locked = [lock]
        if (
            lock.name.lower() == "pylock.toml"
            and package.manifest
            and package.manifest.suffix == ".toml"
        ):
            locked.insert(0, package.manifest)
        notes.append(f"{lock} decides the versions, because a lock wins over the other files.")
        return FoundFiles(tuple(locked), requirements, candidates, tuple(notes))
    pixi_manifest = files.get("pixi.toml") or (package.manifest if package.uses_pixi else None)
    if pixi_manifest:
        return FoundFiles((pixi_manifest,), (), candidates)

    has_main_list = any(classify_name(path) in ("main", "gpu") for path in pip_files)
    has_manifest_list = bool(
        package.manifest and _read_requirements([package.manifest], matrix) != []
    )
    has_pip_project = has_manifest_list or has_main_list or "pipfile" in files
    environment = _choose_variant(conda_files, is_optional=has_pip_project)
    if environment:
        # A conda file may set up only Python and CUDA, and leave the packages to pip.
        pip_lists: list[Path] = []
        with suppress(AmbiguousProjectError):
            pip_lists = _choose_pip_files(pip_files, package, matrix, is_optional=True)
        with_manifest = [*pip_lists, *filter(None, [package.manifest])]
        if _is_covered(with_manifest, environment, matrix):
            return FoundFiles((environment,), (), candidates)
        chosen = [environment, *pip_lists]
    elif "pipfile" in files:
        return FoundFiles((files["pipfile"],), (), candidates)
    else:
        chosen = _choose_pip_files(pip_files, package, matrix, is_optional=has_manifest_list)

    is_listed = package.is_installed and _install_the_project(chosen, folder, matrix)
    # An installed project brings its own dependencies. A pyproject.toml also has settings to read.
    manifest = package.manifest
    is_toml_list = manifest and manifest.suffix.lower() == ".toml" and has_manifest_list
    if manifest and (is_toml_list or not package.is_installed):
        chosen.append(manifest)
    if not chosen and not package.is_installed:
        _refuse_if_files_are_elsewhere(folder, [*conda_files, *pip_files])
        return None
    requirements = (_PROJECT_ITSELF,) if package.is_installed and not is_listed else ()
    return FoundFiles(tuple(chosen), requirements, candidates, tuple(notes))


def _choose_lock(files: dict[str, Path], package: PythonPackage) -> Path | None:
    locks = [files[name] for name in (*_PYPROJECT_LOCKS, *_OTHER_LOCKS) if name in files]
    if len(locks) > 1:
        choices = [
            _as_arguments([lock], package.is_installed and lock.name.lower() in _PYPROJECT_LOCKS)
            for lock in locks
        ]
        raise AmbiguousProjectError(f"There are locks of several tools: {_join(locks)}.", choices)
    return locks[0] if locks else files.get("pylock.toml")


def _choose_variant(paths: Sequence[Path], *, is_optional: bool) -> Path | None:
    """Return the one conda file for an NVIDIA GPU. With ``is_optional``, its name must say so."""
    for purpose in ("gpu", "main") if is_optional else ("gpu", "main", "other"):
        fitting = _prefer_plainest([path for path in paths if classify_name(path) == purpose])
        if len(fitting) > 1:
            raise _several_files_error(fitting, [_as_arguments([path]) for path in fitting])
        if fitting:
            return fitting[0]
    return None


def _choose_pip_files(
    paths: Sequence[Path], package: PythonPackage, matrix: Matrix, *, is_optional: bool
) -> list[Path]:
    """Return the requirements files to read. With ``is_optional``, their names must be clear."""
    main = _prefer_plainest([path for path in paths if classify_name(path) == "main"])
    variants = [path for path in paths if classify_name(path) == "gpu"]
    if not (main or variants or is_optional):
        variants = [path for path in paths if classify_name(path) == "other"]
    if not variants:
        return main
    # A file for the GPU either repeats the main list, or adds to it.
    choices = [[path] if _is_covered(main, path, matrix) else [*main, path] for path in variants]
    if len(choices) > 1:
        arguments = [_as_arguments(choice, package.is_installed) for choice in choices]
        raise _several_files_error(variants, arguments)
    return choices[0]


def _prefer_plainest(paths: list[Path]) -> list[Path]:
    """Return only the file with the usual name, such as ``requirements.txt``, if there is one."""
    usual_names = ("requirements.lock", "requirements.txt", "environment.yml", "environment.yaml")
    nearest = [path for path in paths if len(path.parts) == min(len(p.parts) for p in paths)]
    for name in usual_names:
        for path in nearest:
            if path.name.lower() == name:
                return [path]
    return nearest


def _is_covered(lists: Sequence[Path], other: Path, matrix: Matrix) -> bool:
    """Return whether ``other`` names most packages in ``lists``, and so can replace them."""
    text = read_text_or_nothing(other).lower().replace("_", "-")
    words = set(re.findall(r"[a-z0-9][a-z0-9.-]*", re.sub(r"#.*", "", text)))
    # A broken file is no reason to refuse, if the project has another way to be set up.
    names = {requirement.name for requirement in _read_requirements(lists, matrix) or ()}
    # conda's names often differ by a prefix or a suffix, as pytorch and opencv do.
    named = [
        name for name in names if {name, f"py{name}", f"{name}-base", name.split("-")[0]} & words
    ]
    return 2 * len(named) > len(names) or not names


def _read_requirements(paths: Sequence[Path], matrix: Matrix) -> list[Requirement] | None:
    """Return the requirements in some files, or None if they cannot be read."""
    try:
        request = Request.parse(read_requirements_files(paths, matrix=matrix).requirements)
    except BadInputError:
        return None
    return list(map(Requirement, request.requirements))


def _install_the_project(paths: Sequence[Path], folder: Path, matrix: Matrix) -> bool:
    """Return whether files have a line such as ``-e .``, which decides how that is installed."""
    references = map(parse_direct_reference, _read_requirements(paths, matrix) or ())
    location = folder.absolute().as_uri()
    return any(
        each and (each.location, each.subdirectory) == (location, None) for each in references
    )


def _refuse_if_files_are_elsewhere(folder: Path, passed_over: Sequence[Path]) -> None:
    """Raise an error that lists the files that may be meant, here or one folder further down."""
    choices = [_as_arguments([path]) for path in passed_over]
    subfolders = sorted(p for p in folder.glob("*") if not p.name.startswith(".") and p.is_dir())
    # A build context that was rendered here has requirements files of its own.
    rendered = {name.partition("/")[0] for name in read_manifest(folder)}
    for subfolder in subfolders[:_MAX_SUBFOLDERS]:
        files = list_files(subfolder)
        if "pyvenv.cfg" in files or subfolder.name in rendered:
            continue
        for name in ("environment.yml", "environment.yaml", "requirements.txt", "pyproject.toml"):
            if name in files and files[name] not in passed_over:
                choices.append(_as_arguments([files[name]]))
    if choices:
        message = "No dependency file here is clearly the project's own."
        raise AmbiguousProjectError(message, choices[:_MAX_LISTED])


def _several_files_error(paths: Sequence[Path], choices: list[list[str]]) -> AmbiguousProjectError:
    message = f"Several files could be the project's dependencies: {_join(paths)}."
    return AmbiguousProjectError(message, choices[:_MAX_LISTED])


def _as_arguments(paths: Sequence[Path], with_project: bool = False) -> list[str]:
    words = [word for path in paths for word in ("-r", str(path))]
    # In `repro`, the short form -e means something else.
    return [*words, "--editable", "."] if with_project else words


def _join(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:_MAX_LISTED]))
