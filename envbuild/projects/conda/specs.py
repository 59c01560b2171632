"""Translate conda match specs, such as ``numpy=1.26``, into requirements and CUDA versions."""

import re
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.matrix.tables import Matrix
from envbuild.model.request import MAX_REQUIREMENTS
from envbuild.projects.conda.package_names import find_index_name
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.version_unions import NARROWED_NOTE, join_alternatives
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.secret_files import strip_url_secrets

MAX_SPEC_LENGTH = 500
_PYTHON_BUILD_STRING = re.compile(r"py([0-9h_]|$)")
# In these channels a name means the same as on conda-forge. In any other, it may be anything.
_PUBLIC_CHANNELS = {
    *("", "conda-forge", "defaults", "main", "anaconda", "bioconda", "intel"),
    *("pytorch", "pytorch-nightly", "pytorch-lts", "nvidia", "rapidsai", "pyg"),
    *("xformers", "fastai", "huggingface", "fvcore", "iopath", "plotly", "numba"),
}
_NOT_PYTHON_NOTE = (
    "These are not Python packages, and wheels bring their own libraries, so they are left out"
)


class _CondaSpec(NamedTuple):
    name: str
    version: str
    """``*`` if the spec has no version."""
    build: str
    channel: str


def translate_conda_specs(
    texts: list[str], matrix: Matrix, *, is_export: bool
) -> DeclaredDependencies:
    """Translate conda specs into pip requirements, Debian packages and Python and CUDA versions.

    ``is_export`` means that the list came from a command such as ``conda env export``. It then has
    indirect dependencies too, so its programs are not installed from Debian.
    """
    if len(texts) > MAX_REQUIREMENTS:
        raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")
    specs = [_parse_spec(text) for text in texts]
    # Nobody writes a package such as _libgcc_mutex by hand, so it shows that conda wrote the list.
    is_export = is_export or any(spec.name.startswith("_") for spec in specs)
    declared = DeclaredDependencies(cuda=_find_cuda_version(specs, matrix))
    for spec in specs:
        _add_spec(spec, declared, is_export, matrix)
    return declared


def _parse_spec(text: str) -> _CondaSpec:
    # Imported here, because rattler is slow to load and most commands read no conda file.
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    invalid = BadInputError(
        f"{quoted(strip_url_secrets(text))} is not a conda package.",
        "Write each like `- numpy=1.26`. What pip installs goes in a list under `- pip:`.",
    )
    if len(text) > MAX_SPEC_LENGTH or "://" in text:
        raise invalid
    try:
        match_spec = MatchSpec(text.lower())
    except InvalidMatchSpecError:
        raise invalid from None
    # YAML joins a line that lacks its dash to the line before, where it would pass for a version.
    if re.match(r"=*[a-z]{2}", match_spec.version or ""):
        raise invalid

    name = match_spec.name.normalized if match_spec.name else ""
    if not name.startswith("_"):
        name = canonicalize_name(name)
    channel = ""
    if match_spec.channel and match_spec.channel.name:
        # pkgs/main is the channel main, and conda-forge/label/dev is conda-forge.
        channel = match_spec.channel.name.removeprefix("pkgs/").partition("/")[0]
    return _CondaSpec(name, match_spec.version or "*", match_spec.build or "", channel)


def _find_cuda_version(specs: list[_CondaSpec], matrix: Matrix) -> str | None:
    """Return the CUDA version that the specs ask for, or None.

    It comes from a package such as ``cudatoolkit=11.8``, or else from a framework's build string
    such as ``py3.10_cuda11.8_cudnn8_0``.
    """
    versions = {spec.name: spec.version for spec in specs}
    for name in matrix.cuda_names:
        series = _pinned_series(versions.get(name, "*"))
        if series:
            return series
    for spec in specs:
        match = re.search(r"cuda([0-9]{1,2})\.?([0-9])", spec.build)
        if match and _is_framework(spec, matrix):
            return f"{match[1]}.{match[2]}"
    return None


def _pinned_series(version: str) -> str | None:
    """Return ``11.7`` for a conda version such as ``11.7.0``, and None for a range."""
    match = re.fullmatch(r"(?:==)?([0-9]{1,4}(?:\.[0-9]{1,4})?)(\.[\w.*]+)?", version)
    return match[1] if match else None


def _is_framework(spec: _CondaSpec, matrix: Matrix) -> bool:
    row = matrix.find_naming(spec.name)
    name = row.becomes if row and row.becomes else spec.name
    return find_owning_framework(name, matrix) is not None


