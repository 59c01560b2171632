"""A lock as a build context. Pure: the same lock gives the same bytes."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jinja2
import msgspec
from msgspec import structs

from envbuild.indexes import conda_forge
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.lock import FILE_NAME, Layer, Lock, Wheel
from envbuild.util.resources import PACKAGE, data_path

LOCK_IN_IMAGE = f"/opt/envbuild/{FILE_NAME}"
STACK_LABEL = "io.envbuild.stack"
LAYERS_LABEL = "io.envbuild.layers"
VERSION_LABEL = "org.opencontainers.image.version"

# Name, title and the Dockerfile's comment, from the most shared layer to the least.
_LAYERS = {
    "toolkit": ("CUDA from conda-forge", "for what NVIDIA's wheels do not offer"),
    "cuda": ("CUDA libraries", "the same for every Python and for neighbouring releases"),
    "collectives": ("NCCL and NVSHMEM", "apart, because they change more often"),
    "python": ("Python", "from conda-forge"),
    "pip": ("pip", "since uv does not install for Python 2"),
    "framework": ("Framework", "with the compiled packages that it needs"),
    "dependencies": ("Shared dependencies", "apart, because other packages often pin them"),
    "apt": ("Debian packages", "whichever releases the mirror has: these are not locked"),
    "packages": ("Your packages", "with all that they need"),
    "source": ("Source packages", "which have no wheel. Their setup.py is given no secret"),
    "compiler": ("nvcc", "with a host compiler that it accepts, from conda-forge"),
    "tools": ("Build tools", "for this stage alone"),
    "built": ("Built packages", "from the stages above"),
    "local": ("Local packages", "apart, because their code changes more often"),
    "editable": ("Editable packages", "last, because their code changes most often"),
}
_BUILT_LAYERS = ("built", "local", "editable")
# The files of the others always travel in the context.
_DOWNLOADED_LAYERS = _LAYERS.keys() - {"pip", "source", *_BUILT_LAYERS}
# A base that the lock names gets this secret, which has no login for a package index.
_APT_SECRET = "--mount=type=secret,id=apt,target=/run/secrets/sources"
_SOURCES_SECRET = "--mount=type=secret,id=sources"


def download_folder(digest: str) -> str:
    """Where a layer's download stage puts its files. This finds the stage in an engine's cache."""
    return f"/opt/envbuild-downloads-{digest}"


@dataclass(frozen=True)
class Slice:
    """The part of the lock that one layer installs."""

    name: str
    content: str
    downloads: Mapping[str, int]
    """The size of each file."""
    variant: str | None = None
    sealed: bool = False

    @property
    def kind(self) -> str:
        return self.name.partition("_")[0]

    @property
    def title(self) -> str:
        return _LAYERS[self.kind][0]

    @property
    def comment(self) -> str:
        return "{}, {}.".format(*_LAYERS[self.kind])

    @property
    def listing(self) -> str:
        return "conda.txt" if self.name in ("python", "toolkit", "compiler") else "requirements.txt"

    @property
    def place(self) -> str:
        return "/opt/cuda" if self.name in ("cuda", "collectives") else "/opt/env"

    @property
    def is_built(self) -> bool:
        """Whether its wheels come from the stages that build sources."""
        return self.name in _BUILT_LAYERS

    @property
    def download_folder(self) -> str | None:
        """None for a layer that has no download stage."""
        # The Debian packages of a sealed build are those of its trusted part.
        is_fetched = self.sealed and self.name != "apt"
        has_stage = self.kind in _DOWNLOADED_LAYERS and not is_fetched
        return download_folder(self.digest) if has_stage else None

    @property
    def digest(self) -> str:
        # A sealed layer has the same files, and yet an engine stores it apart.
        way = "sealed" if self.sealed else self.variant
        return hashlib.sha256(f"{way}\n{self.content}".encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Context:
    """The files that ``docker build`` needs, by relative path."""

    lock: Lock
    layers: tuple[Slice, ...]
    files: Mapping[str, bytes]

    @property
    def passing(self) -> tuple[Slice, ...]:
        """The layers of the stages that build sources, which the image does not keep."""
        return _passing(self.lock) if any(s.is_built for s in self.layers) else ()

    @property
    def digest(self) -> str:
        return digest_of(self.files)

    @property
    def chain(self) -> list[str]:
        """Its layers' digests, from the base up. Images share as many as begin alike."""
        return [layer.digest for layer in self.layers]

    @property
    def name(self) -> str:
        """The stack as part of a tag: ``torch2.7.1-cuda12.6-py3.13``."""
        stack = self.lock.stack
        parts = [f"{name}{release.lower()}" for name, release in stack.frameworks.items()]
        parts += [f"cuda{stack.cuda}"] if stack.cuda else []
        return "-".join([*parts, f"py{stack.python}"])[-100:].lstrip("-.")


