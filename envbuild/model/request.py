"""What the user wants in an image."""

import datetime
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct, structs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from envbuild.matrix.versions import late_release, parse_series
from envbuild.model.direct_requirement import spelled_out
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.secret_files import is_secret_name

APT_PACKAGE = r"^[a-z0-9][a-z0-9+.-]*[a-z0-9+](=[0-9][A-Za-z0-9.+:~-]*)?\Z"
IMAGE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._:/@-]{0,400}\Z"
VARIABLE_NAME = r"^[A-Za-z_][A-Za-z0-9_]{0,100}\Z"
VARIABLE_VALUE = r"^[^\x00-\x1f\x7f]{0,2000}\Z"
MAX_REQUIREMENTS = 5000
_MAX_LENGTH = 2000
_FIRST_FIELDS = 10


class Request(Struct, frozen=True):
    """Build one with :meth:`parse`, which checks every value."""

    requirements: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    hashes: tuple[tuple[str, str], ...] = ()
    """Package names and sha256 digests. A package listed here must have one of its digests."""
    python: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    apt: tuple[str, ...] = ()
    base: str | None = None
    as_of: datetime.date | None = None
    """Only releases that existed at the end of this day."""
    cuda_compat: bool = False
    overrides: tuple[str, ...] = ()
    """Each replaces every pin of its package, whether the request or another package makes it."""
    requires_python: str | None = None
    """A range, such as ``>=3.9,<3.12``."""
    devel: bool = False
    """Keep nvcc and the headers in the image."""
    build_env: tuple[tuple[str, str], ...] = ()
    """Variables for whatever is built from source."""
    build_network: tuple[str, ...] = ()
    """The packages whose build may download."""
    include: tuple[str, ...] = ()
    """Absolute paths of files that go along although an ignore file excludes them."""

    @classmethod
    def parse(
        cls,
        requirements: Iterable[str] = (),
        *,
        constraints: Iterable[str] = (),
        hashes: Iterable[tuple[str, str]] = (),
        python: str | None = None,
        cuda: str | None = None,
        cudnn: str | None = None,
        apt: Iterable[str] = (),
        base: str | None = None,
        as_of: str | datetime.date | None = None,
        cuda_compat: bool = False,
        overrides: Iterable[str] = (),
        requires_python: str | None = None,
        devel: bool = False,
        build_env: Iterable[str] = (),
        build_network: Iterable[str] = (),
        include: Iterable[str | Path] = (),
    ) -> Self:
        """From requirements as pip takes them, and versions as people type them."""
        wanted, limits, replacing = list(requirements), list(constraints), list(overrides)
        if len(wanted) + len(limits) + len(replacing) > MAX_REQUIREMENTS:
            raise BadInputError(f"There are more requirements than the limit, {MAX_REQUIREMENTS}.")
        return cls(
            requirements=tuple(dict.fromkeys(str(parse_requirement(text)) for text in wanted)),
            constraints=tuple(dict.fromkeys(str(parse_requirement(text)) for text in limits)),
            hashes=tuple(sorted(set(hashes))),
            python=parse_series(python, "Python", "3.12"),
            cuda=parse_series(cuda, "CUDA", "12 or 12.6"),
            cudnn=parse_series(cudnn, "cuDNN", "9 or 9.5"),
            apt=tuple(sorted({_apt_package(name) for name in apt})),
            base=None if base is None else check_image_name(base),
            as_of=None if as_of is None else _day(str(as_of)),
            cuda_compat=cuda_compat,
            # Of two for one package, the later holds.
            overrides=tuple({i.name: str(i) for i in map(_override, replacing)}.values()),
            requires_python=str(parse_requirement(f"python{requires_python or ''}").specifier)
            or None,
            devel=devel,
            build_env=tuple(sorted(dict(map(_build_variable, build_env)).items())),
            build_network=tuple(sorted({canonicalize_name(n.strip()) for n in build_network})),
            include=tuple(dict.fromkeys(map(os.path.abspath, include))),
        )

    @property
    def pins(self) -> "Request":
        """Without its packages: what the resolver reads besides the frameworks wanted."""
        bare = structs.replace(self, devel=False, build_env=(), build_network=(), include=())
        return structs.replace(
            bare, requirements=(), constraints=(), hashes=(), apt=(), overrides=()
        )

    @property
    def identity(self) -> dict[str, object]:
        """What to hash. A field added later counts only when set, so earlier hashes still hold."""
        fields, unset = structs.asdict(self), structs.asdict(Request())
        # These paths differ between checkouts, and the files count by their content.
        del fields["include"]
        later = list(fields)[_FIRST_FIELDS:]
        return {k: value for k, value in fields.items() if k not in later or value != unset[k]}


