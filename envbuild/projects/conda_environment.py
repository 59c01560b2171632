"""conda's ``environment.yml``, and what ``conda list`` exports."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from envbuild.compatibility.requested_frameworks import owner
from envbuild.matrix.tables import GLOBAL
from envbuild.model.request import MAX_REQUIREMENTS, without_secrets
from envbuild.projects.conda_names import index_name_of
from envbuild.projects.declared_dependencies import DeclaredDependencies
from envbuild.projects.documents import yaml_document
from envbuild.projects.version_unions import NARROWED, join_alternatives
from envbuild.util.errors import BadInputError, quoted

_SECTIONS = {"name", "channels", "dependencies", "prefix", "variables", "platforms"}
_MAX_SPEC = 500
_EXPORTED = re.compile(r"^ *(@EXPLICIT|[\w.-]+=[\w.+!]+=[\w.]+) *$", re.MULTILINE)
_ARCHIVE = re.compile(r".*/([^/]+)-([^/-]+)-([^/-]+)\.(?:conda|tar\.bz2)(?:#.*)?")
_PYTHON_BUILD = re.compile(r"py([0-9h_]|$)")
# Where a name means what it does on conda-forge. In any other channel it may be anybody's.
_PUBLIC_CHANNELS = {"", "conda-forge", "defaults", "main", "anaconda", "bioconda", "intel"}
_PUBLIC_CHANNELS |= {"pytorch", "pytorch-nightly", "pytorch-lts", "nvidia", "rapidsai", "pyg"}
_PUBLIC_CHANNELS |= {"xformers", "fastai", "huggingface", "fvcore", "iopath", "plotly", "numba"}
_LEFT = "These are not Python packages, and wheels bring their own libraries, so they are left out"


class Spec(NamedTuple):
    name: str
    version: str
    build: str
    channel: str = ""


def is_export(text: str) -> bool:
    """Whether a text file came from ``conda list --export`` or ``--explicit``."""
    return bool(_EXPORTED.search(text))


def from_export(lines: Iterable[str]) -> DeclaredDependencies:
    found = ((line, _ARCHIVE.fullmatch(line[:_MAX_SPEC])) for line in lines if line != "@EXPLICIT")
    return _declared(["=".join(url.groups()) if url else line for line, url in found], True)


def from_environment(text: str) -> DeclaredDependencies:
    document = yaml_document(text)
    if "dependencies" not in document:
        raise BadInputError(
            "It has no dependencies, so it is no conda environment.",
            "-r reads a requirements file, a pyproject.toml or an environment.yml.",
        )
    specs, pip = [], []
    for key, value in _entries(document["dependencies"]):
        if key is None or key in ("sel(linux)", "sel(unix)"):
            specs.append(_text(value))
        elif key == "pip":
            pip += [_text(line) for line in _list(value, "pip")]
        elif not key.startswith("sel("):
            specs.append(key + "=" * _text(value)[:1].isdecimal() + _text(value))
    found = _declared(specs, "prefix" in document)
    found.lines = [*_not_in(pip, found.lines), *pip]
    for line in pip:
        found.unknown.pop(canonicalize_name(re.split(r"[^\w.-]", line)[0]), None)
    if isinstance(variables := document.get("variables"), dict) and variables:
        found.notes.append(
            f"Its variables are not set in the image, so give them to `envbuild run -e`: "
            f"{', '.join(variables)}."
        )
    for key in sorted(document.keys() - _SECTIONS):
        found.changed.append(("conda reads only what is under dependencies, and so not", key))
    return found


def _entries(dependencies: object) -> Iterator[tuple[str | None, object]]:
    for entry in _list(dependencies, "dependencies"):
        if isinstance(entry, dict):
            yield from ((key.lower(), value) for key, value in entry.items())
        else:
            yield None, entry


def _list(value: object, key: str) -> list[object]:
    if value == "":
        return []
    if not isinstance(value, list):
        raise BadInputError(f"{key} must be a list, with a dash and a space before each package.")
    if len(value) > MAX_REQUIREMENTS:
        raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")
    return [entry for entry in value if entry != ""]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise BadInputError("A dependency must be one line of text, like `- numpy=1.26`.")
    return value


def _not_in(pip: list[str], lines: list[str]) -> list[str]:
    """pip runs after conda, so where both name a package and pip pins it, pip's pin holds."""
    found = (re.match(r"([\w.-]+) *(\[.*?\])? *[=<>~@]", line) for line in pip)
    pinned = {canonicalize_name(match[1]) for match in found if match}
    return [line for line in lines if re.split(r"[^\w-]", line)[0] not in pinned]


def _declared(texts: list[str], is_exported: bool) -> DeclaredDependencies:
    if len(texts) > MAX_REQUIREMENTS:
        raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")
    specs, found = [_spec(text) for text in texts], DeclaredDependencies()
    is_exported = is_exported or any(spec.name.startswith("_") for spec in specs)
    found.cuda = _cuda(specs)
    for spec in specs:
        _add(spec, found, is_exported)
    return found


