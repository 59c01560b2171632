"""An image made from this machine's own files, since there is no network to get one from."""

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple

_DRIVER_LIBRARY = re.compile(r"lib(cuda\.|cudadebugger|nvcuvid|nvidia-)")
_SYSTEM_PROGRAMS = ("/bin/sh", "/sbin/ldconfig", "/sbin/ldconfig.real")
# nvidia-smi and the driver's libraries, which come later, need these parts of glibc.
_GLIBC_PARTS = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")
_DEFAULT_LIBRARY_FOLDER = re.compile(r"(/usr)?/lib(64|/\w+-linux-gnu)?")


class OwnImage(NamedTuple):
    name: str
    archive: Path
    variables: dict


def write_image(name, files, python, folder):
    """Write an archive of these files, a shell and the libraries that they need, but no driver."""
    files = [*files, *filter(os.path.exists, _SYSTEM_PROGRAMS)]
    libraries = _list_needed_libraries(files, python)
    archive_path = folder / f"{name}.tar"
    with tarfile.open(archive_path, "w", copybufsize=2**20) as archive:
        added = set()
        for path in ("/etc", "/tmp", *files, *libraries):
            _add_path(archive, path, added)
    archive_path.chmod(0o644)
    # The image has no ld.so.cache. This machine's would name the driver's libraries.
    folders = dict.fromkeys(os.path.dirname(path) for path in libraries)
    library_path = ":".join(f for f in folders if not _DEFAULT_LIBRARY_FOLDER.fullmatch(f))
    variables = {"PATH": f"{os.path.dirname(python)}:/usr/sbin:/usr/bin:/sbin:/bin"}
    if library_path:
        variables["LD_LIBRARY_PATH"] = library_path
    return OwnImage(f"localhost/{name}:kit", archive_path, variables)


def _list_needed_libraries(files, python):
    binaries = [path for path in files if re.search(r"\.so[.0-9]*$", path)]
    command = [shutil.which("ldd"), python, *_SYSTEM_PROGRAMS, *binaries]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    # A library that a wheel brings may also be in a CUDA toolkit on this machine.
    own_names = {os.path.basename(path) for path in binaries}
    libraries = []
    for path in dict.fromkeys(re.findall(r"(/\S+) \(0x", listing)):
        name = os.path.basename(path)
        if name not in own_names and not _DRIVER_LIBRARY.match(name):
            libraries.append(os.path.normpath(path))
        if name == "libc.so.6":
            parts = [os.path.join(os.path.dirname(path), part) for part in _GLIBC_PARTS]
            libraries += filter(os.path.exists, parts)
    return libraries


def _add_path(archive, path, added):
    """Add a file with its folders and the links that lead to it. Return its real path."""
    if path == "/":
        return path
    parent, name = os.path.split(path)
    path = os.path.normpath(os.path.join(_add_path(archive, parent, added), name))
    if path not in added and path != "/":
        added.add(path)
        archive.add(path, recursive=False, filter=_owned_by_root)
    if os.path.islink(path):
        return _add_path(archive, os.path.join(os.path.dirname(path), os.readlink(path)), added)
    return path


def _owned_by_root(member):
    readable = 0o555 if member.isdir() or member.mode & 0o100 else 0o444
    member.mode |= readable | 0o200
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    # A time with a fraction would need a second header for each file.
    member.mtime = int(member.mtime)
    return member
