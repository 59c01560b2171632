"""Package sources in a folder, for locking with no network."""

import hashlib
import io
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

from envbuild.indexes.settings import Sources
from envbuild.locking.create_lock import lock
from envbuild.locking.solvers.wheel_tags import python_abi_tag
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from tests.support.wheels import write_wheel


@dataclass
class Shelf:
    folder: Path

    def __post_init__(self):
        for name in ("pip", "numpy", "setuptools"):
            self.add(name, "1.0")
        self._records = {}
        for python in load_matrix().pythons:
            self._records |= _record("python", f"{python}.1", "0_cpython")
            self._records |= _record("python_abi", python, f"0_{python_abi_tag(python)}")
        self._write_channel()

    def add_conda(self, name, version):
        self._records |= _record(name, version, "0")
        self._write_channel()

    def add_conda_file(self, name, files, subdir="linux-64"):
        """A package that can be installed."""
        [(file, record)] = _record(name, "1.0", "0").items()
        record["subdir"] = subdir
        paths = [{"_path": path, "path_type": "hardlink"} for path in files]
        files = files | {
            "info/index.json": json.dumps(record).encode(),
            "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}).encode(),
        }
        path = self.channel / subdir / file.replace(".conda", ".tar.bz2")
        with tarfile.open(path, "w:bz2") as archive:
            for member, content in files.items():
                info = tarfile.TarInfo(member)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        self._records[path.name] = record | {"sha256": sha256, "size": path.stat().st_size}
        self._write_channel()

    def _write_channel(self):
        for subdir in ("linux-64", "noarch"):
            packages = {f: each for f, each in self._records.items() if each["subdir"] == subdir}
            (self.channel / subdir).mkdir(parents=True, exist_ok=True)
            listing = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
            for file, record in packages.items():
                listing["packages.conda" if file.endswith(".conda") else "packages"][file] = record
            (self.channel / subdir / "repodata.json").write_text(json.dumps(listing))

    @property
    def wheels(self):
        return self.folder / "wheels"

    @property
    def channel(self):
        return self.folder / "conda-forge"

    def add(self, name, version, **details):
        return write_wheel(self.wheels, name, version, **details)

    def sources(self, **changes):
        settings = {"find_links": (self.wheels.as_uri(),), "no_index": True, "mirrors_only": True}
        return Sources(conda_channel=self.channel.as_uri(), **settings | changes)

    def lock(self, *requirements, gpu=None, driver=None, sources=None, **pins):
        target = Target.parse([gpu] if gpu else [], driver)
        return lock(Request.parse(requirements, **pins), target, sources or self.sources())


def _record(name, version, build):
    file = f"{name}-{version}-{build}.conda"
    fields = {"name": name, "version": version, "build": build, "build_number": 0, "depends": []}
    sha256 = hashlib.sha256(file.encode()).hexdigest()
    return {file: fields | {"subdir": "linux-64", "size": 1, "sha256": sha256}}


def add_source(shelf, name, version, *, requires="", files=("setup.py",)):
    """A source distribution whose setup.py would leave a mark if it ran."""
    members = dict.fromkeys(files, f"open({str(shelf.folder / 'ran')!r}, 'w')")
    members["PKG-INFO"] = f"Metadata-Version: 1.1\nName: {name}\nVersion: {version}\n"
    members[f"{name}.egg-info/requires.txt"] = requires
    with tarfile.open(shelf.wheels / f"{name}-{version}.tar.gz", "w:gz") as archive:
        for path, text in members.items():
            info = tarfile.TarInfo(f"{name}-{version}/{path}")
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))


def versions(found):
    return {wheel.name: wheel.version for wheel in found.wheels}
