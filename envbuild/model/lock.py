"""The lock, and its file format.

A lock may come from a stranger and its values go into a Dockerfile, so each has a strict pattern.
"""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from envbuild.indexes.conda_forge import CondaPackage, Sha256, Size
from envbuild.matrix.schema import Series, Variables
from envbuild.model.platform import Platform, parse_platform
from envbuild.model.request import APT_PACKAGE, IMAGE_NAME, VARIABLE_NAME, VARIABLE_VALUE
from envbuild.model.stack import Name, Stack, parts_of
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import read_text, versioned_json

SCHEMA = 1
FILE_NAME = "envbuild.lock"

Layer = Literal[
    "cuda",
    "collectives",
    "pip",
    "framework",
    "dependencies",
    "packages",
    "source",
    "built",
    "tools",
]
STACK_LAYERS = ("cuda", "collectives", "pip", "framework", "dependencies")
"""What a source is built on top of."""
Origin = Literal["index", "url", "git", "local"]
Cuda = Literal["optional", "required"]
_Folder = Annotated[str, Meta(pattern=r"^(?!/)(?!(.*/)?\.\.(/|\Z))[^\x00-\x1f]{1,500}\Z")]
# It goes to a solver on this machine, so it can hold no URL, path or option.
_Requirement = Annotated[str, Meta(pattern=r"""^[A-Za-z0-9][\w.,;<>=!~*+"'()\[\] -]{0,500}\Z""")]
_URL = r"^((git\+)?https?|git\+(ssh|git))://[A-Za-z0-9._~:/?@!&()*+,=%\[\]-]+\Z"
Variant = Annotated[str, Meta(pattern=r"^cu[0-9]{2,4}\Z")]


