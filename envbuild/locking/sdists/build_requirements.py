"""What a source needs in order to be built and used, read without running any of it."""

import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuild.indexes.source_archive import Member
from envbuild.locking.solvers.resolvelib_solver import parsed
from envbuild.matrix.tables import GLOBAL
from envbuild.model.lock import Cuda
from envbuild.projects.metadata.setup_py import Script
from envbuild.projects.metadata.source_metadata import (
    Texts,
    declared,
    lines_of,
    read_pyproject,
    table,
)
from envbuild.util.errors import BadInputError
from envbuild.util.progress import human_size

COMPILED = re.compile(r"\.(c|cc|cpp|cxx|cu|f|f90|pyx|rs)$", re.IGNORECASE)
_DESCRIBING = re.compile(r"(\.(py|txt|in|toml|cfg)|PKG-INFO|VERSION)$")
_MAX_TEXT = 2**20
_MAX_TEXTS, _MAX_UNPACKED, _MAX_FILES = 200e6, 4e9, 200_000
# What scripts import to build with, from before there was a place to declare it.
_TOOLS = {
    "Cython": ("cython<3; python_version<'3.12'", "cython"),
    "skbuild": ("scikit-build", "cmake", "ninja"),
    **{name: (name,) for name in ("numpy", "pybind11", "cffi", "packaging", "psutil", "six")},
    **{name: (name,) for name in ("requests", "setuptools_scm", "cmake", "ninja")},
}
_PACKAGE_OF = {"yaml": "pyyaml", "PIL": "pillow", "sklearn": "scikit-learn", "git": "gitpython"}
# Later releases dropped parts of pkg_resources and spellings of setup.cfg that old scripts use.
_OLDER_SETUPTOOLS = ("setuptools<70; python_version<'3.13'", "setuptools<80")
# Idioms of a script, and the Python that did away with each.
_ENDED = (
    (r"(?m)^import imp$|SafeConfigParser|\.readfp\(|use_2to3", "<3.12"),
    (r"exec\([\s\S]{0,300}return locals\(\)\[", "<3.13"),
)


class Description(NamedTuple):
    name: str | None
    version: str | None
    python: str
    """A specifier."""
    requires: tuple[str, ...]
    build_requires: tuple[str, ...]
    cuda: Cuda | None
    """``required`` where its script declares a CUDA extension, ``optional`` where it might."""
    compiled: bool
    imports: tuple[str, ...] = ()
    """What else its script imports, spelt as packages are."""


def describe(texts: Texts) -> Description:
    """Raises ``BadInputError`` with the end of a sentence that says why it cannot be built."""
    if "setup.py" not in texts and "pyproject.toml" not in texts:
        raise BadInputError("it has neither a setup.py nor a pyproject.toml")
    pyproject, script = read_pyproject(texts), Script(texts.get("setup.py", ""))
    stated, cuda = declared(texts, pyproject, script), _cuda(texts, script)
    tools = [*_backend(pyproject, texts), *(stated.setup_requires or ())]
    tools += _imported(script, compiles_cuda=cuda is not None)
    tools = [re.sub(r"^oldest.supported.numpy.*", "numpy", text) for text in tools]
    # An extension runs only with the framework that it was built against.
    frameworks = [i.name for i in parsed(tools) if GLOBAL.framework_named(i.name) and not i.marker]
    return Description(
        _name(stated.name),
        valid_version(stated.version),
        _pythons(stated.python, texts),
        tuple(dict.fromkeys(map(str, parsed([*(stated.requires or ()), *frameworks])))),
        tuple(dict.fromkeys(str(item) for item in parsed(tools) if not item.url)),
        cuda,
        any(map(COMPILED.search, texts)),
        tuple(sorted(_other_imports(script, texts))),
    )


def valid_version(text: str | None) -> str | None:
    with suppress(InvalidVersion):
        return str(Version(text or ""))
    return None


def _name(text: str | None) -> str | None:
    with suppress(InvalidName):
        return canonicalize_name((text or "").replace(" ", "-"), validate=True)
    return None


def _pythons(stated: str | None, texts: Texts) -> str:
    scripts = texts.get("setup.py", "") + texts.get("versioneer.py", "")
    caps = ",".join(cap for pattern, cap in _ENDED if re.search(pattern, scripts))
    with suppress(InvalidSpecifier):
        return str(SpecifierSet(stated or "") & caps)
    return caps


