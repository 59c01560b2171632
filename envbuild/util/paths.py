"""Locate, create and clean the folders in which envbuild keeps its cache and its data.

Setting ``ENVBUILD_HOME`` puts both the cache and the data under that folder. ``platformdirs`` is
imported inside the functions, so that ``--help`` starts faster.
"""

import os
import shutil
import stat
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from envbuild.util.errors import UnavailableError
from envbuild.util.progress import human_size

SCRATCH_PREFIX = "scratch-"
"""The prefix of the names of the temporary folders that envbuild creates in its cache."""


def cache_dir(*parts: str) -> Path:
    """Create and return a folder for files that can be downloaded or built again.

    With ``ENVBUILD_HOME`` set, ``cache_dir("logs")`` is ``$ENVBUILD_HOME/cache/envbuild/logs``. The
    extra ``envbuild`` level keeps envbuild from emptying a ``cache/logs`` folder that belongs to
    the user. Without ``parts``, the result is ``$ENVBUILD_HOME/cache``, which is never emptied. It
    holds the releases that ``envbuild refresh`` has added.
    """
    import platformdirs

    home = _read_home_variable()
    if home is None:
        return _create_folder(platformdirs.user_cache_path("envbuild").joinpath(*parts))
    if not parts:
        return _create_folder(home / "cache")
    return _create_folder(home.joinpath("cache", "envbuild", *parts))


def data_dir(*parts: str) -> Path:
    """Create and return a folder for files that must be kept, such as locks and image records."""
    home = _read_home_variable()
    if home is None:
        return default_data_dir(*parts)
    return _create_folder(home.joinpath("data", *parts))


def default_data_dir(*parts: str) -> Path:
    """Create and return the folder that :func:`data_dir` would be without ENVBUILD_HOME."""
    import platformdirs

    return _create_folder(platformdirs.user_data_path("envbuild").joinpath(*parts))


def clean_cache(name: str, older_than: float = 0) -> None:
    """Delete the files and subfolders in the cache folder ``name``.

    Those that changed in the last ``older_than`` seconds are kept.
    """
    folder = cache_dir(name)
    # Only the user makes such a link, perhaps to a cache that other tools share, so leave it alone.
    if folder.is_symlink():
        return
    for path in folder.iterdir():
        # A scratch folder may be old and still in use. scratch_folders.py removes those.
        if path.name.startswith(SCRATCH_PREFIX):
            continue
        with suppress(OSError):
            status = path.lstat()
            age = datetime.now().timestamp() - status.st_mtime
            if older_than and age < older_than:
                continue
            if stat.S_ISDIR(status.st_mode):
                shutil.rmtree(path)
            else:
                path.unlink()


def require_empty_folder(path: Path) -> None:
    """Raise an error unless a path is missing or is an empty folder.

    Call this before envbuild starts to use a folder that it will later empty, so that none of the
    user's files are deleted.
    """
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise UnavailableError(
            f"{path} exists, and envbuild did not make it.",
            "Move it away, or set ENVBUILD_HOME to another folder.",
        )


def require_free_space(
    folder: Path | str, needed: float, what: str, free: int | None = None
) -> None:
    """Raise an error if a folder's disk has fewer than ``needed`` bytes free.

    ``what`` names the task in the message, such as "Saving the image". Pass ``free`` if the free
    space was measured in another way, such as inside a container.
    """
    if free is None:
        free = shutil.disk_usage(folder).free
    if free < needed:
        raise UnavailableError(
            f"{what} needs about {human_size(needed)} of disk, and {folder} has "
            f"{human_size(free)} free.",
            "Free some space (`envbuild prune --all` removes envbuild's images), or use another "
            "disk: ENVBUILD_HOME moves the embedded engine, data-root moves Docker, and root in "
            "/etc/containerd/config.toml moves containerd's image store.",
        )


def _read_home_variable() -> Path | None:
    home = os.environ.get("ENVBUILD_HOME")
    return Path(home).expanduser().absolute() if home else None


def _create_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnavailableError(
            f"Cannot create {path}: {error.strerror}.",
            "Set ENVBUILD_HOME to a folder that you can write to.",
        ) from error
    return path
