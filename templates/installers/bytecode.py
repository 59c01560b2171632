"""Compile the modules that a step has added to this Python, the same bytes every time.

It runs on the image's Python, from 2.7 on. A container's user could not write bytecode later.
The usual compilers will not do: what marshal writes depends on what its process compiled before.
So each batch gets a process of its own, and the batches do not depend on the number of cores.
"""
# ruff: noqa: F401, UP028, UP031, UP035, UP036

import marshal
import os
import struct
import sys
import types
import warnings

MYPY = False
if MYPY:
    from typing import Any, FrozenSet, Iterator, List

if sys.version_info[0] == 2:
    from imp import get_magic

    MAGIC = get_magic()
else:
    from importlib.util import MAGIC_NUMBER as MAGIC

# settle.py then gives each source this time, which is what keeps its bytecode valid.
EPOCH = int(os.environ["SOURCE_DATE_EPOCH"])
BATCH = 128
# Packages' own tests, which are a quarter of the work for torch and which no program imports.
TESTS = ("test", "tests", "idle_test")
with open(os.path.join(os.path.dirname(__file__), "rarely-used.txt")) as listing:
    RARE = tuple("/" + line.strip() for line in listing if not line.startswith("#"))


def is_left_out(folder):
    # type: (str) -> bool
    return os.path.basename(folder) in TESTS or folder.endswith(RARE)


def new_sources():
    # type: () -> Iterator[str]
    for folder, below, names in os.walk(os.path.dirname(os.__file__)):
        below[:] = [name for name in below if not is_left_out(os.path.join(folder, name))]
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            if os.path.isfile(path) and os.lstat(path).st_mtime != EPOCH:
                yield path


def sets_in(code):
    # type: (types.CodeType) -> Iterator[FrozenSet[Any]]
    for constant in code.co_consts:
        if isinstance(constant, frozenset):
            yield constant
        elif isinstance(constant, types.CodeType):
            for inner in sets_in(constant):
                yield inner


def hashes_by_address(value):
    # type: (object) -> bool
    if isinstance(value, (tuple, frozenset)):
        return any(map(hashes_by_address, value))
    return value is None or value is Ellipsis or value != value


def dumps(code):
    # type: (types.CodeType) -> bytes
    """Before 3.11 a set is written in the order of its hashes, and None's differs in each run."""
    unsteady = [] if sys.version_info >= (3, 11) else list(filter(hashes_by_address, sets_in(code)))
    if not unsteady:
        return marshal.dumps(code)
    # Format 2 has no references, so a set's members can change places.
    data = marshal.dumps(code, 2)
    for members in unsteady:
        written = marshal.dumps(members, 2)
        ordered = b"".join(sorted(marshal.dumps(member, 2) for member in members))
        data = data.replace(written, written[:5] + ordered)
    return data


def header(size):
    # type: (int) -> bytes
    if sys.version_info[0] == 2:
        return MAGIC + struct.pack("<I", EPOCH)
    flags = b"\0\0\0\0" if sys.version_info >= (3, 7) else b""
    return MAGIC + flags + struct.pack("<II", EPOCH, size)


def place_for(path):
    # type: (str) -> str
    if sys.version_info[0] == 2:
        return path + "c"
    folder, name = os.path.split(path)
    cache = os.path.join(folder, "__pycache__")
    os.makedirs(cache, exist_ok=True)
    return os.path.join(cache, "%s.%s.pyc" % (name[:-3], sys.implementation.cache_tag))


def write_bytecode(path):
    # type: (str) -> None
    with open(path, "rb") as file:
        source = file.read()
    try:
        data = dumps(compile(source, path, "exec", dont_inherit=True))
    except Exception:
        return  # Like pip, pass over files that a package ships for other Pythons.
    with open(place_for(path), "wb") as file:
        file.write(header(len(source)) + data)


def start(batch):
    # type: (List[str]) -> None
    if os.fork() == 0:
        for path in batch:
            write_bytecode(path)
        os._exit(0)


def finish_one():
    # type: () -> None
    if os.wait()[1] != 0:
        sys.exit("error: compiling bytecode failed")


def cores():
    # type: () -> int
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.sysconf("SC_NPROCESSORS_ONLN")


def main():
    # type: () -> None
    warnings.simplefilter("ignore")
    paths, running, most = sorted(new_sources()), 0, min(cores(), 32)
    for first in range(0, len(paths), BATCH):
        if running == most:
            finish_one()
            running -= 1
        start(paths[first : first + BATCH])
        running += 1
    for _ in range(running):
        finish_one()


if __name__ == "__main__":
    main()
