"""Keeping learnt rows in the user's cache, where ``compat.matrix`` finds them."""

import msgspec

from envbuild.matrix.tables import Overlay, overlay_path, read_overlay, reload
from envbuild.refresh.rows import fields_of
from envbuild.util import home
from envbuild.util.progress import SILENT, Progress


def save(rows: Overlay, progress: Progress = SILENT) -> None:
    """Replace what was learnt of these frameworks and of cuDNN, so that a yanked release goes."""
    with home.exclusive("overlay", progress):
        frameworks = {
            name: {"builds": list(map(fields_of, added.builds)), "pairings": added.pairings}
            for name, added in (read_overlay().frameworks | rows.frameworks).items()
            if added.builds or added.pairings
        }
        document = {"schema": rows.schema, "frameworks": frameworks, "cudnn": rows.cudnn}
        text = msgspec.json.format(msgspec.json.encode(document))
        home.write_atomic(overlay_path(), text + b"\n")
    reload()
