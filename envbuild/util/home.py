"""Where envbuild keeps its files, and how it writes them safely."""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO

from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress, human_size

_SCRATCH = "scratch-"
_IN_USE = "in-use"


def cache_dir(*parts: str) -> Path:
    """A folder for what can be fetched or built again.

    ENVBUILD_HOME may be a scratch folder whose ``cache/logs`` or ``cache/uv`` is the user's own.
    So the folders that envbuild fills and empties are under ``cache/envbuild`` there. Without
    ``parts`` this is the folder above, which holds the matrix overlay and is never cleaned.
    """
    import platformdirs

    if parts and os.environ.get("ENVBUILD_HOME"):
        parts = ("envbuild", *parts)
    return _folder(platformdirs.user_cache_path("envbuild"), "cache", parts)


def data_dir(*parts: str) -> Path:
    """A folder for what cannot: locks, records, the embedded engine, the containers' home."""
    import platformdirs

    return _folder(platformdirs.user_data_path("envbuild"), "data", parts)


def default_data_dir(*parts: str) -> Path:
    """As :func:`data_dir` would be without ENVBUILD_HOME."""
    import platformdirs

    return _created(platformdirs.user_data_path("envbuild").joinpath(*parts))


def _folder(default: Path, kind: str, parts: tuple[str, ...]) -> Path:
    home = os.environ.get("ENVBUILD_HOME")
    root = Path(home).expanduser().absolute() / kind if home else default
    return _created(root.joinpath(*parts))


def _created(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnavailableError(
            f"Cannot create {path}: {error.strerror}.",
            "Set ENVBUILD_HOME to a folder that you can write to.",
        ) from error
    return path


def refuse_foreign(path: Path) -> None:
    """Raise if the user has something at a path that envbuild is about to fill, and later empty."""
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise UnavailableError(
            f"{path} exists, and envbuild did not make it.",
            "Move it away, or set ENVBUILD_HOME to another folder.",
        )


def clean_cache(name: str, older_than: float = 0) -> None:
    """Remove the entries of one cache folder that have not changed for so many seconds."""
    folder = cache_dir(name)
    # The user made that link, perhaps to a cache that their other tools share.
    if folder.is_symlink():
        return
    for path in folder.iterdir():
        # Only sweep() can tell whether a scratch folder is still in use.
        if path.name.startswith(_SCRATCH):
            continue
        with suppress(OSError):
            facts = path.lstat()
            if older_than and datetime.now().timestamp() - facts.st_mtime < older_than:
                continue
            if stat.S_ISDIR(facts.st_mode):
                shutil.rmtree(path)
            else:
                path.unlink()


def write_atomic(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write a file so that a reader, or a crash, sees all of it or none of it."""
    with replacing(path, mode) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """A private file to write, which takes the place of ``path`` only if all goes well."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        os.close(descriptor)
        yield Path(temporary)
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """A private folder for the length of a block. After a kill, the next envbuild removes it."""
    sweep()
    with ExitStack() as stack:
        with _locked("scratch", fcntl.LOCK_SH):
            folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=cache_dir("work")))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            fcntl.flock(stack.enter_context((folder / ".held").open("a")), fcntl.LOCK_EX)
        (folder / "files").mkdir()
        yield folder / "files"


def sweep() -> None:
    """Remove the scratch folders that no process holds."""
    with _locked("scratch", fcntl.LOCK_EX):
        for folder in cache_dir("work").glob(f"{_SCRATCH}*"):
            with suppress(OSError), (folder / ".held").open("a") as held:
                if _taken(held):
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def in_use() -> Iterator[None]:
    """Keep ``prune --all`` from the caches and the base. Any number of envbuilds can, at once."""
    with _locked(_IN_USE, fcntl.LOCK_SH):
        yield


@contextmanager
def unused(progress: Progress) -> Iterator[None]:
    """Wait until nothing is :func:`in_use`, and keep it so."""
    with _mutex(_IN_USE) as mutex:
        if not _taken(mutex):
            progress.step("Waiting for another envbuild to finish its build")
            fcntl.flock(mutex, fcntl.LOCK_EX)
        yield


@contextmanager
def exclusive(name: str, progress: Progress) -> Iterator[None]:
    """Keep other envbuild processes out of the work called ``name``."""
    with in_use(), _mutex(name) as mutex:
        if not _taken(mutex):
            progress.step("Waiting for another envbuild that is doing the same work")
            fcntl.flock(mutex, fcntl.LOCK_EX)
        yield


@contextmanager
def shared(name: str, tidy: Callable[[], None]) -> Iterator[None]:
    """Do the work called ``name`` beside other envbuilds. The last to leave tidies up, alone."""
    try:
        with _locked(name, fcntl.LOCK_SH):
            yield
    finally:
        if_alone(name, tidy)


def if_alone(name: str, work: Callable[[], None]) -> None:
    """Call ``work``, unless some envbuild is at the :func:`shared` work called ``name``."""
    with _mutex(name) as mutex:
        if _taken(mutex):
            work()


def _mutex(name: str) -> IO[str]:
    # NFS shares a lock only on a file that can be read.
    return (cache_dir("mutexes") / name).open("a+")


@contextmanager
def _locked(name: str, kind: int) -> Iterator[None]:
    with _mutex(name) as mutex:
        fcntl.flock(mutex, kind)
        yield


def _taken(mutex: IO[str]) -> bool:
    try:
        fcntl.flock(mutex, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def require_space(folder: Path, needed: float, what: str, free: int | None = None) -> None:
    """Refuse, before anything is downloaded, work that would fill the disk."""
    free = shutil.disk_usage(folder).free if free is None else free
    if free < needed:
        raise UnavailableError(
            f"{what} needs about {human_size(needed)} of disk, and {folder} has "
            f"{human_size(free)} free.",
            "Free some space (`envbuild prune --all` removes envbuild's images), or use another "
            "disk: ENVBUILD_HOME moves the embedded engine, and data-root moves Docker.",
        )
