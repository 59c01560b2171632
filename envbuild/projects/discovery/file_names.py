"""Tell from a dependency file's name what it is for, as in ``requirements-dev.txt``."""

import os
import re
from pathlib import Path
from typing import Literal

from envbuild.projects.documents import MAX_YAML_BYTES
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text

Purpose = Literal["main", "gpu", "other", "aside"]
"""``main`` is the project's own list. ``gpu`` is its variant or addition for NVIDIA GPUs. ``aside``
is for tests, tools or other hardware. ``other`` is any name that says none of this."""

_REQUIREMENTS_WORD = re.compile(r"(?<![a-z])(require?ments?|requires|reqs?)(?![a-z])")
_CONDA_DEPENDENCIES = re.compile(r"^dependencies\s*:", re.MULTILINE | re.IGNORECASE)
# These also have a list named dependencies.
_OTHER_YAML_FILES = ("chart", "pubspec", "meta", "galaxy", "shard", "conda-lock", "pnpm-lock")
_REQUIREMENTS_FOLDERS = ("requirements", "reqs")
_CONDA_FOLDERS = ("env", "envs", "environment", "environments", "conda")
_MAX_FILES_PER_FOLDER = 200

_PLAIN_WORDS = re.compile(
    r"require?ments?|requires|reqs?|pip|python|conda|(conda)?(env|enviro?n?ment)s?|"
    r"base|main|common|core|default|runtime|prod|production|install"
)
_GPU_WORDS = re.compile(r"gpu|cuda[0-9]*|cu[0-9]+|nvidia|linux(64)?|ubuntu[0-9]*")
_ASIDE_WORDS = re.compile(
    r"dev|devel|develop|development|tests?|testing|docs?|documentation|readthedocs|rtd|lint|"
    r"linting|format|style|typing|mypy|ci|build|release|optional|opt|extras?|examples?|"
    r"constraints?|cpu|cpuonly|nogpu|rocm[0-9]*|amd|mac|macos|osx|darwin|apple|mps|m1|win|win64|"
    r"windows|xpu|intel|npu|ascend|hpu|tpu|directml|dml|arm|arm64|aarch64|jetson|old|legacy"
)


def classify_name(path: Path) -> Purpose:
    """Return what a requirements file or a conda file is for, judging by its name."""
    words = re.findall(r"[a-z0-9]+", path.stem.lower())
    qualifiers = [word for word in words if not _PLAIN_WORDS.fullmatch(word)]
    if any(_ASIDE_WORDS.fullmatch(word) for word in qualifiers):
        return "aside"
    if not qualifiers or qualifiers == ["lock"]:
        return "main"
    # The digits of a version, as in cuda-12.1, say nothing more.
    names = [word for word in qualifiers if not word.isdecimal()]
    return "gpu" if names and all(map(_GPU_WORDS.fullmatch, names)) else "other"


def list_files(folder: Path) -> dict[str, Path]:
    """Return a folder's files by their names in lower case, in alphabetical order."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    # Of two names that differ only in case, the one in lower case sorts last, and wins.
    return {name.lower(): folder / name for name in names if os.path.isfile(folder / name)}


def list_requirements_files(folder: Path) -> list[Path]:
    """Return the files in pip's format in a folder, and in its ``requirements`` subfolder."""
    paths = [path for name, path in list_files(folder).items() if _REQUIREMENTS_WORD.search(name)]
    for subfolder in _find_subfolders(folder, _REQUIREMENTS_FOLDERS):
        paths += list_files(subfolder).values()
    compiled = {path.with_suffix("") for path in paths if path.suffix.lower() == ".txt"}
    return [
        path
        for path in paths
        if not path.name.startswith(".")
        if path.suffix.lower() in (".txt", ".pip", ".lock")
        or (path.suffix.lower() == ".in" and path.with_suffix("") not in compiled)
    ]


def list_conda_files(folder: Path) -> list[Path]:
    """Return the conda environment files in a folder, and in a subfolder such as ``envs``."""
    paths: list[Path] = []
    for each in [folder, *_find_subfolders(folder, _CONDA_FOLDERS)]:
        files = [p for name, p in list_files(each).items() if name.endswith((".yml", ".yaml"))]
        paths += filter(_is_conda_file, files[:_MAX_FILES_PER_FOLDER])
    return paths


def read_text_or_nothing(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return read_text(path, MAX_YAML_BYTES)
    except BadInputError:
        return ""


def _is_conda_file(path: Path) -> bool:
    stem = path.stem.lower()
    if stem == "environment":
        # If this file is broken, its reader must say so.
        return True
    if stem.startswith(".") or stem.endswith("conda-lock") or stem in _OTHER_YAML_FILES:
        return False
    return bool(_CONDA_DEPENDENCIES.search(read_text_or_nothing(path)))


def _find_subfolders(folder: Path, names: tuple[str, ...]) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.name.lower() in names and p.is_dir())
    except OSError:
        return []
