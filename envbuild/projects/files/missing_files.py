"""Finding the left-out file that an error message misses, and saying how to include it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePosixPath

from envbuild.projects.files.file_selection import PROJECT_FILE, Omission, is_environment

_MAX_SEARCHED = 20_000
_MAX_NAMED = 5
_MODULE_SUFFIXES = (".py", ".so", ".pyx")
_NO_MODULE = re.compile(r"No module named '?([\w.]+)")
_NO_NAME = re.compile(
    r"cannot import name '?(\w+)'?(?: from (?:partially initialized module )?'([\w.]+)')?"
)
_NO_FILE = re.compile(
    r"(?i)no such file|not found|(cannot|can't|could not) (open|find|be found)|(not|n't) exist"
)
_PATH = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([\w./+-]*[./][\w./+-]*\w)""")


def find_missing_files(error: str, left_out: Mapping[Path, Omission]) -> dict[Path, Omission]:
    """Return the left-out files that an error's text reports as missing modules or files."""
    modules = [name.split(".") for name in _NO_MODULE.findall(error)]
    for name, package in _NO_NAME.findall(error):
        modules.append(f"{package}.{name}".lstrip(".").split("."))
    paths = []
    for line in filter(_NO_FILE.search, error.splitlines()):
        paths += [PurePosixPath("".join(groups)) for groups in _PATH.findall(line[:2000])]
    if not modules and not paths:
        return {}

    candidates = dict(_each_file(left_out))
    missed = []
    for module in modules:
        missed += _files_of_module(module, list(candidates))
    for path in paths:
        missed += _files_at(path, list(candidates))
    return {path: candidates[path] for path in missed}


def missing_file_hint(error: str, left_out: Mapping[Path, Omission]) -> str | None:
    """Return advice on the left-out files that an error misses, or None if it misses none."""
    missed = find_missing_files(error, left_out)
    return include_hint(missed) if missed else None


def include_hint(files: Mapping[Path, Omission]) -> str:
    """Say why the first of these files was left out, and how to include them."""
    first, reason = next(iter(files.items()))
    cause = f"{shown_path(first)} was left out because {reason}."
    if reason in (Omission.OUTSIDE_LINK, Omission.UNREADABLE, Omission.PRIVATE):
        return cause
    flags = [f"--include {shlex.quote(shown_path(path))}" for path in islice(files, _MAX_NAMED)]
    if len(files) > _MAX_NAMED:
        flags.append(f"(and {len(files) - _MAX_NAMED} more)")
    return (
        f"{cause} To include it, add {' '.join(flags)}, or list it under include in {PROJECT_FILE}."
    )


def display_path(path: Path) -> str:
    """Return a path as the user would type it here."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return os.fsencode(path).decode(errors="replace")


def _each_file(left_out: Mapping[Path, Omission]) -> Iterator[tuple[Path, Omission]]:
    for path, reason in left_out.items():
        if os.path.islink(path) or not os.path.isdir(path):
            yield path, reason
        elif reason != Omission.ENVIRONMENT:
            yield from ((file, reason) for file in islice(_files_below(path), _MAX_SEARCHED))


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, subfolders, files in os.walk(folder):
        subfolders[:] = sorted(n for n in subfolders if not is_environment(Path(parent, n)))
        yield from (Path(parent, name) for name in sorted(files))


def _files_of_module(module: list[str], candidates: list[Path]) -> list[Path]:
    """Return a module's file or a package's files, but no deeper copy such as one in build/."""
    by_location: dict[Path, list[Path]] = {}
    for path in candidates:
        if path.suffix not in _MODULE_SUFFIXES:
            continue
        # A compiled module has tags in its name: fast.cpython-312-x86_64-linux-gnu.so.
        as_module = path.with_name(path.name.partition(".")[0] or path.name)
        for location in (as_module, *path.parents):
            is_in_project = not Path.cwd().is_relative_to(location)
            if list(location.parts[-len(module) :]) == module and is_in_project:
                by_location.setdefault(location, []).append(path)
                break
    if not by_location:
        return []
    return by_location[min(by_location, key=lambda location: len(location.parts))]


def _files_at(missing: PurePosixPath, candidates: list[Path]) -> list[Path]:
    """Return the file whose path ends most like one from a container."""
    namesakes = [path for path in candidates if path.name == missing.name]

    def likeness(path: Path) -> tuple[int, int]:
        pairs = zip(reversed(path.parts), reversed(missing.parts), strict=False)
        return sum(ours == theirs for ours, theirs in pairs), -len(path.parts)

    return [max(namesakes, key=likeness)] if namesakes else []


missed_files = find_missing_files  # ALIAS
shown_path = display_path  # ALIAS
