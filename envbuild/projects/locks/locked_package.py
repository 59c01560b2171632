"""Define ``LockedPackage``: one Python package in another tool's lock."""

from typing import NamedTuple


class LockedPackage(NamedTuple):
    """A package that a lock installs, with the extras and groups that were selected."""

    name: str
    """The normalised name."""
    version: str | None
    """The version as locked, such as ``2.7.1+cpu``. A package with a ``url`` may have none."""
    marker: str | None = None
    """Where the package is installed, as an environment marker that tests no extra or group."""
    hashes: tuple[str, ...] = ()
    """The sha256 digests of its files."""
    file_names: tuple[str, ...] = ()
    """The names of its files, if the lock has them."""
    url: str | None = None
    """Where it comes from, if not from an index: a ``file:``, ``git+`` or ``https:`` URL."""
    index_url: str | None = None
    """The index that it was locked from, if the lock names one."""
    dependencies: tuple[str, ...] | None = None
    """The names of the packages that it requires, or None if the lock does not say."""