def _spec(text: str) -> Spec:
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    try:
        parsed = MatchSpec(text.lower() if len(text) <= _MAX_SPEC and "://" not in text else "?")
    except InvalidMatchSpecError:
        parsed = None
    # A line that lacks its dash runs on from the last, and would pass for a version.
    if parsed is None or re.match(r"=*[a-z]{2}", parsed.version or ""):
        raise BadInputError(
            f"{quoted(without_secrets(text))} is not a conda package.",
            "Write each like `- numpy=1.26`. What pip installs goes in a list under `- pip:`.",
        )
    name = parsed.name.normalized if parsed.name else ""
    usual = name if name.startswith("_") else canonicalize_name(name)
    channel = (parsed.channel.name or "") if parsed.channel else ""
    owner_of_channel = channel.removeprefix("pkgs/").partition("/")[0]
    return Spec(usual, parsed.version or "*", parsed.build or "", owner_of_channel)


def _cuda(specs: list[Spec]) -> str | None:
    """From the package that says it most directly, or else from a framework's build string."""
    versions = {spec.name: spec.version for spec in specs}
    stated = (_series(versions[name]) for name in GLOBAL.cuda_names if name in versions)
    builds = (re.search(r"cuda([0-9]{1,2})\.?([0-9])", s.build) for s in specs if _is_framework(s))
    return next(filter(None, stated), None) or next((f"{b[1]}.{b[2]}" for b in builds if b), None)


def _series(version: str) -> str | None:
    found = re.fullmatch(r"(?:==)?([0-9]{1,4}(?:\.[0-9]{1,4})?)(\.[\w.*]+)?", version)
    return found[1] if found else None


def _is_framework(spec: Spec) -> bool:
    row = GLOBAL.naming(spec.name)
    return owner(row.becomes if row and row.becomes else spec.name) is not None


def _add(spec: Spec, found: DeclaredDependencies, is_exported: bool) -> None:
    row = GLOBAL.naming(spec.name)
    index_name = index_name_of(spec.name)
    # A table that spells a name out comes before a wildcard such as lib*.
    kind = row.kind if row and not index_name else "python"
    if spec.build.startswith("pypi"):
        found.lines.append(spec.name + _specifier(spec, found, exact=True))
    elif spec.name == "python":
        # An image has the last release of a series.
        pinned = _series(spec.version)
        found.requires_python = f"=={pinned}.*" if pinned else _specifier(spec, found, exact=False)
    elif spec.name == "cudnn" and _series(spec.version):
        found.cudnn = _series(spec.version)
    elif kind == "cuda" and _series(spec.version):
        return
    elif kind == "program" and not (is_exported or spec.build):
        found.apt.append(spec.name)
        found.changed.append(("These come from Debian, at its versions", spec.name))
    elif spec.name == "pip":
        if spec.version != "*":
            found.changed.append(("The image has the newest that its Python allows of", "pip"))
    elif kind in ("cuda", "library", "program") or spec.name == "cudnn" or _is_native(spec):
        found.changed.append((_LEFT, spec.name))
    elif kind == "system":
        found.lines.append(spec.name)
    elif not index_name or spec.channel not in _PUBLIC_CHANNELS:
        found.unknown[spec.name] = spec.name + _specifier(spec, found, exact=True)
    elif index_name == spec.name or _is_framework(spec):
        found.lines.append(index_name + _specifier(spec, found, exact=True))
    else:
        # A wheel's version may have one more part than conda's, as OpenCV's has.
        found.lines.append(index_name + _specifier(spec, found, exact=False))
        renamed = f"{spec.name} as {index_name}"
        found.changed.append(("These have another name on the Python index", renamed))


def _is_native(spec: Spec) -> bool:
    """In an export, the build string of a Python package names Python."""
    is_whole = spec.build and "*" not in spec.build
    return bool(is_whole) and not _PYTHON_BUILD.search(spec.build) and not _is_framework(spec)


def _specifier(spec: Spec, found: DeclaredDependencies, *, exact: bool) -> str:
    """conda's version as pip's. ``1.2`` is a series in both."""
    alternatives = [_clauses(text, exact=exact) for text in spec.version.split("|")]
    try:
        SpecifierSet(",".join(clause for clauses in alternatives for clause in clauses))
        versions = join_alternatives(alternatives)
    except (InvalidSpecifier, InvalidVersion):
        unpinned = f"{spec.name} {spec.version}"
        found.changed.append(("pip has no way to say these versions, so any will do", unpinned))
        return ""
    if not versions.is_exact:
        found.changed.append((NARROWED, f"{spec.name} {versions.specifier}"))
    return str(SpecifierSet(versions.specifier))


def _clauses(version: str, *, exact: bool) -> list[str]:
    clauses = []
    for clause in version.strip("()").split(","):
        if plain := re.fullmatch(r"(==)?([0-9]+(?:\.[0-9]+)*)(\.\*)?", clause):
            is_whole = exact and (plain[1] or plain[2].count(".") >= 2)
            clauses.append(f"=={plain[2]}" + ".*" * (not is_whole))
        elif clause != "*":
            clauses.append("==" + clause.removesuffix(".*") if clause[:1].isdecimal() else clause)
    return clauses
