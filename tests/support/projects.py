"""Small source packages: as folders, archives and git repositories."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
from functools import partial

GIT = shutil.which("git")
_IDENTITY = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "a"), ("EMAIL", "a@example.org"), ("DATE", "2020-01-01T00:00Z"))
}


def script(name, version="1.0", *, before="", **more):
    given = {"name": name, "version": version, "packages": [name.replace("-", "_")]} | more
    arguments = ", ".join(f"{key}={value!r}" for key, value in given.items())
    return f"from setuptools import setup\n{before}\nsetup({arguments})\n"


def package(name, version="1.0", *, code="", **more):
    """Its files, by path."""
    module = f"{name.replace('-', '_')}/__init__.py"
    return {"setup.py": script(name, version, **more), module: code}


def write_folder(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def write_sdist(folder, name, version, files):
    folder.mkdir(parents=True, exist_ok=True)
    stated = f"Metadata-Version: 1.1\nName: {name}\nVersion: {version}\n"
    with tarfile.open(path := folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
        for member, text in ({"PKG-INFO": stated} | files).items():
            info = tarfile.TarInfo(f"{name}-{version}/{member}")
            info.size = len(text.encode())
            archive.addfile(info, io.BytesIO(text.encode()))
    return path


def git(folder, *words):
    env = {"PATH": os.path.dirname(GIT), "GIT_CONFIG_GLOBAL": os.devnull, **_IDENTITY}
    command = [GIT, "-c", "protocol.file.allow=always", *words]
    return subprocess.check_output(command, cwd=folder, env=env, text=True).strip()


def commit(folder, files, tag=None):
    """Gives the commit's id. A plain web server can serve the folder's ``.git``."""
    run = partial(git, write_folder(folder, files))
    run("init", "--quiet", "--initial-branch=main")
    run("add", "--all")
    run("commit", "--quiet", "--message=change")
    if tag:
        run("tag", tag)
    run("update-server-info")
    return run("rev-parse", "HEAD")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
