"""Remember the arguments of ``envbuild lock`` in the lock, for a folder with no project file.

After ``envbuild lock -r requirements-gpu.txt --override 'numpy<2'``, a bare ``envbuild make`` means
the same in any clone. Few people read a lock, so it remembers nothing that has more effect than its
own pins: no URL, base image, channel, build setting, or path outside its folder.
"""

import shlex
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from envbuild.inputs.arguments import BuildArguments
from envbuild.locking.repository.recorded_request import (
    OUTSIDE,
    record_path,
    record_request,
    record_requirement,
)
from envbuild.model.lock_record import RecordedValues
from envbuild.model.request import Request
from envbuild.projects.documents import prefix_errors
from envbuild.util.errors import BadInputError

_LIST_FLAGS = {
    "files": "-r",
    "requirements": "",
    "overrides": "--override",
    "conda": "--conda",
    "apt": "--apt",
    "no_binary": "--no-binary",
}
_VALUE_FLAGS = {"python": "--python", "cuda": "--cuda", "cudnn": "--cudnn", "as_of": "--as-of"}
_SWITCH_FLAGS = {"devel": "--devel", "cuda_compat": "--cuda-compat"}


def record_arguments(request: Request, files: tuple[Path, ...]) -> RecordedValues | None:
    """Return the arguments as a lock in the current folder stores them, or None if it cannot."""
    values = record_request(request, Path())
    if files:
        values["files"] = tuple(record_path(path, Path()).removeprefix("./") for path in files)
    if values.keys() - {*_LIST_FLAGS, *_VALUE_FLAGS, *_SWITCH_FLAGS}:
        return None
    if any("::" in spec or "/" in spec or "channel" in spec for spec in request.conda):
        return None
    for text in (*request.requirements, *request.overrides):
        location = record_requirement(text, Path()).removeprefix("-e ")
        if Requirement(text).url and not location.startswith("."):
            return None
    return None if OUTSIDE in str(values.get("files")) else values


def replay_arguments(values: RecordedValues, lock_path: Path) -> BuildArguments:
    """Return the arguments that a lock remembers. Refuse any that envbuild never stores."""
    refusal = BadInputError(
        f"{lock_path} is not a valid lock: its arguments are not ones that envbuild records.",
        "Give the requirements or -r files again to `envbuild lock`, and it replaces them.",
    )
    parameters: dict[str, Any] = {}
    for name, value in values.items():
        expected = tuple if name in _LIST_FLAGS else str if name in _VALUE_FLAGS else bool
        is_known = name in {*_LIST_FLAGS, *_VALUE_FLAGS, *_SWITCH_FLAGS}
        if not is_known or not isinstance(value, expected) or "\\x00" in repr(value):
            raise refusal
        parameters[name] = value
    files = tuple(map(Path, parameters.pop("files", ())))
    with prefix_errors(f"{lock_path}: arguments"):
        request = Request.parse(**parameters)
    if record_arguments(request, files) is None:
        raise refusal
    return BuildArguments(request=request, files=files)


def format_arguments(arguments: BuildArguments) -> str:
    """Return recorded arguments as they are typed on a command line."""
    values = record_arguments(arguments.request, arguments.files) or {}
    words = []
    for name, flag in {**_LIST_FLAGS, **_VALUE_FLAGS, **_SWITCH_FLAGS}.items():
        value = values.get(name, ())
        if value is True:
            words.append(flag)
            continue
        for item in value if isinstance(value, tuple) else [str(value)]:
            if not flag and item.startswith("-e "):
                words += item.split(" ", 1)
            else:
                words += [flag, item] if flag else [item]
    return shlex.join(words)
