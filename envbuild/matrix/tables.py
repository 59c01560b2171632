"""Reading ``matrices/``, and looking facts up in it."""

import csv
import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase, translate
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, cast

import msgspec
from msgspec import Struct, field, structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuild.matrix.schema import (
    Architecture,
    Build,
    Cudnn,
    DriverBranch,
    Fault,
    Follower,
    ForwardCompatibility,
    Framework,
    Gpu,
    GpuPackage,
    LibraryRole,
    Naming,
    NvidiaGroup,
    NvidiaPackages,
    OtherHardware,
    Page,
    Python,
    Release,
    Toolkit,
    Unsupported,
)
from envbuild.matrix.toml_cache import parsed
from envbuild.matrix.versions import version
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.resources import data_path

T = TypeVar("T")
P = ParamSpec("P")

REFRESHED = ("torch", "tensorflow", "jax", "onnxruntime", "cupy")
"""The frameworks whose new releases can be learnt from their wheels."""


class Pairing(Struct, frozen=True, forbid_unknown_fields=True):
    """More releases of a companion, for the default index's build of one release."""

    version: Release
    companion: str
    releases: tuple[Release, ...]


class Additions(Struct, frozen=True, forbid_unknown_fields=True):
    builds: tuple[Build, ...] = ()
    pairings: tuple[Pairing, ...] = ()


class Overlay(Struct, frozen=True, forbid_unknown_fields=True):
    """Rows that were learnt from wheels. docs/refresh.md describes the file that keeps them."""

    schema: Literal[1]
    frameworks: dict[str, Additions] = field(default_factory=dict)
    cudnn: tuple[Cudnn, ...] = ()


_NO_OVERLAY = Overlay(1)


class Matrix:
    """The facts in one folder, and those of an overlay that the folder lacks.

    A table is read when it is first needed.
    """

    def __init__(self, folder: Path, overlay: Overlay = _NO_OVERLAY) -> None:
        self.folder = folder
        self._overlay = overlay

    @cached_property
    def gpus(self) -> list[Gpu]:
        return self._table("gpus.csv", Gpu)

    @cached_property
    def architectures(self) -> dict[str, Architecture]:
        return {row.capability: row for row in self._table("architectures.csv", Architecture)}

    @cached_property
    def drivers(self) -> list[DriverBranch]:
        return sorted(self._table("drivers.csv", DriverBranch), key=lambda row: row.branch)

    @cached_property
    def toolkits(self) -> dict[str, Toolkit]:
        return {row.cuda: row for row in self._table("cuda.csv", Toolkit)}

    @cached_property
    def cudnn(self) -> list[Cudnn]:
        rows = self._table("cudnn.csv", Cudnn)
        known = {(row.cudnn, row.cuda) for row in rows}
        return rows + [row for row in self._overlay.cudnn if (row.cudnn, row.cuda) not in known]

    @cached_property
    def libraries(self) -> list[LibraryRole]:
        return self._table("libraries.csv", LibraryRole)

    def role_of(self, file: str) -> str | None:
        """The role of one of NVIDIA's libraries."""
        stem = library_stem(file)
        rows = (r for r in self.libraries if any(fnmatchcase(stem, p) for p in r.files.split()))
        return next((row.role for row in rows), None)

    @cached_property
    def gpu_packages(self) -> list[GpuPackage]:
        return self._table("gpu-packages.csv", GpuPackage)

    def is_optional(self, package: str, part: Literal["kernels", "libraries"]) -> bool:
        """Whether a package, by its normalised name, is known to work without this part."""
        rows = (row for row in self.gpu_packages if row.optional == part)
        return any(fnmatchcase(package, name) for row in rows for name in row.packages.split())

    def is_in_nvidia_group(self, name: str, group: NvidiaGroup) -> bool:
        """Return whether a normalised package name is in a group of ``nvidia-packages.csv``."""
        rows = [row for row in self.nvidia_packages if row.group == group]
        return any(fnmatchcase(name, p) for row in rows for p in row.packages.split())

    @cached_property
    def nvidia_packages(self) -> list[NvidiaPackages]:
        return self._table("nvidia-packages.csv", NvidiaPackages)

    @cached_property
    def pythons(self) -> list[str]:
        """The Python series that images can have, oldest first."""
        return list(self.python_rows)

    @cached_property
    def python_rows(self) -> dict[str, Python]:
        return {row.python: row for row in self._table("python.csv", Python)}

    @cached_property
    def faults(self) -> list[Fault]:
        return self._table("faults.csv", Fault)

    @cached_property
    def followers(self) -> list[Follower]:
        return self._table("followers.csv", Follower)

    @cached_property
    def pages(self) -> list[Page]:
        return self._table("pages.csv", Page)

    @cached_property
    def names(self) -> list[Naming]:
        return self._table("names.csv", Naming)

    @cached_property
    def cuda_names(self) -> list[str]:
        """conda's packages that have the version of the CUDA they stand for, the surest first."""
        return [name for row in self.names if row.kind == "cuda" for name in row.packages.split()]

    def naming(self, name: str) -> Naming | None:
        """The row for a normalised name. One that spells it out comes before any wildcard."""
        spelt = (row for row in self.names if f" {name} " in f" {row.packages} ")
        return next(spelt, None) or next((r for r, p in self._wildcards if p.match(name)), None)

    @cached_property
    def _wildcards(self) -> list[tuple[Naming, re.Pattern[str]]]:
        patterns = ((row, p) for row in self.names for p in row.packages.split() if "*" in p)
        return [(row, re.compile(translate(pattern))) for row, pattern in patterns]

    @cached_property
    def forward(self) -> dict[str, ForwardCompatibility]:
        rows = self._table("forward-compatibility.csv", ForwardCompatibility)
        return {row.cuda: row for row in rows}

    @cached_property
    def frameworks(self) -> dict[str, Framework]:
        return {name: self._overlaid(framework) for name, framework in self._filed.items()}

    def is_learnt(self, name: str, build: Build) -> bool:
        """Whether a framework's build is known only from the overlay."""
        return _identity(build) not in map(_identity, self._filed[name].builds)

    @cached_property
    def unsupported(self) -> list[Unsupported]:
        return self._table("unsupported.csv", Unsupported)

    @cached_property
    def other_hardware(self) -> list[OtherHardware]:
        return self._table("other-hardware.csv", OtherHardware)

    def is_unsupported(self, name: str) -> bool:
        """Whether a normalised package name is a GPU framework whose builds are not known."""
        patterns = (pattern for row in self.unsupported for pattern in row.packages.split())
        return any(fnmatchcase(name, p) for p in patterns) and not self.framework_named(name)

    def framework_named(self, name: str) -> Framework | None:
        """The framework that a normalised package name stands for."""
        for framework in self.frameworks.values():
            if name in (framework.name, *framework.aliases, *framework.packages):
                return framework
        return None

    @cached_property
    def _filed(self) -> dict[str, Framework]:
        paths = sorted((self.folder / "frameworks").glob("*.toml"))
        found = (read_toml(path, Framework) for path in paths)
        return {framework.name: framework for framework in found}

    def _overlaid(self, framework: Framework) -> Framework:
        if not (added := self._overlay.frameworks.get(framework.name)):
            return framework
        known = set(map(_identity, framework.builds))
        # A later envbuild that shares the cache may know more CUDA series than this one.
        new = (
            build
            for build in added.builds
            if _identity(build) not in known and set(build.cuda) <= set(self.toolkits)
        )
        filed = (paired(build, added.pairings) for build in framework.builds)
        return structs.replace(framework, builds=(*new, *filed))

    def _table(self, name: str, row_type: type[T]) -> list[T]:
        path = self.folder / name
        with path.open(encoding="utf-8", newline="") as file:
            return [
                _checked({k: v for k, v in row.items() if v}, row_type, f"{path}, line {number}")
                for number, row in enumerate(csv.DictReader(file), start=2)
            ]


