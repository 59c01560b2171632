"""An environment's interpreter, and the folders that it imports from.

It is started without ``site``, which would run its packages' ``.pth`` files.
"""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from envbuild.matrix.versions import series
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.process import capture

Via = Literal["site", "system", "user", "path", "link"]
"""``system`` is where the operating system installs, and ``link`` what a ``.pth`` file adds."""

_PROBE = """
import sys
del sys.path[0]
import os
kind = "PyPy" if "PyPy" in sys.version else "t" if "t" in getattr(sys, "abiflags", "") else ""
machine = os.uname()[4] if hasattr(os, "uname") else ""
release = "%d.%d.%d" % sys.version_info[:3]
for value in ("envbuild", release, kind, sys.platform, machine, sys.executable, sys.prefix):
    print(value)
"""
_KINDS = {"PyPy": "PyPy", "t": "the free-threaded build"}
_SYSTEMS = {"darwin": "macOS", "win32": "Windows"}
_PATIENCE = 60


class Folder(NamedTuple):
    path: Path
    via: Via


class Interpreter(NamedTuple):
    release: str
    prefix: Path
    """Of the installation, which a virtual environment rests on."""
    venv: Path | None = None
    kind: str | None = None
    """Set unless it is the usual CPython."""
    platform: str | None = None
    """Set unless it is for x86-64 Linux."""
    starts: bool = True

    @property
    def series(self) -> str:
        return series(self.release)

    @property
    def sees_prefix(self) -> bool:
        shared = self.venv and _settings(self.venv).get("include-system-site-packages", "")
        return self.venv is None or str(shared).lower() == "true"


def find(given: str) -> Interpreter:
    """From an interpreter, its name on the PATH, or an environment's folder."""
    named = os.path.expanduser(given)
    places = (f"{named}/bin/python", f"{named}/bin/python3", named) if named else ()
    for program in filter(None, map(shutil.which, places)):
        if found := _asked(program):
            return found
    # One from another machine, or whose Python was removed, still has its records.
    path = Path(os.path.abspath(named))
    is_program = re.fullmatch(r"python[0-9.]*(\.exe)?", path.name)
    for folder in (path, *(path.parents[:2] if is_program else ())) if named else ():
        if found := _recorded(folder):
            return found
    raise BadInputError(
        f"{quoted(given)} is neither a Python that starts nor an environment's folder.",
        "Name one like .venv or .venv/bin/python",
    )


def folders_of(python: Interpreter) -> list[Folder]:
    """In the order of the import path, less the standard library."""
    listed = os.environ.get("PYTHONPATH", "").split(os.pathsep) if python.starts else []
    found = [Folder(Path(os.path.abspath(text)), "path") for text in listed if text]
    sites = list(_sites(python.venv, python.series)) if python.venv else []
    if python.sees_prefix:
        sites += [*_user_sites(python), *_sites(python.prefix, python.series)]
    for site in sites:
        found += [site, *(Folder(path, "link") for path in _linked(site.path))]
    first = {os.path.realpath(folder.path): folder for folder in reversed(found)}
    return [f for f in dict.fromkeys(found) if f in first.values() and os.path.exists(f.path)]


def _asked(program: str) -> Interpreter | None:
    lines = capture(
        [program, "-S", "-E", "-B", "-c", _PROBE], timeout=_PATIENCE
    ).stdout.splitlines()
    if len(lines) < 7 or lines[-7] != "envbuild":
        return None
    release, kind, system, machine, executable, prefix = lines[-6:]
    # Not resolved: a virtual environment's python is a link to another's.
    venv = next((p for p in Path(executable).parents[:2] if os.path.isfile(p / "pyvenv.cfg")), None)
    home = _settings(venv).get("home") if venv else None
    # From Python 3.14 on, the prefix is the virtual environment's even without `site`.
    base = Path(home).parent if home and Path(prefix) == venv else Path(prefix)
    platform = _SYSTEMS.get(system) or (None if machine == "x86_64" else machine)
    return Interpreter(release, base, venv, _KINDS.get(kind), platform)


def _recorded(folder: Path) -> Interpreter | None:
    settings = _settings(folder)
    conda = (path.name[len("python-") :] for path in folder.glob("conda-meta/python-[0-9]*.json"))
    stated = settings.get("version") or settings.get("version_info") or next(conda, "")
    if not (release := re.match(r"[0-9]+\.[0-9]+(\.[0-9]+)?", stated)):
        return None
    platform = "Windows" if os.path.isdir(folder / "Lib/site-packages") else None
    venv = folder if settings else None
    return Interpreter(release[0], folder, venv, None, platform, starts=False)


def _settings(venv: Path) -> dict[str, str]:
    pairs = (line.partition("=") for line in _lines(venv / "pyvenv.cfg"))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _sites(prefix: Path, python: str) -> Iterator[Folder]:
    """The layouts of CPython and PyPy, Debian, Fedora and Windows."""
    for lib in ("local/lib64", "local/lib", "lib64", "lib"):
        packaged = prefix == Path("/usr") and not lib.startswith("local")
        for name in (f"python{python}", f"python{python}t", f"pypy{python}", f"python{python[0]}"):
            for site in ("site-packages", "dist-packages"):
                yield Folder(prefix / lib / name / site, "system" if packaged else "site")
    yield Folder(prefix / "Lib/site-packages", "site")


def _user_sites(python: Interpreter) -> Iterator[Folder]:
    if python.starts and not os.environ.get("PYTHONNOUSERSITE"):
        base = Path(os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local"))
        yield Folder(base / f"lib/python{python.series}/site-packages", "user")
        if python.platform == "macOS":
            library = f"~/Library/Python/{python.series}/lib/python/site-packages"
            yield Folder(Path(os.path.expanduser(library)), "user")


def _linked(site: Path) -> Iterator[Path]:
    for file in sorted(site.glob("*.pth")):
        for line in _lines(file):
            if line.strip() and "\0" not in line and not re.match(r"#|import\s", line):
                yield Path(os.path.abspath(site / line.rstrip()))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError:
        return []