def parse_requirement(text: str) -> Requirement:
    """One requirement, under its normalised name. A wheel or a source may be given by its place."""
    text = text.strip().replace("\t", " ")
    if len(text) > _MAX_LENGTH or not text.isprintable():
        raise BadInputError(f"{_shown(text)} is not a requirement.", "Give one on a short line.")
    try:
        requirement = Requirement(_with_name(_spelled_out(_without_r(text))))
    except (InvalidRequirement, InvalidWheelFilename, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise BadInputError(
            f"{_shown(text)} is not a requirement: {reason}.",
            "Write it as for pip, like torch==2.7.1 or 'numpy<2'.",
        ) from error
    if requirement.url and not re.match(r"(https?|file|git\+[a-z]+)://", requirement.url):
        raise _not_a_source(text, "it is neither a URL nor a path")
    if re.fullmatch(r"v?[0-9]+(\.[0-9]+)+", requirement.name):
        raise BadInputError(
            f"{_shown(text)} is a version with no package.",
            f"Join the two with no space, like torch=={requirement.name}",
        )
    requirement.name = canonicalize_name(requirement.name)
    # A marker that cannot be evaluated is refused here, where its file and line are known.
    applies(requirement, "3.12")
    return requirement


def _override(text: str) -> Requirement:
    requirement = parse_requirement(text)
    if requirement.name in ("python", "cuda", "cudnn"):
        raise BadInputError(
            f"{requirement.name} is not a package, so it cannot be overridden.",
            f"Use --{requirement.name}, which also replaces what a file says.",
        )
    return requirement


def applies(requirement: Requirement, python: str, extra: str = "") -> bool:
    """Whether the requirement's marker holds inside an image with this Python series."""
    if requirement.marker is None:
        return True
    image = {
        "python_version": python,
        "python_full_version": late_release(python),
        "implementation_version": late_release(python),
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
        "platform_release": "0",
        "platform_version": "",
        "extra": extra,
    }
    try:
        return requirement.marker.evaluate(image)
    except (ValueError, KeyError) as error:
        raise BadInputError(f"The marker of {requirement.name} is invalid: {error}") from error


def check_image_name(name: str) -> str:
    if not re.match(IMAGE_NAME, name):
        raise BadInputError(
            f"{quoted(name)} is not an image name.", "Write it like registry.example/team/app:1.2"
        )
    return name


def check_tag(name: str) -> str:
    """A name that an engine will accept for a new image, checked before the build and not after."""
    host, word = r"(?:[A-Za-z0-9.-]+(?::[0-9]+)?/)?", r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
    if len(name) > 255 or not re.fullmatch(
        rf"{host}{word}(?:/{word})*(?::\w[\w.-]{{0,127}})?", name, re.A
    ):
        raise BadInputError(
            f"{quoted(name)} is not a valid tag.", "Write it in lower case, like team/app:1.2"
        )
    return name


def _day(text: str) -> datetime.date:
    # The year comes first, since 01/02/2021 is two different days.
    found = re.fullmatch(
        r"([0-9]{4})[-/.]?([0-9]{2}|[0-9](?=[-/.]))[-/.]?([0-9]{1,2})", text.strip()
    )
    with suppress(ValueError):
        if found and len(text.strip()) >= 8:
            return datetime.date(*map(int, found.groups()))
    raise BadInputError(f"{quoted(text)} is not a date.", "Write it like 2021-06-01.")


def _without_r(text: str) -> str:
    """``matlab==R2024b`` is no requirement to pip, and ``matlab==2024b`` is."""
    return text if "/" in text else re.sub(r"(?<=[=<>]) *[Rr](?=[0-9]{4}[abAB]\b)", "", text)


def _with_name(text: str) -> str:
    """Turn a bare path or URL of a wheel into ``name @ url``."""
    if re.match(r"[A-Za-z0-9._-]+ *(\[[^]]*\])? *@ *[a-z+]+:", text):
        return text
    found = re.fullmatch(r"(?P<place>(?:.*/)?(?P<file>[^/]+\.whl))(?P<rest>[?#]\S*)?", text)
    if not found:
        return text
    name = parse_wheel_filename(found["file"].replace("%2B", "+"))[0]
    url = text if "://" in text else Path(os.path.expanduser(found["place"])).absolute().as_uri()
    return f"{name} @ {url}"


def without_secrets(text: str) -> str:
    """Text that could not be parsed, less all that might be a URL's login or token.

    It errs towards hiding: a password with an unescaped ``/`` or space is why parsing often fails.
    """
    start, scheme, rest = text.partition("://")
    if not scheme:
        return text.rpartition("@")[2] if ":" in text.rpartition("@")[0] else text
    # In git+https://host/repo.git@main, what precedes the @ is no login.
    login, _, place = rest.rpartition("@")
    if ":" not in login and "/" in login:
        place = rest.partition("@")[2] if "@" in rest.partition("/")[0] else rest
    return start + scheme + place.partition("?")[0]


def _shown(text: str) -> str:
    return quoted(without_secrets(text))


def _spelled_out(text: str) -> str:
    try:
        return spelled_out(text)
    except ValueError as error:
        raise _not_a_source(text, str(error)) from error


def _not_a_source(text: str, reason: str) -> BadInputError:
    return BadInputError(
        f"{_shown(text)} is not a requirement: {reason}.",
        "Write it like ./folder, https://host/name.tar.gz or git+https://host/name.git@v1",
    )


def _build_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.match(VARIABLE_NAME, name) and re.match(VARIABLE_VALUE, value)):
        raise BadInputError(
            f"--build-env takes NAME=VALUE on one short line, and {quoted(name)} is not that.",
            "Write it like --build-env MAX_JOBS=4",
        )
    if (is_secret_name(name) and len(value) > 5) or re.search(r"://[^/\s]*@", value):
        raise BadInputError(
            f"{name} looks like a secret, and the lock would keep it for all to read.",
            "Building from source gets no secret. Build a wheel yourself, and give its path.",
        )
    return name, value


def _apt_package(name: str) -> str:
    package, equals, release = name.strip().partition("=")
    cleaned = package.lower() + equals + release
    if not re.match(APT_PACKAGE, cleaned):
        raise BadInputError(
            f"{quoted(name)} is not the name of a Debian package.",
            "Give one package at a time, like --apt libgl1 --apt ffmpeg",
        )
    return cleaned
