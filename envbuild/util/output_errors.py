"""Turn a failure to write an output file or folder into an error message for the user."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from envbuild.util.errors import BadInputError, is_disk_full

FORCE_HINT = "Choose another place with -o, or add --force to replace it."


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` in the ``with`` block into a "Cannot write PATH" ``BadInputError``.

    An error for a full disk is raised unchanged, since it does not mean that the path is wrong.
    """
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise
        # mkdir reports "File exists" when a file stands where a folder is needed.
        reason = "Not a directory" if error.errno == errno.EEXIST else error.strerror
        raise BadInputError(
            f"Cannot write {path}: {reason}.", "Choose another place with -o."
        ) from error