def render(lock: Lock) -> Context:
    """The Dockerfile for a lock, and every file that it reads."""
    layers = _slices(lock)
    files = {"Dockerfile": _dockerfile(lock, layers, "whole"), **_installers()}
    return Context(lock, layers, files | _locked_files(lock, layers))


def render_sealed(lock: Lock) -> tuple[Context, Context]:
    """A stranger's lock as two builds: what needs the sources, and what holds the lock's files."""
    layers = tuple(replace(layer, sealed=True) for layer in _slices(lock))
    apt = tuple(layer for layer in layers if layer.name == "apt")
    rest = tuple(layer for layer in layers if layer.name != "apt")
    trusted = {"Dockerfile": _dockerfile(lock, apt, "trusted"), **_installers()}
    sealed = {"Dockerfile": _dockerfile(lock, apt + rest, "sealed"), **_locked_files(lock, rest)}
    return Context(lock, apt, trusted), Context(lock, apt + rest, sealed)


def _installers() -> dict[str, bytes]:
    return _folder(data_path("templates") / "installers", "installers")


def _locked_files(lock: Lock, layers: tuple[Slice, ...]) -> dict[str, bytes]:
    listed = (layer for layer in (*layers, *_passing(lock)) if layer.name != "apt")
    return {
        FILE_NAME: lock.dumps(),
        **{f"layers/{s.name}/{s.listing}": s.content.encode() for s in listed},
        **_builders(lock),
        **workload_files("workloads"),
    }


def _builders(lock: Lock) -> dict[str, bytes]:
    """Apart from the installers, since a change to those rebuilds every layer."""
    if not (lock.recipes or lock.compiler):
        return {}
    files = _folder(data_path("templates") / "builders", "builders")
    nvcc = files.pop("builders/nvcc.sh")
    files |= {"layers/compiler/nvcc.sh": nvcc} if lock.compiler else {}
    return files | {f"layers/built/{f.name}.json": _instructions(f) for f in lock.layer("built")}


def _instructions(file: Wheel) -> bytes:
    """What ``build_wheel.py`` reads. So no value of the user's goes into the Dockerfile."""
    recipe = structs.asdict(file.recipe) if file.recipe else {}
    told = {key: value for key, value in recipe.items() if key not in ("requires", "tools")}
    told |= {"name": file.name, "file": file.file, "sha256": file.sha256}
    return json.dumps(told, indent=1, sort_keys=True).encode() + b"\n"


def digest_of(files: Mapping[str, bytes]) -> str:
    hashed = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()


def workload_files(prefix: str) -> dict[str, bytes]:
    return _folder(PACKAGE / "workloads", prefix)


def default_base() -> str:
    """The Debian image that ``Dockerfile.base`` pins."""
    return str(re.findall(r"^ARG BASE=(\S+)", _base_stages(), re.MULTILINE)[0])


def _base_stages() -> str:
    return data_path("Dockerfile.base").read_text("utf-8")


def _folder(folder: Path, prefix: str) -> dict[str, bytes]:
    # A checkout on Windows may have turned the line ends, which a shell would trip over.
    return {
        f"{prefix}/{path.relative_to(folder).as_posix()}": path.read_bytes().replace(b"\r\n", b"\n")
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".m", ".py", ".sh", ".txt")
    }


def _slices(lock: Lock) -> tuple[Slice, ...]:
    def wheels(name: Layer) -> Slice:
        found = lock.layer(name)
        lines = "".join(map(_requirement, found))
        return Slice(name, lines, {wheel.name: wheel.size for wheel in found}, lock.vendor_variant)

    found = (
        _conda("toolkit", lock.toolkit),
        wheels("cuda"),
        wheels("collectives"),
        _conda("python", lock.conda),
        wheels("pip"),
        wheels("framework"),
        wheels("dependencies"),
        Slice("apt", " ".join(lock.apt), {}),
        _conda("compiler", lock.compiler if lock.devel else ()),
        wheels("packages"),
        wheels("source"),
        *(_built(lock, name) for name in _BUILT_LAYERS),
    )
    return tuple(layer for layer in found if layer.content)


def _conda(name: str, packages: tuple[conda_forge.CondaPackage, ...]) -> Slice:
    return Slice(name, conda_forge.listing(packages), {p.name: p.size for p in packages})


def _built_layer_of(file: Wheel) -> str:
    if not file.is_local_copy:
        return "built"
    return "editable" if file.recipe and file.recipe.editable else "local"


