"""Conda channels in a shelf's folder, with packages that only need to be solved."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from tests.support.conda_archives import write_conda_package


@dataclass
class Channel:
    folder: Path

    def add(self, name, version, *depends, build="0", year=2025, files=None, **fields):
        timestamp = datetime.datetime(year, 1, 1, tzinfo=datetime.UTC).timestamp()
        fields |= {"depends": depends, "build": build, "timestamp": int(timestamp * 1000)}
        return write_conda_package(self.folder, name, version, files or {}, **fields)

    def add_python(self, name, version, *depends, provides=None, requires=(), **details):
        """A package that installs the distribution ``provides``, by default that of its name."""
        distribution = (provides or name).replace("-", "_")
        metadata = "".join(f"Requires-Dist: {text}\n" for text in requires)
        files = {f"site-packages/{distribution}-{version}.dist-info/METADATA": metadata}
        details.setdefault("noarch", "build" not in details)
        return self.add(name, version, "python", *depends, files=files, **details)

    def add_cuda(self, *series):
        for cuda in series:
            self.add("cuda-version", cuda, constrains=[f"__cuda >={cuda.partition('.')[0]}"])

    def add_pytorch(self, version, cuda, *depends, **details):
        build = "cpu_0"
        if cuda:
            build = f"cuda{cuda.replace('.', '')}_0"
            next_major = int(cuda.partition(".")[0]) + 1
            depends = ("__cuda", f"cuda-version >={cuda},<{next_major}", *depends)
        self.add_python("pytorch", version, *depends, provides="torch", build=build, **details)


def conda_versions(lock):
    return {package.name: package.version for package in lock.conda}


def conda_package(lock, name):
    return next(package for package in lock.conda if package.name == name)


def has_note(lock, *words):
    return any(all(word in note for word in words) for note in lock.notes)
