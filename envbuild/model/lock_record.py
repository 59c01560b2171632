"""Define ``LockRecord``: what a lock in a repository was made for."""

import msgspec
from msgspec import Struct

from envbuild.model.target import Machine

RecordedValues = dict[str, str | bool | tuple[str, ...]]
"""The fields of a request that are set, by name, with no path or login of any machine."""


class LockRecord(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The request and the target that a lock was made for.

    Comparing it with the project tells, without the network, whether the lock is out of date. It is
    removed before a build, so none of its text reaches a Dockerfile or an image.
    """

    targets: tuple[Machine, ...]
    request: RecordedValues
    local_packages: dict[str, RecordedValues] = msgspec.field(default_factory=dict)
    """The version, dependencies and build needs that each local package declares, by name."""
    arguments: RecordedValues = msgspec.field(default_factory=dict)
    """What was typed after ``envbuild lock``, if the folder has no project file."""