def _built(lock: Lock, name: str) -> Slice:
    """No installer reads this listing. It records what the wheels were built from, and how."""
    files = [file for file in lock.layer("built") if _built_layer_of(file) == name]
    hashes = (hashlib.sha256(msgspec.json.encode(file)).hexdigest() for file in files)
    lines = (f"{f.name}==={f.version}  # {h}\n" for f, h in zip(files, hashes, strict=True))
    return Slice(name, "".join(lines), {file.name: file.size for file in files})


def _passing(lock: Lock) -> tuple[Slice, ...]:
    found = {"compiler": _conda("compiler", () if lock.devel else lock.compiler)}
    for recipe in lock.recipes.values():
        lines, sizes = (
            "".join(map(_requirement, recipe.tools)),
            {t.name: t.size for t in recipe.tools},
        )
        variant = lock.vendor_variant if "+cu" in lines else None
        found[recipe.tools_layer] = Slice(recipe.tools_layer, lines, sizes, variant)
    return tuple(layer for layer in found.values() if layer.content)


def _requirement(wheel: Wheel) -> str:
    # With == an installer would also take a local version, such as 2.7.1+cpu for 2.7.1.
    pin = f"{wheel.name}==={wheel.version} --hash=sha256:{wheel.sha256}"
    # download.py reads the comment.
    return f"{pin}  # {wheel.file} {wheel.url}\n" if wheel.url else f"{pin}  # {wheel.file}\n"


def _dockerfile(
    lock: Lock, layers: tuple[Slice, ...], part: Literal["whole", "trusted", "sealed"]
) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_path("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(word=_word, string=_string)
    # The first two lines are about building that file on its own.
    stages = _base_stages().split("\n", 2)[2].strip()
    if lock.base:
        stages = stages.replace("ARG IMAGE_BASE=${BASE}", f"ARG IMAGE_BASE={_word(lock.base)}")
        # The last stage is the one that runs that base's programs.
        before, _, after = stages.rpartition(_SOURCES_SECRET)
        stages = before + _APT_SECRET + after
    passing = [replace(layer, sealed=part != "whole") for layer in _passing(lock)]
    labels = {
        "org.opencontainers.image.title": "envbuild "
        + (" ".join(lock.stack.frameworks) or "python"),
        "org.opencontainers.image.description": str(lock.stack),
        VERSION_LABEL: lock.digest[:12],
        STACK_LABEL: msgspec.json.encode(lock.stack).decode(),
        LAYERS_LABEL: ",".join(layer.digest for layer in layers),
    }
    text = environment.get_template("Dockerfile.j2").render(
        part=part,
        lock=lock,
        layers=layers,
        passing={layer.name: layer for layer in passing},
        apt_secret=_APT_SECRET if lock.base else _SOURCES_SECRET,
        fingerprints=_fingerprints(lock),
        built=lock.layer("built") if part != "trusted" else [],
        base_stages=stages,
        labels=labels,
        required_cuda=_required_cuda(lock),
    )
    return text.encode()


def _fingerprints(lock: Lock) -> dict[str, str]:
    """A hash of what each source's build step mounts, and under "" one of the scripts alone.

    It goes into the step's command, since older releases of Podman ignore mounts when caching.
    """
    scripts = _folder(data_path("templates") / "builders", "builders")
    mounted = {f.name: scripts | {"recipe": _instructions(f)} for f in lock.layer("built")}
    return {name: digest_of(files)[:12] for name, files in (mounted | {"": scripts}).items()}


def _required_cuda(lock: Lock) -> str | None:
    """The drivers that NVIDIA's runtime should start the image on. A space means "or"."""
    if lock.stack.cuda is None:
        return None
    cuda = version(lock.stack.cuda)
    # From CUDA 11 on, the major's first driver will do, by minor-version compatibility.
    tests = [f"cuda>={cuda.major}.0" if cuda.major >= 11 else f"cuda>={cuda}"]
    if row := GLOBAL.forward.get(lock.cuda_compat or ""):
        tests += [f"driver>={b},driver<{int(b) + 1}" for b in row.branches.split()]
    return " ".join(tests)


def _word(value: str) -> str:
    """A value that neither the Dockerfile's parser nor a shell finds any meaning in."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+:/@=~!-]*", value):
        raise ValueError(f"{value!r} cannot go into a Dockerfile")
    return value


def _string(value: str) -> str:
    """A value in quotes within which the Dockerfile's parser expands nothing."""
    if not value.isprintable() or "'" in value or "\\" in value:
        raise ValueError(f"{value!r} cannot go into a Dockerfile")
    return f"'{value}'" if '"' in value or "$" in value else f'"{value}"'