class Recipe(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a source becomes a wheel, in a stage that holds the framework and no other source."""

    origin: Origin
    requires: tuple[_Requirement, ...] = ()
    """What it says that it is built with."""
    tools: tuple["Wheel", ...] = ()
    """The files that meet those requirements, where the framework's layers do not."""
    subdirectory: _Folder | None = None
    editable: bool = False
    mounted: _Folder | None = None
    """Where it lies within the folder that ``run`` mounts."""
    cuda: Cuda | None = None
    """Whether it must come out with kernels, or only may."""
    architectures: Annotated[str, Meta(pattern=r"^([0-9]+\.[0-9](\+PTX)?(;|\Z))+\Z")] | None = None
    """Set where it gets an nvcc."""
    variables: dict[
        Annotated[str, Meta(pattern=VARIABLE_NAME)], Annotated[str, Meta(pattern=VARIABLE_VALUE)]
    ] = msgspec.field(default_factory=dict)
    network: bool = False
    precompile: bool = False
    """Set where its extensions get a step of their own, which stays cached after a Python edit."""

    @property
    def tools_layer(self) -> str:
        """Sources with the same tools share it."""
        hashes = " ".join(tool.sha256 for tool in self.tools)
        return f"tools_{hashlib.sha256(hashes.encode()).hexdigest()[:12]}"


class Wheel(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A wheel or, in the layers ``source`` and ``built``, a source."""

    name: Name
    version: Annotated[str, Meta(pattern=r"^[0-9][A-Za-z0-9.!+]{0,100}\Z")]
    file: Annotated[
        str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._!+-]{0,240}\.(whl|tar(\.gz)?|zip)\Z")
    ]
    sha256: Sha256
    size: Size
    layer: Layer
    url: Annotated[str, Meta(pattern=_URL)] | None = None
    """Only where the user's own requirement is a URL. One of git's ends in its commit."""
    recipe: Recipe | None = None
    """Only in the layer ``built``."""

    @property
    def is_source(self) -> bool:
        return self.layer in ("source", "built")

    @property
    def is_local_copy(self) -> bool:
        """Whether it is a copy of a folder, archive or repository of the machine that locked it."""
        return self.recipe is not None and self.recipe.origin == "local"


class Lock(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Everything that goes into an image, and no word on where to download it."""

    schema: Literal[1]
    platform: Literal["linux/amd64"]
    stack: Stack
    requested: tuple[Name, ...]
    """The packages that the user named. Each must import."""
    conda: Annotated[tuple[CondaPackage, ...], Meta(min_length=1)]
    wheels: tuple[Wheel, ...]
    sdists: tuple[Wheel, ...] = ()
    toolkit: tuple[CondaPackage, ...] = ()
    """CUDA from conda-forge, for stacks older than NVIDIA's wheels, and a compatibility driver."""
    apt: tuple[Annotated[str, Meta(pattern=APT_PACKAGE)], ...] = ()
    base: Annotated[str, Meta(pattern=IMAGE_NAME)] | None = None
    variables: Variables = msgspec.field(default_factory=dict)
    cuda_from_base: bool = False
    """Set where no source offers the stack's CUDA, so that the base must bring it."""
    cuda_compat: Series | None = None
    """The CUDA series of the forward-compatibility driver in ``toolkit``."""
    vendor_variant: Variant | None = None
    """Set where the framework comes from its vendor's index."""
    notes: tuple[str, ...] = ()
    """Why the stack is not the resolver's first choice, where that needs saying."""
    compiler: tuple[CondaPackage, ...] = ()
    """nvcc and its host compiler, for building sources."""
    devel: bool = False
    """Set where the image keeps them."""

    def dumps(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @property
    def image_platform(self) -> Platform:
        """The platform that the stored name ``platform`` stands for."""
        return parse_platform(self.platform)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.dumps()).hexdigest()

    @property
    def has_vendors_base(self) -> bool:
        """Whether the base is the one that a framework comes in, and not the user's choice."""
        return any(self.base == b.image for _, b in parts_of(self.stack) if b.image)

    @property
    def distributions(self) -> tuple[Wheel, ...]:
        return self.wheels + self.sdists

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {file.name: file.recipe for file in self.sdists if file.recipe}

    @property
    def places(self) -> dict[str, Wheel]:
        """Every wheel and source that a build reads, by its place in the context."""
        found = {f"layers/{file.layer}/{file.file}": file for file in self.distributions}
        for recipe in self.recipes.values():
            found |= {f"layers/{recipe.tools_layer}/{tool.file}": tool for tool in recipe.tools}
        return found

    @property
    def conda_places(self) -> dict[str, CondaPackage]:
        layers = {"python": self.conda, "toolkit": self.toolkit, "compiler": self.compiler}
        return {f"layers/{name}/{p.file}": p for name, found in layers.items() for p in found}

    def layer(self, name: Layer) -> list[Wheel]:
        return [wheel for wheel in self.distributions if wheel.layer == name]


def read_lock(path: Path) -> Lock:
    """Read and check a lock file."""
    return parse_lock(read_text(path), str(path))


def parse_lock(text: str | bytes, where: str) -> Lock:
    hint = "`envbuild render -o DIR` writes one, and so does `envbuild make`."
    try:
        lock = msgspec.convert(versioned_json(text, where, "lock", SCHEMA), Lock)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise BadInputError(f"{where} is not a valid lock: {error}.", hint) from error
    if len({wheel.name for wheel in lock.distributions}) < len(lock.distributions):
        raise BadInputError(f"{where} is not a valid lock: it names a wheel twice.", hint)
    tools = [tool for recipe in lock.recipes.values() for tool in recipe.tools]
    misplaced = [
        file for file in lock.distributions if file.layer == "tools" or not _is_sound(file)
    ]
    misplaced += [
        tool for tool in tools if tool.layer != "tools" or tool.url or not _is_sound(tool)
    ]
    misplaced += [wheel for wheel in lock.wheels if wheel.recipe]
    if misplaced:
        raise BadInputError(f"{where} is not a valid lock: {misplaced[0].file} is misplaced.", hint)
    return lock


def _is_sound(file: Wheel) -> bool:
    """Only the layers for sources are built without the secrets."""
    is_git = bool(file.recipe and file.recipe.origin == "git")
    pinned = re.fullmatch(r"git\+\w+://\w.*@[0-9a-f]{40}", file.url or "")
    return (
        file.is_source != file.file.endswith(".whl")
        and (file.layer == "built") == (file.recipe is not None)
        and (bool(pinned) if is_git else not (file.url or "").startswith("git"))
    )
