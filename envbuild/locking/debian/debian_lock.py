"""Pin every Debian package of an image: the base system, g++ and those of ``--apt``."""

import difflib
import hashlib
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress

import msgspec
from msgspec import structs

from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.debian.mirrors import NoMirrorError, find_debian_mirror, make_mirror_client
from envbuild.indexes.debian.package_lists import find_package_lists
from envbuild.indexes.settings import Sources
from envbuild.locking.debian.available import AvailablePackages
from envbuild.locking.debian.relations import Relation
from envbuild.locking.debian.solver import solve_debian_packages
from envbuild.model.debian_file import DebianFile, DebianLayer
from envbuild.model.lock import LOCK_SCHEMA, Lock
from envbuild.model.platform import LINUX_AMD64, Platform
from envbuild.model.request import Request
from envbuild.util.errors import BadInputError
from envbuild.util.file_writing import write_atomic
from envbuild.util.mutexes import exclusive_mutex
from envbuild.util.paths import cache_dir
from envbuild.util.progress import SILENT, Progress

# With Debian's required packages, these make up debian:bookworm-slim, plus the CA certificates.
_BASE_PACKAGES = ("usr-is-merged", "apt", "ca-certificates")
_COMPILER_PACKAGES = ("g++",)
# g++ brings these, and the code that it compiles may link to them. apt brings libstdc++.
_RUNTIME_PACKAGES = ("libatomic1", "libgomp1")
# Debian has this one only where the processor's long double is not a 128-bit float already.
_X86_RUNTIME_PACKAGES = ("libquadmath0",)
# Increase this after a change to the solver, so that its cached results are not used.
_SOLVER_REVISION = 1
_NO_MIRROR_NOTE = (
    "The Debian packages are not locked, because this machine knows no Debian mirror. "
    "Name one in ENVBUILD_APT_MIRROR."
)
_NO_SECURITY_NOTE = (
    "The Debian packages lack security updates, because no mirror of them answered. "
    "Name one in ENVBUILD_APT_SECURITY_MIRROR."
)
_CUSTOM_BASE_NOTE = (
    "The --apt packages are not locked: they come from the base image's own apt sources."
)

_Wanted = dict[DebianLayer, Sequence[str]]


def add_debian_packages(
    lock: Lock,
    sources: Sources,
    previous: Lock | None = None,
    *,
    upgrade: Collection[str] = (),
    progress: Progress = SILENT,
) -> Lock:
    """Return the lock with its Debian packages pinned. No container engine is needed.

    If ``previous`` asked for the same packages, its pins are taken without contacting the mirror.
    Otherwise each is kept if it still fits and the mirror still lists it. The packages named in
    ``upgrade`` move to their newest version.
    """
    own_notes = (_NO_SECURITY_NOTE, _CUSTOM_BASE_NOTE)
    notes = [note for note in lock.notes if note not in own_notes]
    earlier = previous.debian_files if previous and previous.platform == lock.platform else ()
    kept = tuple(package for package in earlier if package.name not in upgrade)
    packages: tuple[DebianFile, ...] = ()
    if lock.base:
        # Only the base image knows which distribution it is, and what it has installed.
        notes += [_CUSTOM_BASE_NOTE] if lock.apt_requested else []
    elif previous and kept and kept == earlier and _list_wanted(lock) == _list_wanted(previous):
        packages = earlier
        notes += [_NO_SECURITY_NOTE] if _NO_SECURITY_NOTE in previous.notes else []
    else:
        mirror = find_debian_mirror(sources)
        if mirror.main:
            packages = _pin_layers(_list_wanted(lock), lock.image_platform, mirror, sources, kept)
            notes += [] if mirror.security else [_NO_SECURITY_NOTE]
        elif earlier:
            raise NoMirrorError
        else:
            progress.note(_NO_MIRROR_NOTE)
    return structs.replace(lock, schema=LOCK_SCHEMA, apt=packages, notes=tuple(notes))


def start_debian_prefetch(
    request: Request, platform: Platform, sources: Sources, previous: Lock | None
) -> Future[None]:
    """Start to cache the solution that ``add_debian_packages`` will need, where that is known.

    The thread does not keep envbuild from exiting, so a refusal need not wait for a slow mirror.
    """
    finished: Future[None] = Future()

    def solve() -> None:
        try:
            mirror = find_debian_mirror(sources, configured_only=True)
            if mirror.main:
                pin_debian_packages(request.apt, platform, mirror, sources)
            finished.set_result(None)
        except Exception as error:
            finished.set_exception(error)

    if request.base or request.without_compiler or previous:
        finished.set_result(None)
    else:
        threading.Thread(target=solve, daemon=True).start()
    return finished


