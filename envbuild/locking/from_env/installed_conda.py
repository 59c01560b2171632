"""What conda installed in an environment, and how much of it an image can have."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from envbuild.indexes.settings import Sources
from envbuild.locking.conda_packages import only
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import series
from envbuild.model.lock import CondaPackage
from envbuild.util.errors import BadInputError

TOOLKIT = ("cudatoolkit", "cudnn", "nccl")
_METADATA = re.compile(r"site-packages/([^/]+\.(?:dist-info|egg-info|egg))(?:/|$)")
# Python's own, also where an update has left them with nothing that needs them.
_RUNTIME = re.compile(r"_|python([-_]|$)|cpython$|lib(gcc|gomp|stdcxx)|ca-certificates$")


class Record(msgspec.Struct, frozen=True):
    name: str
    version: str
    build: str = ""
    depends: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


class Conda:
    """The records in a prefix. It has none unless it is a conda environment."""

    def __init__(self, prefix: Path | None) -> None:
        self.records: dict[str, Record] = {}
        for path in sorted(prefix.glob("conda-meta/*.json")) if prefix else ():
            with suppress(OSError, msgspec.MsgspecError):
                record = msgspec.json.decode(path.read_bytes(), type=Record)
                if re.fullmatch(r"[\w.-]+ [\w.+!]+", f"{record.name} {record.version}"):
                    self.records[record.name] = record

    @cached_property
    def owners(self) -> dict[str, Record]:
        """By the name of a Python package's metadata folder."""
        return {
            found[1]: record
            for record in self.records.values()
            for file in record.files
            if (found := _METADATA.search(file.replace("\\", "/")))
        }

    @property
    def cuda(self) -> str | None:
        found = (self.records[name].version for name in GLOBAL.cuda_names if name in self.records)
        return next((series(text) for text in found if re.match(r"[0-9]+\.[0-9]+", text)), None)

    def others(self, explained: Collection[str]) -> list[Record]:
        """Those that neither Python, its packages nor ``explained`` need, less their own needs."""
        known = {*explained, *filter(_RUNTIME.match, self.records)}
        known |= {record.name for record in self.owners.values()}
        # The toolkit is named even where a package needs it, since no wheel stands in for it.
        rest = self.records.keys() - (self._below(known) - (set(TOOLKIT) - set(explained)))
        needed = {name for each in rest for name in self._needs(each)}
        return [
            self.records[name]
            for name in sorted(rest - needed)
            if any(self.records[each].files for each in self._below([name]) & rest)
        ]

    def toolkit(self, sources: Sources, glibc: str) -> tuple[tuple[CondaPackage, ...], list[str]]:
        """The same CUDA libraries from conda-forge, and a sentence for each that is only alike."""
        found: list[CondaPackage] = []
        said = []
        for record in (self.records[name] for name in TOOLKIT if name in self.records):
            if "cudatoolkit" not in (record.name, *(package.name for package in found)):
                break
            # Its build must be for the same CUDA.
            beside = [f"cudatoolkit {self.cuda}.*"] if found else []
            for release in (record.version, series(record.version)):
                with suppress(BadInputError):
                    found += only([f"{record.name} {release}.*"], beside, sources, glibc)
                    if not f"{found[-1].version}.".startswith(f"{record.version}."):
                        said.append(
                            f"conda-forge has no {record.name} {record.version}, so the image "
                            f"has {found[-1].version}."
                        )
                    break
        return tuple(found), said

    def _needs(self, name: str) -> set[str]:
        names = {re.split(r"[\s<>=!\[]", spec)[0] for spec in self.records[name].depends}
        return names & self.records.keys()

    def _below(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        fresh = self.records.keys() & names
        while fresh:
            found |= fresh
            fresh = {needed for name in fresh for needed in self._needs(name)} - found
        return found