def _backend(pyproject: dict[str, Any], texts: Texts) -> list[str]:
    script = texts.get("setup.py", "")
    listed = list(lines_of(table(pyproject, "build-system").get("requires"), texts))
    is_old = "pkg_resources" in script or not (listed or "project" in pyproject)
    found = (
        listed if table(pyproject, "build-system").get("build-backend") else [*listed, "setuptools"]
    )
    found += ["wheel"] if any(item.name == "setuptools" for item in parsed(found)) else []
    found += _OLDER_SETUPTOOLS if is_old else ()
    # This backend asks for its tools only once it runs.
    found += ["cmake", "ninja"] if any(i.name == "scikit-build-core" for i in parsed(found)) else []
    return [*found, *(["setuptools<58"] if "use_2to3" in script else [])]


def _imported(script: Script, *, compiles_cuda: bool) -> Iterator[str]:
    frameworks = {f.module: f.name for f in GLOBAL.frameworks.values()}
    frameworks |= {name: name for f in GLOBAL.frameworks.values() for name in f.companions}
    for module, deferred in sorted(script.imports()):
        yield from _TOOLS.get(module, ())
        if module in frameworks and (compiles_cuda or not deferred):
            yield frameworks[module]


def _other_imports(script: Script, texts: Texts) -> set[str]:
    own = {re.split(r"[/.]", name.removeprefix("src/"))[0] for name in texts}
    modules = {found.module for found in script.imports() if not found.deferred}
    others = modules - own - _TOOLS.keys() - sys.stdlib_module_names - {"setuptools", "pip"}
    return {_PACKAGE_OF.get(module) or canonicalize_name(module) for module in others}


def _cuda(texts: Texts, script: Script) -> Cuda | None:
    """A repository often holds kernels that its own script has nothing to do with."""
    if not any(name.endswith(".cu") for name in texts):
        return None
    code = re.sub(r"(?m)^\s*#.*", "", texts.get("setup.py", ""))
    if "CUDAExtension" in code:
        return "optional" if script.is_opt_in("CUDAExtension") else "required"
    scripts = code + texts.get("CMakeLists.txt", "")
    return "optional" if re.search(r"(?i)nvcc|\bcuda\b|cuda_(home|path)|\.cu\b", scripts) else None


def texts_of(members: Mapping[str, Member], subdirectory: str | None) -> Texts:
    start = f"{subdirectory}/" if subdirectory else ""
    texts = {name: "" for name in members if name.startswith(start)}
    held = 0
    # Build scripts lie at the top, and must be read before data files reach the limit.
    for name in sorted(texts, key=lambda name: (name.count("/"), name.endswith(".txt"))):
        if _DESCRIBING.search(name) and not members[name].link and held < _MAX_TEXTS:
            texts[name] = _decoded(members[name].read(_MAX_TEXT))
            held += len(texts[name])
    return _below(texts, subdirectory)


def texts_in(path: Path, subdirectory: str | None) -> Texts:
    """Those of an archive, whose one folder at the top is no part of their names."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as zipped:
                files = (info for info in zipped.infolist() if not info.is_dir())
                found = _read((i.filename, i.file_size, partial(zipped.open, i)) for i in files)
        else:
            with tarfile.open(path) as archive:
                members = (member for member in archive if member.isfile())
                found = _read((m.name, m.size, partial(archive.extractfile, m)) for m in members)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise BadInputError("it is not a zip or tar archive, or is damaged") from error
    except (EOFError, OSError, RuntimeError) as error:
        raise BadInputError(f"it cannot be read ({error})") from error
    tops = {name.partition("/")[0] for name in found}
    is_wrapped = len(tops) == 1 and not tops & found.keys()
    return _below(_below(found, tops.pop()) if is_wrapped else found, subdirectory)


def _read(files: Iterable[tuple[str, int, Any]]) -> dict[str, str]:
    found: dict[str, str] = {}
    unpacked = held = 0
    for name, size, opened in files:
        unpacked += size
        if unpacked > _MAX_UNPACKED or len(found) > _MAX_FILES:
            limits = f"{human_size(_MAX_UNPACKED)} or {_MAX_FILES:,} files"
            raise BadInputError(f"it unpacks to more than the limit of {limits}")
        content = (
            opened().read(_MAX_TEXT) if _DESCRIBING.search(name) and held < _MAX_TEXTS else b""
        )
        held += len(content)
        found[name.removeprefix("./")] = _decoded(content)
    return found


def _below(texts: Texts, folder: str | None) -> Texts:
    start = f"{folder}/" if folder else ""
    return {name.removeprefix(start): t for name, t in texts.items() if name.startswith(start)}


def _decoded(content: bytes) -> str:
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return content[:_MAX_TEXT].decode(encoding, "replace").replace("\r\n", "\n")