def pin_debian_packages(
    requested: Sequence[str],
    platform: Platform,
    mirror: DebianMirror,
    sources: Sources,
    kept: Sequence[DebianFile] = (),
) -> tuple[DebianFile, ...]:
    """Return the base system, g++ and the requested packages on a mirror, sorted by name."""
    wanted: _Wanted = {"compiler": _COMPILER_PACKAGES, "requested": requested}
    return _pin_layers(wanted, platform, mirror, sources, kept)


def _list_wanted(lock: Lock) -> _Wanted:
    """Return what a lock needs besides the base system, in the order of installation."""
    if not lock.without_compiler:
        return {"compiler": _COMPILER_PACKAGES, "requested": lock.apt_requested}
    for_builds = _COMPILER_PACKAGES if lock.has_build_only_compiler else ()
    runtime: tuple[str, ...] = _RUNTIME_PACKAGES
    if lock.image_platform == LINUX_AMD64:
        runtime += _X86_RUNTIME_PACKAGES
    return {"runtime": runtime, "requested": lock.apt_requested, "build": for_builds}


def _pin_layers(
    wanted: _Wanted,
    platform: Platform,
    mirror: DebianMirror,
    sources: Sources,
    kept: Sequence[DebianFile],
) -> tuple[DebianFile, ...]:
    http = make_mirror_client(mirror, sources)
    lists = find_package_lists(mirror, platform.architecture, http)
    # Reading the lists takes a second or two, so the result is cached.
    inputs = (_SOLVER_REVISION, [(each.sha256, each.snapshot) for each in lists], wanted, kept)
    key = hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:16]
    path = cache_dir("apt") / f"solution-{key}.json"
    # The cells of `certify` are locked at the same time, and mostly need the same solution.
    with exclusive_mutex(f"debian-{key}", SILENT):
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(path.read_bytes(), type=tuple[DebianFile, ...])
        texts = [(each.read(http), each.snapshot) for each in lists]
        entries = _solve(wanted, AvailablePackages(texts, platform.architecture), kept)
        write_atomic(path, msgspec.json.encode(entries))
    return entries


def _solve(
    wanted: _Wanted, available: AvailablePackages, kept: Sequence[DebianFile]
) -> tuple[DebianFile, ...]:
    relations: dict[DebianLayer, list[Relation]] = {
        "base": [Relation(name) for name in (*_BASE_PACKAGES, *available.list_required())],
    }
    for layer, texts in wanted.items():
        relations[layer] = [_parse_request(text, available) for text in texts]
    kept_versions = {each.name: each.version for each in kept}
    solution = solve_debian_packages(relations, available, kept_versions)
    kept_by_hash = {each.sha256: each for each in kept}
    entries = []
    for package in sorted(solution, key=lambda package: package.name):
        entry = package.to_lock_entry(solution[package])
        # An unchanged file keeps its date, so that the lock's diff shows only real changes.
        snapshot = kept_by_hash.get(entry.sha256, entry).snapshot
        entries.append(structs.replace(entry, snapshot=snapshot))
    return tuple(entries)


def _parse_request(text: str, available: AvailablePackages) -> Relation:
    """Return the relation for ``NAME`` or ``NAME=VERSION``, or say why Debian has no such thing."""
    name, _, version = text.partition("=")
    versions = [package.version for package in available.list_versions(name)]
    if not versions:
        providers = available.list_providers(name)
        if len(providers) > 1:
            raise BadInputError(
                f"{name} is a virtual package in Debian 12.",
                f"Give --apt one of the packages that provide it: {', '.join(providers[:8])}.",
            )
        if not providers:
            similar = difflib.get_close_matches(name, available.names, cutoff=0.8)
            hint = f"Did you mean {' or '.join(similar)}? " if similar else ""
            raise BadInputError(
                f"Debian 12 has no package {name} in its main component.",
                f"{hint}Check the names given to --apt.",
            )
    elif version and version not in versions:
        raise BadInputError(
            f"The Debian mirror has no version {version} of {name}.",
            f"It has {' and '.join(versions)}. Check the versions given to --apt.",
        )
    return Relation(name, "=", version) if version else Relation(name)
