"""The files in ``matrices/diagnosis``: their shape, and reading them when first needed."""

import re
from functools import cache, cached_property
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from envbuild.diagnosis.logs.phrases import Phrase, wordings
from envbuild.diagnosis.logs.terms import named_in
from envbuild.matrix.causes import Cause
from envbuild.matrix.schema import Row
from envbuild.matrix.tables import read_toml
from envbuild.util.resources import data_path

Rank = Literal[
    "root",
    "error",
    "bug",
    "warning",
    "vague",
    "guess",
    "hint",
    "failure",
    "harmless",
    "doubt",
    "noise",
    "clue",
    "remark",
]
RANKS: tuple[Rank, ...] = get_args(Rank)
"""Strongest first. docs/development/diagnosis-data.md describes them."""
GUESSES: tuple[Rank, ...] = ("guess", "hint")

Fact = Literal[
    "python", "cuda", "cudnn", "driver", "gpu", "compute_capability", "driver_cuda", "system"
]
Steps = tuple[str, ...]
Wording = Annotated[str, Meta(pattern=r"^[a-z0-9|*#+]+( [a-z0-9|*#+]+\??)*$")]

# How programs print one of CUDA's error codes without its name or text.
_BY_NUMBER = (
    "CUDA error|failure {}",
    "CUDA runtime|driver error {}",
    "CUDA error code {}",
    "cudaError|cudaError_t|CUresult {}",
    "cudaGetDeviceCount|cuInit returned {}",
    "cuda* failed with error {}",
    "cudaSuccess ({} vs. 0)",
    "cudaError|cudaError_t|CUresult code|enum {}",
    "CUDA initialization failure with error {}",
    "[{}] Call to cu*",
    "CudaAPIError: [{}]",
    "cuda* failed with error|status code {}",
    "cuda* returned error|status|code {}",
)


class Signature(Row, frozen=True, dict=True):
    """Messages that mean one thing. docs/development/diagnosis-data.md describes the fields."""

    cause: Cause
    means: str
    phrases: tuple[Annotated[str, Meta(pattern=r"^[^*.]")], ...] = ()
    patterns: tuple[str, ...] = ()
    together: tuple[str, ...] = ()
    reach: int = 8
    rank: Rank = "error"
    codes: tuple[int, ...] = ()
    candidates: tuple[Cause, ...] = ()
    check: str | None = None
    fix: Steps = ()
    framework: str | None = None
    packages: tuple[str, ...] = ()
    image: bool = True
    devel: bool = False
    hides: bool = False
    own_frame: bool = False
    plain_message: bool = False
    capabilities: str | None = None

    def __post_init__(self) -> None:
        if self.candidates and not self.check:
            raise ValueError("Candidates need the check that separates them")
        if not (self.phrases or self.patterns or self.together):
            raise ValueError("A signature needs phrases, patterns or terms")
        if lacking := {name for rule in self.together for _, name in named_in(rule)} - {*terms()}:
            raise ValueError(f"terms.toml lacks {', '.join(sorted(lacking))}")
        _check_patterns(*self.patterns)

    @cached_property
    def wordings(self) -> list[Phrase]:
        numbered = (form.format(code) for code in self.codes for form in _BY_NUMBER)
        return [each for phrase in (*self.phrases, *numbered) for each in wordings(phrase)]


class Statement(Struct, frozen=True, forbid_unknown_fields=True):
    """One way to state a fact. The pattern's groups, joined by dots, are its value."""

    fact: Fact
    pattern: str
    example: tuple[str, str]
    """A text, and the value in it."""

    def __post_init__(self) -> None:
        _check_patterns(self.pattern)


class Advice(Struct, frozen=True, forbid_unknown_fields=True):
    """What to do about a cause, in any framework."""

    fix: Steps
    no_image: str | None = None
    """Why another image would not help, if it would not."""


class Profile(Row, frozen=True):
    """How a framework shows in a text besides by its names, and the advice for its users."""

    raised: Steps = ()
    logged: Steps = ()
    versions: Steps = ()
    fix: dict[Cause, Steps] = field(default_factory=dict)
    image_cures: tuple[Cause, ...] | None = None

    def __post_init__(self) -> None:
        _check_patterns(*self.raised, *self.logged, *self.versions)


class _Signatures(Struct, forbid_unknown_fields=True):
    signatures: list[Signature]


class _Statements(Struct, forbid_unknown_fields=True):
    statements: list[Statement]


def _check_patterns(*patterns: str) -> None:
    for pattern in patterns:
        bare = re.sub(r"\\.|\[(?:\\.|[^]])+\]", "", pattern)
        if re.search(r"\*|(?<!\})\+|\{[0-9]*,\}", bare):
            raise ValueError(f"A repetition in {pattern} has no upper bound")


@cache
def signatures() -> list[Signature]:
    files = sorted((data_path("matrices") / "diagnosis/signatures").glob("*.toml"))
    return [row for path in files for row in read_toml(path, _Signatures).signatures]


@cache
def terms() -> dict[str, tuple[Wording, ...]]:
    return read_toml(data_path("matrices") / "diagnosis/terms.toml", dict[str, tuple[Wording, ...]])


@cache
def statements() -> list[Statement]:
    """Best evidence first."""
    return read_toml(data_path("matrices") / "diagnosis/facts.toml", _Statements).statements


@cache
def advice() -> dict[Cause, Advice]:
    return read_toml(data_path("matrices") / "diagnosis/advice.toml", dict[Cause, Advice])


@cache
def _profiles() -> dict[str, Profile]:
    return read_toml(data_path("matrices") / "diagnosis/frameworks.toml", dict[str, Profile])


def profile(framework: str | None) -> Profile:
    """A framework needs none: the matrix has its names."""
    return _profiles().get(framework or "") or Profile(source="matrix")
