"""Record what a lock was made for, in a form that is the same in every clone of a repository."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.indexes import urls
from envbuild.indexes.conda_channels import channel_name
from envbuild.locking.sdists.direct_sources import LocalSource
from envbuild.model.direct_requirement import UNNAMED_PREFIX, parse_direct_reference
from envbuild.model.lock_record import LockRecord, RecordedValues
from envbuild.model.request import Request
from envbuild.model.target import Machine
from envbuild.util.secret_files import strip_url_secrets

OUTSIDE = "(outside the project)"
"""Recorded in place of a path that would be different on another machine."""

# These fields only narrow the choice of versions. A lock that was made with one of them still fits
# a project that leaves it open.
NARROWING_FIELDS = ("python", "cuda", "cudnn", "as_of", "cuda_compat")

_REQUIREMENT_FIELDS = ("requirements", "constraints", "overrides")
# These can repeat every entry of another tool's lock, so only their digest is recorded.
_DIGESTED_FIELDS = ("constraints", "hashes", "pins", "conda_pins")
# The order matters in these.
_ORDERED_FIELDS = ("channels", "conda")
_URL = re.compile(r"[a-z+]+://[^\s\]'\"]+")
_MAX_ITEMS_SHOWN = 5


def record_request(request: Request, folder: Path) -> RecordedValues:
    """Return the fields of a request that are set. Paths are made relative to ``folder``."""
    values: RecordedValues = {}
    for name, default in structs.asdict(Request()).items():
        value = getattr(request, name)
        # The included files are part of the project's code, which a lock does not pin.
        if value == default or name == "include":
            continue
        if not isinstance(value, tuple):
            values[name] = value if isinstance(value, bool) else str(value)
            continue
        items = [_record_item(name, item, folder) for item in value]
        if name not in _ORDERED_FIELDS:
            items = sorted(set(items))
        if name in _DIGESTED_FIELDS:
            values[name] = "sha256:" + hashlib.sha256("\n".join(items).encode()).hexdigest()
        else:
            values[name] = tuple(items)
    return values


def record_local_packages(
    local_sources: Sequence[LocalSource], folder: Path
) -> dict[str, RecordedValues]:
    """Return what each local package declares, by name. Its code is not part of that."""
    packages: dict[str, RecordedValues] = {}
    for requirement, fetched in local_sources:
        description = fetched.package.description
        direct = parse_direct_reference(requirement)
        assert direct
        values = {
            "requirement": record_requirement(str(requirement), folder),
            "version": description.version,
            "requires_python": description.requires_python,
            "requirements": _record_texts(description.requirements, folder),
            "build_requirements": _record_texts(description.build_requirements, folder),
            "script_imports": _record_texts(description.script_imports, folder),
            "cuda": description.cuda,
            "compiled_code": description.has_compiled_code,
            "sha256": fetched.package.sha256 if direct.kind == "archive" else None,
        }
        packages[fetched.name] = {key: value for key, value in values.items() if value}
    return dict(sorted(packages.items()))


def record_requirement(text: str, folder: Path) -> str:
    """Return a requirement without its login, and with its path relative to ``folder``.

    A local folder is written as a user would type it, such as ``-e .[train]``.
    """
    requirement = Requirement(text)
    if not requirement.url:
        return text
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    marker = f" ; {requirement.marker}" if requirement.marker else ""
    direct = parse_direct_reference(requirement)
    path = urls.local_path(direct.location if direct else requirement.url)
    if path and (direct is None or direct.kind != "git"):
        if direct and direct.kind == "folder":
            path /= direct.subdirectory or ""
        flag = "-e " if direct and direct.editable else ""
        return f"{flag}{record_path(path, folder)}{extras}{marker}"

    url, separator, fragment = requirement.url.partition("#")
    location = strip_url_secrets(url)
    if path and direct:
        location = f"git+{record_path(path, folder)}@{direct.revision or 'HEAD'}"
    if requirement.name.startswith(UNNAMED_PREFIX):
        return f"{location}{extras}{separator}{fragment}{marker}"
    return f"{requirement.name}{extras} @ {location}{separator}{fragment}{marker}"


def record_path(path: Path, folder: Path) -> str:
    """Return a path like ``./libs/core`` if it is in ``folder``, or else ``OUTSIDE``."""
    real_path = Path(os.path.realpath(path))
    real_folder = Path(os.path.realpath(folder))
    if real_path == real_folder:
        return "."
    if real_path.is_relative_to(real_folder):
        return f"./{real_path.relative_to(real_folder).as_posix()}"
    return OUTSIDE


def list_record_changes(locked: LockRecord, current: LockRecord) -> Iterator[str]:
    """Yield a phrase for each way in which the request differs from the one that was locked."""
    before = dict(locked.request)
    after = dict(current.request)
    for name in NARROWING_FIELDS:
        if name not in after:
            before.pop(name, None)
    if "python" in locked.request and "python" not in current.request:
        # A request that names a Python version has no range of versions.
        after.pop("requires_python", None)
    yield from _list_value_changes(before, after, "")
    for package in sorted(locked.local_packages.keys() | current.local_packages.keys()):
        old = locked.local_packages.get(package)
        new = current.local_packages.get(package)
        if old is None or new is None:
            yield f"the local package {package} was {'added' if old is None else 'removed'}"
        else:
            yield from _list_value_changes(old, new, f" of {package}")


def is_same_target(first: Sequence[Machine], second: Sequence[Machine]) -> bool:
    """Return whether two targets have the same compute capabilities and driver branches."""

    def identify(machines: Sequence[Machine]) -> set[tuple[str | None, str]]:
        return {(m.compute_capability, (m.driver or "").partition(".")[0]) for m in machines}

    return identify(first) == identify(second)


def _record_item(field: str, item: str | tuple[str, str], folder: Path) -> str:
    if isinstance(item, tuple):
        return "=".join(item)
    if field in _REQUIREMENT_FIELDS:
        recorded = record_requirement(item, folder)
        name = Requirement(item).name
        # Without its name, an override would not say which package its path replaces.
        is_named_path = recorded.startswith(".") and not name.startswith(UNNAMED_PREFIX)
        return f"{name} @ {recorded}" if field == "overrides" and is_named_path else recorded
    # A channel's URL is a setting of the machine, like an index's, so only its name is recorded.
    if field == "channels":
        return channel_name(item)
    if field in ("conda", "conda_pins") and "::" in item:
        channel, _, spec = item.rpartition("::")
        return f"{channel_name(channel)}::{spec}"
    return _record_text(item, folder)


def _record_texts(texts: Sequence[str], folder: Path) -> tuple[str, ...]:
    return tuple(sorted({_record_text(text, folder) for text in texts}))


def _record_text(text: str, folder: Path) -> str:
    """Return any text with the logins and absolute paths removed from its URLs."""

    def record_url(match: re.Match[str]) -> str:
        path = urls.local_path(match[0].removeprefix("git+"))
        return record_path(path, folder) if path else strip_url_secrets(match[0])

    return _URL.sub(record_url, text)


def _list_value_changes(before: RecordedValues, after: RecordedValues, owner: str) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name), after.get(name)
        if old == new:
            continue
        label = name.replace("_", "-") + owner
        if name in _DIGESTED_FIELDS:
            yield "the constraints, or the versions in another tool's lock, changed"
        elif isinstance(old or (), tuple) and isinstance(new or (), tuple):
            yield f"{label}: {_describe_list_change(old, new)}"
        else:
            yield f"{label}: {old or 'not set'} became {new or 'not set'}"


def _describe_list_change(old: object, new: object) -> str:
    old_items = old if isinstance(old, tuple) else ()
    new_items = new if isinstance(new, tuple) else ()
    groups = {
        "added": sorted(set(new_items) - set(old_items)),
        "removed": sorted(set(old_items) - set(new_items)),
    }
    phrases = []
    for verb, items in groups.items():
        if len(items) > _MAX_ITEMS_SHOWN:
            phrases.append(f"{verb} {len(items)} entries")
        elif items:
            phrases.append(f"{verb} {', '.join(items)}")
    return " and ".join(phrases) or "the order changed"
