"""The schema of the files in ``matrices/diagnosis``, and the functions that load them.

A refresh never changes these files, so they are read from the installed package, once.
"""

import re
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from envbuild.diagnosis.logs.phrases import Phrase, expand_alternatives
from envbuild.diagnosis.logs.terms import parse_rule
from envbuild.matrix.causes import Cause
from envbuild.matrix.data_files import read_toml
from envbuild.matrix.schema import MatrixRow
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
GUESS_RANKS: tuple[Rank, ...] = ("guess", "hint")

FactName = Literal[
    "python", "cuda", "cudnn", "driver", "gpu", "compute_capability", "driver_cuda", "system"
]
Steps = tuple[str, ...]
Wording = Annotated[str, Meta(pattern=r"^[a-z0-9|*#+]+( [a-z0-9|*#+]+\??)*$")]

# How programs print one of CUDA's error codes without its name or text.
_ERROR_CODE_PHRASES = (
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


class Signature(MatrixRow, frozen=True, dict=True):
    """A group of log messages that have the same meaning.

    docs/development/diagnosis-data.md describes the fields.
    """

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
        for rule in self.together:
            for term in parse_rule(rule):
                if term.name not in load_terms():
                    raise ValueError(f"terms.toml lacks {term.name}")
        _require_bounded(*self.patterns)

    @cached_property
    def expanded_phrases(self) -> list[Phrase]:
        """Every phrase without alternatives, including those that ``codes`` stand for."""
        phrases = list(self.phrases)
        for code in self.codes:
            phrases += [template.format(code) for template in _ERROR_CODE_PHRASES]
        expanded: list[Phrase] = []
        for phrase in phrases:
            expanded.extend(expand_alternatives(phrase))
        return expanded

    @property
    def possible_causes(self) -> tuple[Cause, ...]:
        """The usual cause, followed by the other candidates."""
        return (self.cause, *self.candidates)


class FactPattern(Struct, frozen=True, forbid_unknown_fields=True):
    """One way in which logs state a fact. The pattern's groups, joined by dots, are the value."""

    fact: FactName
    pattern: str
    example: tuple[str, str]
    """A sample text, and the value that the pattern must find in it."""

    def __post_init__(self) -> None:
        _require_bounded(self.pattern)


class CauseAdvice(Struct, frozen=True, forbid_unknown_fields=True):
    """What to do about a cause, in any framework."""

    fix: Steps
    no_image: str | None = None
    """Why another image would not help, if it would not."""


class FrameworkProfile(MatrixRow, frozen=True):
    """How to recognise a framework in a log other than by name, and the advice for its users."""

    raised: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    fix: dict[Cause, Steps] = field(default_factory=dict)
    image_cures: tuple[Cause, ...] | None = None
    """The only causes that a new image can fix. None sets no limit."""

    def __post_init__(self) -> None:
        _require_bounded(*self.raised, *self.logged, *self.versions)


class _SignaturesFile(Struct, forbid_unknown_fields=True):
    """A file in ``signatures/``."""

    signatures: list[Signature]


class _FactsFile(Struct, forbid_unknown_fields=True):
    """``facts.toml``."""

    statements: list[FactPattern]


def _require_bounded(*patterns: str) -> None:
    """Raise ValueError for an unbounded repetition, which could take quadratic time on a log."""
    for pattern in patterns:
        # Escapes and character classes may contain a literal * or +.
        operators = re.sub(r"\\.|\[(?:\\.|[^]])+\]", "", pattern)
        if re.search(r"\*|(?<!\})\+|\{[0-9]*,\}", operators):
            raise ValueError(f"A repetition in {pattern} has no upper bound")


def diagnosis_data_folder() -> Path:
    """Return the installed folder ``matrices/diagnosis``."""
    return data_path("matrices") / "diagnosis"


@cache
def load_signatures() -> list[Signature]:
    """Return the signatures of all files, in the order in which they are written."""
    signatures = []
    for path in sorted((diagnosis_data_folder() / "signatures").glob("*.toml")):
        signatures += read_toml(path, _SignaturesFile).signatures
    return signatures


@cache
def load_terms() -> dict[str, tuple[Wording, ...]]:
    """Return the wordings of each term that a ``together`` rule may name."""
    return read_toml(diagnosis_data_folder() / "terms.toml", dict[str, tuple[Wording, ...]])


@cache
def load_fact_patterns() -> list[FactPattern]:
    """Return the patterns for facts, strongest evidence first."""
    return read_toml(diagnosis_data_folder() / "facts.toml", _FactsFile).statements


@cache
def load_advice() -> dict[Cause, CauseAdvice]:
    """Return the general advice for each cause."""
    return read_toml(diagnosis_data_folder() / "advice.toml", dict[Cause, CauseAdvice])


def load_framework_profile(framework: str | None) -> FrameworkProfile:
    """Return a framework's profile, or an empty one if ``frameworks.toml`` has none."""
    return _load_profiles().get(framework or "") or FrameworkProfile(source="matrix")


@cache
def _load_profiles() -> dict[str, FrameworkProfile]:
    return read_toml(diagnosis_data_folder() / "frameworks.toml", dict[str, FrameworkProfile])