def _add_spec(
    spec: _CondaSpec, declared: DeclaredDependencies, is_export: bool, matrix: Matrix
) -> None:
    """Translate one conda package, and record the result in ``declared``.

    It becomes a pip requirement, a Python or cuDNN version, a Debian package, or a note that it is
    left out.
    """
    row = matrix.find_naming(spec.name)
    index_name = find_index_name(spec.name, matrix)
    # A table that has the exact name wins over a wildcard row such as lib*.
    kind = row.kind if row and not index_name else "python"
    series = _pinned_series(spec.version)

    if spec.build.startswith("pypi"):
        # pip installed it, so the name is already the index's.
        declared.lines.append(spec.name + _translate_version(spec, declared, exact=True))
    elif spec.name == "python" and series:
        # An image has the newest release of a series.
        declared.requires_python = f"=={series}.*"
    elif spec.name == "python":
        declared.requires_python = _translate_version(spec, declared, exact=False)
    elif spec.name == "cudnn" and series:
        declared.cudnn = series
    elif kind == "cuda" and series:
        pass  # _find_cuda_version has used it.
    elif kind == "program" and not (is_export or spec.build):
        declared.apt.append(spec.name)
        declared.note_change("These come from Debian, at its versions", spec.name)
    elif spec.name == "pip":
        if spec.version != "*":
            heading = "These are not pinned, and get the newest release for the image's Python"
            declared.note_change(heading, "pip")
    elif kind in ("cuda", "library", "program") or spec.name == "cudnn" or _is_native(spec, matrix):
        declared.note_change(_NOT_PYTHON_NOTE, spec.name)
    elif kind == "system":
        # The reader of requirement lines leaves it out, and writes the note.
        declared.lines.append(spec.name)
    elif not index_name or spec.channel not in _PUBLIC_CHANNELS:
        requirement = spec.name + _translate_version(spec, declared, exact=True)
        declared.unmapped_conda_packages[spec.name] = requirement
    elif index_name == spec.name or _is_framework(spec, matrix):
        declared.lines.append(index_name + _translate_version(spec, declared, exact=True))
    else:
        # A wheel's version may have one more part than conda's, as OpenCV's has.
        declared.lines.append(index_name + _translate_version(spec, declared, exact=False))
        renamed = f"{spec.name} as {index_name}"
        declared.note_change("These have another name on the Python index", renamed)


def _is_native(spec: _CondaSpec, matrix: Matrix) -> bool:
    """Return whether a spec's build string shows that the package is not a Python package.

    The complete build string of a Python package mentions Python, as ``py37h2d18471_0`` does.
    """
    if not spec.build or "*" in spec.build:
        return False
    return not _PYTHON_BUILD_STRING.search(spec.build) and not _is_framework(spec, matrix)


def _translate_version(spec: _CondaSpec, declared: DeclaredDependencies, *, exact: bool) -> str:
    """Translate a conda spec's version into a specifier for pip.

    ``1.2`` becomes ``==1.2.*``. ``1.2.3`` becomes ``==1.2.3`` if ``exact`` is set, and
    ``==1.2.3.*`` otherwise. If pip cannot express the same versions, add a note to ``declared``.
    """
    alternatives = [_translate_clauses(text, exact=exact) for text in spec.version.split("|")]
    try:
        for clauses in alternatives:
            SpecifierSet(",".join(clauses))
        joined = join_alternatives(alternatives)
    except (InvalidSpecifier, InvalidVersion):
        heading = "pip cannot express these versions, so the packages are not pinned"
        declared.note_change(heading, f"{spec.name} {spec.version}")
        return ""
    if not joined.is_exact:
        declared.note_change(NARROWED_NOTE, f"{spec.name} {joined.specifier}")
    return str(SpecifierSet(joined.specifier))


def _translate_clauses(version: str, *, exact: bool) -> list[str]:
    clauses = []
    for clause in version.strip("()").split(","):
        plain = re.fullmatch(r"(?P<equals>==)?(?P<release>[0-9]+(?:\.[0-9]+)*)(\.\*)?", clause)
        if plain:
            is_complete = plain["equals"] or plain["release"].count(".") >= 2
            wildcard = "" if exact and is_complete else ".*"
            clauses.append(f"=={plain['release']}{wildcard}")
        elif clause[:1].isdecimal():
            # A version with letters, such as 2.0rc1, cannot take a wildcard.
            clauses.append("==" + clause.removesuffix(".*"))
        elif clause != "*":
            clauses.append(clause)
    return clauses
