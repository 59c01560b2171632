"""Select the files that an editable package's extensions are compiled from: select_inputs.py

It reads the source in /opt/envbuild-source, runs none of it, and writes a smaller source to
/opt/envbuild-inputs. Most Python code is left out of that, so the engine's cache keeps the step
that compiles it when such code is edited. The whole source is then built on top of the compiled
files. If this script leaves out a file that the build needs, that only costs time.
"""

import hashlib
import io
import json
import re
import tarfile
import tempfile
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path, PurePosixPath

from build_wheel import (
    BUILD_DIR_BACKENDS,
    INPUTS_FOLDER,
    SOURCE_FOLDER,
    read_build_backend,
    unpack_archive,
)

COMPILER_INPUT = re.compile(
    r"\.(c|cc|cpp|cxx|cu|f|f90|pyx|rs|s|ptx|h|hh|hpp|hxx|cuh|inl|inc|ipp|tcc|def|pxd|pxi|pyf"
    r"|i|in|tp|cmake|a|so)$",
    re.IGNORECASE,
)
BUILD_SCRIPT = re.compile(r"(^|/)(setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt|Makefile)$")
BUILD_DATA = re.compile(
    r"(^|/)(meson[._]\w+(\.txt)?|Cargo\.(toml|lock)|requirements[^/]*(/[^/]+)?\.txt|LICEN[CS]E[^/]*"
    r"|(?i:_*(version|about)_*(\.py|\.txt)?))$"
)
# Build scripts commonly read these lines from an __init__.py.
METADATA_LINE = re.compile(
    rb"""(?m)^(?:(?:__\w+__|VERSION)[\w: ]*= *["'][^"'\n]*["']"""
    rb"|from \.\w*(?:version|about)\w* import [\w, ]+(?=\s*$))"
)


def find_setup_imports(source: Path) -> set[str]:
    """Return the source's own modules that setup.py imports, directly or not."""
    finder = ModuleFinder([str(source), str(source / "src")])
    # ModuleFinder fails on namespace packages, and on the syntax of other Python versions.
    with suppress(Exception):
        finder.run_script(str(source / "setup.py"))
    files = (getattr(module, "__file__", None) for module in finder.modules.values())
    return {Path(file).relative_to(source).as_posix() for file in files if file}


def collect_words(source: Path, names: set[str]) -> set[str]:
    """Return every word in these files that could be a file name or a part of a package name."""
    words = set()
    for name in names:
        with suppress(OSError):
            text = (source / name).read_text("utf-8", "replace")
            words |= {*re.findall(r"[\w.+-]+", text), *re.findall(r"\w+", text)}
    return words


def select_files(source: Path) -> dict[str, Path | bytes]:
    """Return each file to keep, or placeholder content for it, by its relative path."""
    paths = {path.relative_to(source).as_posix(): path for path in source.rglob("*")}
    files = {name for name, path in paths.items() if path.is_symlink() or path.is_file()}
    scripts = set(filter(BUILD_SCRIPT.search, files)) | (find_setup_imports(source) & files)
    script_words = collect_words(source, scripts)
    # Meson wants every Python file that it installs to exist, and reads none of them.
    meson_words = collect_words(source, {name for name in files if name.endswith("meson.build")})
    mentioned = script_words | meson_words
    selected: dict[str, Path | bytes] = {}
    for name in files:
        path = paths[name]
        if name in scripts or COMPILER_INPUT.search(name) or BUILD_DATA.search(name):
            selected[name] = path
        elif path.name == "__init__.py" or path.name not in mentioned:
            continue
        elif path.suffix in (".md", ".rst") or (
            path.suffix == ".py" and path.name not in script_words
        ):
            # The build needs this file to exist, but its text does not affect the extensions.
            selected[name] = b""
        else:
            selected[name] = path
    # Keep the folders too. A package gets an __init__.py with only its metadata lines.
    folders = {str(parent) for name in selected for parent in PurePosixPath(name).parents}
    for name in paths.keys() - files:
        if name in folders or paths[name].name in mentioned:
            selected[name] = paths[name]
            package = f"{name}/__init__.py"
            if package in files and package not in selected:
                lines = METADATA_LINE.findall(paths[package].read_bytes())
                selected[package] = b"".join(line + b"\n" for line in lines)
    return selected


def write_tar(selected: dict[str, Path | bytes], path: Path) -> None:
    """Write the selected files to a tar archive that is the same for the same contents."""
    with tarfile.open(path, "w") as archive:
        for name, content in sorted(selected.items()):
            if isinstance(content, Path):
                archive.add(content, f"source/{name}", recursive=False, filter=without_time)
            else:
                info = tarfile.TarInfo(f"source/{name}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def without_time(info: tarfile.TarInfo) -> tarfile.TarInfo:
    """Clear a tar member's modification time."""
    info.mtime = 0
    return info


def main() -> None:
    recipe = json.loads((SOURCE_FOLDER / "recipe.json").read_text())
    INPUTS_FOLDER.mkdir()
    archive = INPUTS_FOLDER / "inputs.tar"
    with tempfile.TemporaryDirectory() as folder:
        source = unpack_archive(SOURCE_FOLDER / recipe["file"], Path(folder))
        # Any other backend would compile everything again in the second build.
        is_worthwhile = read_build_backend(source) in ("setuptools", *BUILD_DIR_BACKENDS)
        write_tar(select_files(source) if is_worthwhile else {}, archive)
    with archive.open("rb") as file:
        recipe |= {"file": archive.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    (INPUTS_FOLDER / "recipe.json").write_text(json.dumps(recipe, sort_keys=True))


if __name__ == "__main__":
    main()
