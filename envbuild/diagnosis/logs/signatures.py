"""Define and load the files in ``matrices/diagnosis``: known error messages, and their fixes.

``envbuild refresh`` never changes these files, so they are read once, from the installed package.
"""

import re
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field, structs

from envbuild.diagnosis.logs.phrases import Phrase, expand_alternatives
from envbuild.diagnosis.logs.terms import parse_rule
from envbuild.matrix.causes import Cause
from envbuild.matrix.data_files import read_toml
from envbuild.matrix.schema import MatrixRow, Patterns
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
"""The ranks that a signature can have, from the strongest evidence to the weakest.

docs/development/diagnosis-data.md describes each rank.
"""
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
    """A known log message, in all its wordings, with its cause and advice on how to fix it.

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
    general_fix: bool = False
    package_fix: dict[str, Steps] = field(default_factory=dict)
    fixed_in: str | None = None
    package: str | None = None
    framework: str | None = None
    packages: tuple[str, ...] = ()
    image: bool = True
    devel: bool = False
    hides: bool = False
    own_frame: bool = False
    plain_message: bool = False
    capabilities: str | None = None

    def __post_init__(self) -> None:
        if self.candidates and not self.check and self.rank != "remark":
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
        """All the phrases to search for in a log.

        There is one for each spelling that the ``a|b`` alternatives allow. There are also phrases
        such as "CUDA error 35" for each CUDA error number in ``codes``.
        """
        phrases = list(self.phrases)
        for code in self.codes:
            phrases += [template.format(code) for template in _ERROR_CODE_PHRASES]
        expanded: list[Phrase] = []
        for phrase in phrases:
            expanded.extend(expand_alternatives(phrase))
        return expanded

    @property
    def possible_causes(self) -> tuple[Cause, ...]:
        """Every cause that this message can have: the usual ``cause``, and then ``candidates``."""
        return (self.cause, *self.candidates)


class FactPattern(Struct, frozen=True, forbid_unknown_fields=True):
    """A regular expression that finds a fact in a log, such as the CUDA version.

    The fact's value is made by joining the expression's captured groups with dots. For example, the
    groups ``12`` and ``6`` give ``12.6``.
    """

    fact: FactName
    pattern: str
    example: tuple[str, str]
    """A sample text, and the value that the pattern must find in it."""

    def __post_init__(self) -> None:
        _require_bounded(self.pattern)


class CauseAdvice(Struct, frozen=True, forbid_unknown_fields=True):
    """The general advice for one cause of failure, which applies to every framework."""

    fix: Steps
    no_image: str | None = None
    """The reason why a new image cannot fix this cause. None if a new image can."""


class FrameworkProfile(MatrixRow, frozen=True):
    """Patterns that recognise a framework and its version in a log, and fixes specific to it."""

    raised: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    fix: dict[Cause, Steps] = field(default_factory=dict)
    image_cures: tuple[Cause, ...] | None = None
    """The only causes that a new image can fix for this framework. None means no restriction."""

    def __post_init__(self) -> None:
        _require_bounded(*self.raised, *self.logged, *self.versions)


class PackageProfile(MatrixRow, frozen=True):
    """How to recognise a GPU package such as vLLM in a log, its own messages, and its fixes.

    docs/development/diagnosis-data.md describes the fields.
    """

    name: str
    modules: tuple[str, ...]
    siblings: tuple[str, ...] = ()
    callers: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    part_of: str | None = None
    fix: dict[Cause, Steps] = field(default_factory=dict)
    signatures: tuple[Signature, ...] = ()

    def __post_init__(self) -> None:
        _require_bounded(*self.versions)


class LibraryProvider(Struct, frozen=True, forbid_unknown_fields=True):
    """The Python requirement (``pip``) or the Debian package (``apt``) that holds a library."""

    files: Patterns
    pip: str | None = None
    apt: str | None = None


class _SignaturesFile(Struct, forbid_unknown_fields=True):
    """The contents of one TOML file in ``matrices/diagnosis/signatures``."""

    signatures: list[Signature]


class _FactsFile(Struct, forbid_unknown_fields=True):
    """The contents of ``matrices/diagnosis/facts.toml``."""

    statements: list[FactPattern]


def _require_bounded(*patterns: str) -> None:
    """Raise ValueError if a regular expression repeats without a limit, as with ``*`` or ``+``.

    Such an expression could take quadratic time on a long log.
    """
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
    """Load every signature (known log message), in order of file name and then of position."""
    signatures = []
    for path in sorted((diagnosis_data_folder() / "signatures").glob("*.toml")):
        signatures += read_toml(path, _SignaturesFile).signatures
    for profile in load_package_profiles().values():
        signatures += [structs.replace(row, package=profile.name) for row in profile.signatures]
    return signatures


@cache
def load_package_profiles() -> dict[str, PackageProfile]:
    """Return the profile of each GPU package in ``matrices/diagnosis/packages``, by its name."""
    profiles = {}
    for path in sorted((diagnosis_data_folder() / "packages").glob("*.toml")):
        profile = read_toml(path, PackageProfile)
        profiles[profile.name] = profile
        for name in profile.siblings:
            profiles[name] = PackageProfile(name, (name,), fix=profile.fix, source=profile.source)
    return profiles


@cache
def load_library_providers() -> list[LibraryProvider]:
    """Return the rows of ``libraries.toml``, which say what to install for a missing library."""
    path = diagnosis_data_folder() / "libraries.toml"
    return read_toml(path, dict[str, list[LibraryProvider]])["libraries"]


@cache
def load_terms() -> dict[str, tuple[Wording, ...]]:
    """Return the wordings of each term in ``terms.toml``, such as all the ways to say "too old".

    A signature's ``together`` rules refer to these terms by name.
    """
    return read_toml(diagnosis_data_folder() / "terms.toml", dict[str, tuple[Wording, ...]])


@cache
def load_fact_patterns() -> list[FactPattern]:
    """Return the patterns that find versions and GPU names in a log, the most reliable first."""
    return read_toml(diagnosis_data_folder() / "facts.toml", _FactsFile).statements


@cache
def load_advice() -> dict[Cause, CauseAdvice]:
    """Return the general advice for each cause."""
    return read_toml(diagnosis_data_folder() / "advice.toml", dict[Cause, CauseAdvice])


def load_framework_profile(framework: str | None) -> FrameworkProfile:
    """Return a framework's log patterns and fixes from ``frameworks.toml``, or an empty profile."""
    return _load_profiles().get(framework or "") or FrameworkProfile(source="matrix")


@cache
def _load_profiles() -> dict[str, FrameworkProfile]:
    return read_toml(diagnosis_data_folder() / "frameworks.toml", dict[str, FrameworkProfile])