def library_stem(file: str) -> str:
    """A library's name without its version, or the hash that a wheel which carries it adds."""
    return file.partition(".")[0].partition("-")[0]


def read_toml(path: Path, kind: type[T]) -> T:
    """One of the matrix's files, checked against its schema."""
    return _checked(parsed(path), kind, str(path))


def _checked(fields: dict[str, Any], kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadInputError(f"{where}: {error}.") from error


def _identity(build: Build) -> tuple[str | None, ...]:
    return build.package, build.version, build.extra, build.index


def rank(build: Build) -> tuple[Version, Version]:
    """Framework files and listings order their builds by this, highest first."""
    return version(build.version), version(build.cuda[0])


def paired(build: Build, pairings: Iterable[Pairing]) -> Build:
    """A build with those of the companions' releases that are meant for it."""
    for pair in pairings:
        if (pair.version, "default") == (build.version, build.index) and pair.releases:
            both = {*pair.releases, *build.companions.get(pair.companion, ())}
            listed = {pair.companion: tuple(sorted(both, key=version, reverse=True))}
            build = structs.replace(build, companions=build.companions | listed)
    return build


def recent(releases: Iterable[str]) -> Version:
    """The third newest of the known releases. An unknown one above it counts as new."""
    return sorted(set(map(version, releases)))[-3:][0]


def overlay_path() -> Path:
    return home.cache_dir() / "matrix-overlay.json"


def read_overlay() -> Overlay:
    """The user's overlay. One that is damaged, or of another format, counts as empty."""
    try:
        overlay = msgspec.json.decode(overlay_path().read_bytes(), type=Overlay)
        for added in overlay.frameworks.values():
            _check_texts(added)
    except (OSError, UnavailableError, ValueError, msgspec.MsgspecError, RecursionError):
        return _NO_OVERLAY
    return overlay


def _check_texts(added: Additions) -> None:
    """The schema takes any text for these, and the resolver would trip over a wrong one."""
    texts = [pair.companion for pair in added.pairings]
    for build in added.builds:
        SpecifierSet(build.cudnn_range or "")
        texts += [f"{build.package}[{build.extra or ''}]", *build.caps, *build.requires]
        texts += build.companions
    for text in texts:
        Requirement(text)


@cache
def shipped() -> Matrix:
    """The matrix that ships with envbuild."""
    return Matrix(data_path("matrices"))


def load_matrix() -> Matrix:
    """The shipped matrix, with the rows that this user has learnt since."""
    return _for_home(os.environ.get("ENVBUILD_HOME"))


_forgetters: list[Callable[[], None]] = []


def until_reload(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a function whose answers depend on the overlay."""
    cached = cache(function)
    _forgetters.append(cached.cache_clear)
    return cast(Callable[P, T], cached)


def reload() -> None:
    """Read the overlay again when it is next needed."""
    for forget in _forgetters:
        forget()


@until_reload
def _for_home(_home: str | None) -> Matrix:
    overlay = read_overlay()
    return shipped() if overlay == _NO_OVERLAY else Matrix(shipped().folder, overlay)


class _Global:
    def __getattr__(self, name: str) -> Any:
        return getattr(load_matrix(), name)


GLOBAL = cast(Matrix, _Global())
"""Stands in for the matrix in code that is not given one yet."""
