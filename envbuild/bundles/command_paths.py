"""Find the files of this machine that the arguments of a command refer to."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".ipynb", ".m", ".cu", ".c", ".cc", ".cpp")
_SYSTEM_BIN_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")
_SYSTEM_FOLDERS = (*_SYSTEM_BIN_FOLDERS, "/dev", "/etc", "/proc", "/sys", "/run")


def translate_program(program: str) -> str:
    """Translate the path of a program on this machine to the name that runs it in the image.

    For example, ``.venv/bin/python3.11`` becomes ``python``. Only programs in a virtual
    environment, a conda environment or a system ``bin`` folder are translated.
    """
    folder = Path(os.path.abspath(program)).parent
    if "/" not in program or folder.name != "bin":
        return program
    markers = (folder.parent / "pyvenv.cfg", folder.parent / "conda-meta")
    if any(map(os.path.exists, markers)) or str(folder) in _SYSTEM_BIN_FOLDERS:
        return re.sub(r"^python[0-9.]+$", "python", Path(program).name)
    return program


def iter_possible_paths(argument: str) -> Iterator[str]:
    """Yield the parts of an argument that may be paths.

    The argument may be a plain path, ``--option=path``, a pytest id such as ``test_a.py::test_b``,
    or a whole shell script for ``sh -c``.
    """
    words = [argument]
    if not os.path.exists(argument):
        # An argument with an unclosed quote is not a shell script, and stays one word.
        with suppress(ValueError):
            lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = list(lexer)
    for word in words:
        value = word if os.path.exists(word) else word.rpartition("=")[2]
        path = value.partition("::")[0]
        if path:
            yield path


def is_script(path: Path) -> bool:
    """Return whether a file is source code, judging by its suffix or a ``#!`` line."""
    if path.suffix.lower() in _SCRIPT_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def is_system_path(path: str) -> bool:
    """Return whether a path is one that every container has too, such as ``/dev/null``.

    Such a path does not need to be copied into a bundle.
    """
    if path in (".", "..", "/", "/tmp"):
        return True
    return any(Path(path).is_relative_to(folder) for folder in _SYSTEM_FOLDERS)
