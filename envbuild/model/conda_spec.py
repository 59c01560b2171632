"""Define ``CondaSpec``, a parsed conda match spec such as ``conda-forge::numpy=1.26``."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from envbuild.model.conda_package import CHANNEL_NAME
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.secret_files import strip_url_secrets

MAX_SPEC_LENGTH = 1000
_SUBDIR = re.compile(r"/(noarch|(linux|osx|win)-\w+)/?\Z")
_SUPPORTED_KEYS = {"version", "build", "channel", "subdir", "sha256", "md5"}


class CondaSpec(NamedTuple):
    """A requirement on a conda package. An empty field allows any value."""

    name: str
    version: str = ""
    """A range in conda's syntax, such as ``1.26.*`` or ``>=1,<2``."""
    build: str = ""
    channel: str = ""
    """A channel's name or URL."""
    checksum: str = ""
    """The file's hash, as ``sha256=...`` or ``md5=...``."""

    def __str__(self) -> str:
        channel = f"{self.channel}::" if self.channel else ""
        checksum = f"[{self.checksum}]" if self.checksum else ""
        return f"{channel}{self.label}{checksum}"

    @property
    def label(self) -> str:
        """The spec as messages name it, without its channel and hash."""
        if self.build:
            return f"{self.name} {self.version or '*'} {self.build}"
        return f"{self.name} {self.version}".rstrip()

    @property
    def series(self) -> str | None:
        """The series that the spec pins, such as ``11.7`` for ``11.7.0.*``. None for a range."""
        match = re.fullmatch(r"(?:==)?([0-9]{1,4}(?:\.[0-9]{1,4})?)(\.[\w.*]+)?", self.version)
        return match[1] if match else None

    @property
    def names_one_build(self) -> bool:
        """Whether the spec has an exact version and a whole build string, as in an export."""
        return self.version.startswith("==") and bool(self.build) and "*" not in self.build

    def without_build(self) -> "CondaSpec":
        """Return a spec that allows every build of the same versions."""
        return self._replace(build="", checksum="")

    def pip_specifier(self) -> SpecifierSet | None:
        """Return the version range in pip's syntax, or None if pip cannot express it.

        pip has no "or", so only the last of several alternatives is kept.
        """
        clauses = []
        for clause in self.version.rpartition("|")[2].strip("()").split(","):
            if clause[:1].isdecimal():
                # A version with letters, such as 2.0rc1, cannot take a wildcard.
                has_letters = re.search("[a-zA-Z]", clause)
                clause = "==" + (clause.removesuffix(".*") if has_letters else clause)
            clauses.append(clause)
        try:
            return SpecifierSet(",".join(clauses))
        except InvalidSpecifier:
            return None


def conda_version_range(specifier: SpecifierSet) -> str:
    """Return a pip specifier in conda's syntax. Local versions such as ``+cu126`` are removed."""
    clauses = []
    for clause in sorted(specifier, key=str):
        version = clause.version.partition("+")[0]
        if clause.operator == "==" and version.endswith(".*"):
            clauses.append(version)
        else:
            clauses.append(clause.operator[:2] + version)
    return ",".join(clauses)


def merge_conda_specs(specs: Iterable[CondaSpec]) -> list[CondaSpec]:
    """Return one spec for each package, which allows the versions that all its specs allow."""
    merged: dict[str, CondaSpec] = {}
    for spec in specs:
        earlier = merged.get(spec.name, spec)
        ranges = [version for version in dict.fromkeys([earlier.version, spec.version]) if version]
        if len(ranges) > 1:
            ranges = [f"({version})" if "|" in version else version for version in ranges]
        merged[spec.name] = spec._replace(
            version=",".join(ranges),
            build=spec.build or earlier.build,
            channel=spec.channel or earlier.channel,
            checksum=spec.checksum or earlier.checksum,
        )
    return list(merged.values())


def strip_channel_secrets(text: str) -> str:
    """Return text without a URL's login, or the ``/t/TOKEN`` of a channel's URL."""
    return re.sub(r"/t/[^/\s]+", "/t/****", strip_url_secrets(text))


def quote_without_secrets(text: str) -> str:
    """Quote a spec, a channel or a package's URL for a message, with no login or ``/t/TOKEN``."""
    return quoted(strip_channel_secrets(text))


def parse_conda_spec(text: str) -> CondaSpec:
    """Parse a match spec as conda does. Raise ``BadInputError`` if it is invalid."""
    # Imported here, because rattler is slow to load and most requests have no conda package.
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    shown = quote_without_secrets(text)
    invalid = BadInputError(
        f"{shown} is not a conda package.",
        "Write each like numpy=1.26. In environment.yml, what pip installs goes under `- pip:`.",
    )
    channel, _, package = text.strip().rpartition("::")
    if len(text) > MAX_SPEC_LENGTH or not package.isprintable() or not package.isascii():
        raise invalid
    keys = set(re.findall(r"[\[,]\s*([a-z]\w*)\s*=", package))
    if not keys <= _SUPPORTED_KEYS:
        raise BadInputError(
            f"{shown} selects by {min(keys - _SUPPORTED_KEYS)}, which envbuild does not support.",
            "Select by version and build string, like numpy=1.26.4=py312*",
        )
    if "/" in package.partition("[")[0]:
        raise invalid
    try:
        match_spec = MatchSpec(package)
    except InvalidMatchSpecError:
        raise invalid from None
    version = match_spec.version or ""
    name = match_spec.name.normalized if match_spec.name else ""
    # YAML joins a line that lacks its dash to the line before, where it would pass for a version.
    if re.match(r"=*[a-zA-Z]{2}", version) or not re.match(r"[a-z0-9_]", name):
        raise invalid
    if match_spec.build and match_spec.build.startswith("^"):
        try:
            re.compile(match_spec.build)
        except re.error:
            raise invalid from None

    if match_spec.channel:
        is_url = "://" in package
        channel = match_spec.channel.base_url if is_url else match_spec.channel.name or ""
    checksum = ""
    if match_spec.sha256:
        checksum = f"sha256={match_spec.sha256.hex()}"
    elif match_spec.md5:
        checksum = f"md5={match_spec.md5.hex()}"
    return CondaSpec(
        name,
        version="" if version == "*" else version,
        build="" if match_spec.build == "*" else match_spec.build or "",
        channel=parse_channel(channel) if channel else "",
        checksum=checksum,
    )


def parse_channel(text: str) -> str:
    """Validate a channel's name, URL or absolute path, and remove a platform from its end."""
    channel = _SUBDIR.sub("", text.strip()).rstrip("/")
    is_location = re.match(r"(https?|file)://\S+\Z|/.+\Z", channel) and channel.isprintable()
    try:
        urlsplit(channel)
    except ValueError:
        is_location = False
    if len(text) > MAX_SPEC_LENGTH or not (is_location or re.match(CHANNEL_NAME, channel)):
        raise BadInputError(
            f"{quote_without_secrets(text)} is not a conda channel.",
            "Give a name such as bioconda, a URL, or the absolute path of a folder.",
        )
    return channel
