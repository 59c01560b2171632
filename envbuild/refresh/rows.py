"""From what a wheel states to a row of the matrix."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier

from envbuild.matrix.schema import Build
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import in_series, satisfies, series, version
from envbuild.nvidia.kernels import parse_kernel
from envbuild.refresh.new_releases import Release, usable
from envbuild.refresh.wheel_members import NoRowError, Wheels

_ORDER = (
    *("version", "released", "package", "variant", "extra", "cuda", "pins_cuda", "cudnn"),
    *("cudnn_range", "python", "kernels", "min_capability", "max_capability"),
)
# No wheel states these: they come from documents and from trying a release out.
_INHERITED = (
    *("min_capability", "max_capability", "links_driver", "links_nccl", "essential"),
    *("requires", "conda", "caps", "variables"),
)


@dataclass
class Survey:
    """What the reader of one framework works with."""

    matrix: Matrix
    wheels: Wheels
    builds: list[Build]
    """The default index's, those just learnt included."""
    notes: list[str] = field(default_factory=list)

    def previous(self, release: Release, cuda: str) -> Build | None:
        """The row before a release, of the same package and major CUDA."""
        earlier = (
            build
            for build in self.builds
            if build.package == release.package
            and version(build.version) < release.version
            and version(build.cuda[0]).major == version(cuda).major
        )
        return max(earlier, key=lambda build: version(build.version), default=None)

    def row(
        self,
        release: Release,
        cuda: tuple[str, str],
        kernels: Sequence[str],
        *,
        compiled: Sequence[Release] = (),
        unverified: Sequence[str] = (),
        **stated: Any,
    ) -> Build:
        """A row, whose source names each value that the wheel does not state.

        ``compiled`` are other packages that it needs, whose wheels limit its Pythons.
        """
        if cuda[0] not in self.matrix.toolkits:
            raise NoRowError(f"it is built for CUDA {cuda[0]}, which the matrix does not know")
        previous = self.previous(release, cuda[0])
        before = fields_of(previous) if previous else {}
        guessed = {name: before[name] for name in _INHERITED if name in before}
        if kernels:
            stated["kernels"] = " ".join(sorted(set(kernels), key=parse_kernel))
        elif "kernels" in before:
            guessed["kernels"] = before["kernels"]
        else:
            raise NoRowError(f"its kernels cannot be read, and no earlier row has CUDA {cuda[0]}")
        if not release.uploaded:
            guessed["released"] = datetime.date.today()
        fields = {
            "version": str(release.version),
            "released": release.uploaded,
            "package": release.package,
            "cuda": cuda,
            "python": self._pythons(release, compiled),
            "source": source_of([*unverified, *guessed]),
        }
        try:
            return msgspec.convert(fields | stated | guessed, Build)
        except msgspec.ValidationError as error:
            raise NoRowError(f"what its wheel states fits no row ({error})") from error

    def nvidia(self, requires: Mapping[str, Requirement], built_with: str | None) -> dict[str, Any]:
        """The fields that follow from a release's requirements on NVIDIA's wheels."""
        runtime = requirement(requires, r"nvidia-cuda-runtime(-cu\d+)?")
        if not runtime or not (floor := _floor(runtime)):
            raise NoRowError("its METADATA does not say which CUDA it needs")
        first = max(series(floor), series(built_with or floor), key=version)
        major = str(version(first).major)
        later = [
            cuda
            for cuda in self.matrix.toolkits
            if in_series(cuda, major)
            and version(cuda) > version(first)
            and runtime.specifier.contains(cuda)
        ]
        fields = {"cuda": (first, later[-1] if later else first), **cudnn_of(requires)}
        return fields | {"pins_cuda": pin_of(runtime) is not None}

    def _pythons(self, release: Release, compiled: Sequence[Release]) -> tuple[str, str]:
        known = self.matrix.pythons
        offered = [_pythons_of(each, known) for each in (release, *compiled)]
        unknown = ", ".join(sorted(set().union(*offered) - set(known), key=version))
        shared = [python for python in known if all(python in each for each in offered)]
        if not shared:
            only = f", only for {unknown}" if unknown else ""
            raise NoRowError(f"it has no wheel for a Python that the matrix knows{only}")
        if unknown:
            self.notes.append(
                f"{release} also has wheels for Python {unknown}, which the matrix does not know."
            )
        return shared[0], shared[-1]


def source_of(unverified: Iterable[str]) -> str:
    """A learnt row's source, which names the fields that its wheel does not state."""
    doubts = ", ".join(sorted(unverified))
    return f"wheel; unverified ({doubts})" if doubts else "wheel"


def fields_of(build: Build) -> dict[str, Any]:
    """The fields that differ from their defaults, in the order of the framework files."""
    blank = Build(source="", version="", cuda=("", ""), python=("", ""), released=datetime.date.min)
    rest = [name for name in build.__struct_fields__ if name not in (*_ORDER, "source")]
    values = {name: getattr(build, name) for name in (*_ORDER, *rest, "source")}
    return {name: value for name, value in values.items() if value != getattr(blank, name)}


def requirement(requires: Mapping[str, Requirement], name: str) -> Requirement | None:
    """The requirement whose name matches a pattern."""
    return next((item for key, item in requires.items() if re.fullmatch(name, key)), None)


def pin_of(item: Requirement) -> str | None:
    exact = (c.version for c in item.specifier if c.operator == "==" and "*" not in c.version)
    return next(exact, None)


def cudnn_of(requires: Mapping[str, Requirement]) -> dict[str, Any]:
    """``cudnn``, or ``cudnn_range``, which ends with its major version as the soname does."""
    item = requirement(requires, r"nvidia-cudnn(-cu\d+)?")
    if not item or not (floor := _floor(item)):
        raise NoRowError("its METADATA does not say which cuDNN it needs")
    if pin := pin_of(item):
        return {"cudnn": pin}
    top = version(floor).major + 1
    limits = (c for c in item.specifier if c.operator in ("<", "<=", "!="))
    tighter = sorted(str(c) for c in limits if version(c.version.removesuffix(".*")).major < top)
    return {"cudnn_range": ",".join([f">={floor.removesuffix('.0')}", f"<{top}", *tighter])}


def _floor(item: Requirement) -> str | None:
    floors = (c.version for c in item.specifier if c.operator in ("==", "~=", ">="))
    return max((text.removesuffix(".*") for text in floors), key=version, default=None)


def _pythons_of(release: Release, known: Iterable[str]) -> set[str]:
    found = set()
    for file in release.files:
        for tag in filter(usable, file.tags):
            named = re.fullmatch(r"cp3(\d+)", tag.interpreter)
            first = f"3.{named[1]}" if named else "3.0"
            if named and tag.abi != "abi3":
                found.add(first)
                continue
            with suppress(InvalidSpecifier):
                # An image gets a late patch release of its series.
                limit = f">={first},{file.requires_python or ''}"
                found |= {python for python in known if satisfies(f"{python}.99", limit)}
    return found
