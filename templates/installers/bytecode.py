"""Compile the modules that a step has added to this Python, to the same bytes every time.

This runs on the image's Python, 2.7 or newer. A container's user could not write bytecode later.
compileall is not reproducible, since marshal's output depends on what its process compiled before.
So each batch gets its own process, and the batches do not depend on the number of cores.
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

# normalize_files.py then gives each module this time, which keeps its bytecode valid.
EPOCH = int(os.environ["SOURCE_DATE_EPOCH"])
BATCH_SIZE = 128
# No program imports a package's own tests, and for torch they are a quarter of the work.
TEST_FOLDERS = ("test", "tests", "idle_test")
with open(os.path.join(os.path.dirname(__file__), "rarely-used.txt")) as listing:
    RARELY_USED_FOLDERS = tuple("/" + line.strip() for line in listing if not line.startswith("#"))


def is_skipped_folder(folder):
    # type: (str) -> bool
    """Return whether the modules in a folder get no bytecode."""
    return os.path.basename(folder) in TEST_FOLDERS or folder.endswith(RARELY_USED_FOLDERS)


def find_new_modules():
    # type: () -> Iterator[str]
    """Yield the modules that this step has added. Those of earlier steps have the fixed time."""
    for folder, subfolders, names in os.walk(os.path.dirname(os.__file__)):
        subfolders[:] = [
            name for name in subfolders if not is_skipped_folder(os.path.join(folder, name))
        ]
        for name in names:
            path = os.path.join(folder, name)
            if name.endswith(".py") and os.path.isfile(path) and os.lstat(path).st_mtime != EPOCH:
                yield path


def find_set_constants(code):
    # type: (types.CodeType) -> Iterator[FrozenSet[Any]]
    """Yield the set constants in a code object, and in the functions that it defines."""
    for constant in code.co_consts:
        if isinstance(constant, frozenset):
            yield constant
        elif isinstance(constant, types.CodeType):
            for inner in find_set_constants(constant):
                yield inner


def has_unstable_hash(value):
    # type: (object) -> bool
    """Return whether a constant's hash depends on a memory address, as that of None does."""
    if isinstance(value, (tuple, frozenset)):
        return any(map(has_unstable_hash, value))
    return value is None or value is Ellipsis or value != value


def marshal_reproducibly(code):
    # type: (types.CodeType) -> bytes
    """Serialise a code object to bytes that are the same in every run."""
    # Before Python 3.11, a set is written in the order of its members' hashes.
    unstable_sets = []  # type: List[FrozenSet[Any]]
    if sys.version_info < (3, 11):
        unstable_sets = list(filter(has_unstable_hash, find_set_constants(code)))
    if not unstable_sets:
        return marshal.dumps(code)
    # Marshal format 2 has no back references, so a set's members can be reordered.
    data = marshal.dumps(code, 2)
    for members in unstable_sets:
        written = marshal.dumps(members, 2)
        ordered = b"".join(sorted(marshal.dumps(member, 2) for member in members))
        # The first five bytes are the type code and the number of members.
        data = data.replace(written, written[:5] + ordered)
    return data


def pyc_header(source_size):
    # type: (int) -> bytes
    """Return the header of a .pyc file for this Python."""
    if sys.version_info[0] == 2:
        return MAGIC + struct.pack("<I", EPOCH)
    flags = b"\0\0\0\0" if sys.version_info >= (3, 7) else b""
    return MAGIC + flags + struct.pack("<II", EPOCH, source_size)


def bytecode_path(path):
    # type: (str) -> str
    """Return the path of a module's .pyc file, and create its folder."""
    if sys.version_info[0] == 2:
        return path + "c"
    folder, name = os.path.split(path)
    cache = os.path.join(folder, "__pycache__")
    os.makedirs(cache, exist_ok=True)
    return os.path.join(cache, "%s.%s.pyc" % (name[:-3], sys.implementation.cache_tag))


def write_bytecode(path):
    # type: (str) -> None
    """Compile one module."""
    with open(path, "rb") as file:
        source = file.read()
    try:
        data = marshal_reproducibly(compile(source, path, "exec", dont_inherit=True))
    except Exception:
        return  # Like pip, skip files that a package ships for other Python versions.
    with open(bytecode_path(path), "wb") as file:
        file.write(pyc_header(len(source)) + data)


def start_batch(batch):
    # type: (List[str]) -> None
    """Compile some modules in a child process."""
    if os.fork() == 0:
        for path in batch:
            write_bytecode(path)
        os._exit(0)


def wait_for_batch():
    # type: () -> None
    """Wait for any child process, and exit if it failed."""
    if os.wait()[1] != 0:
        sys.exit("error: compiling bytecode failed")


def count_cores():
    # type: () -> int
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.sysconf("SC_NPROCESSORS_ONLN")


def main():
    # type: () -> None
    warnings.simplefilter("ignore")
    paths = sorted(find_new_modules())
    max_running = min(count_cores(), 32)
    running = 0
    for first in range(0, len(paths), BATCH_SIZE):
        if running == max_running:
            wait_for_batch()
            running -= 1
        start_batch(paths[first : first + BATCH_SIZE])
        running += 1
    for _ in range(running):
        wait_for_batch()


if __name__ == "__main__":
    main()
