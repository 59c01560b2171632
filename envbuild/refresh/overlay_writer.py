"""Save derived rows to the overlay, a file in the user's cache that ``load_matrix`` reads."""

import msgspec

from envbuild.matrix.user_overlay import Overlay, overlay_path, read_overlay
from envbuild.refresh.row_builder import non_default_fields
from envbuild.util.file_writing import write_atomic
from envbuild.util.mutexes import exclusive_mutex
from envbuild.util.progress import SILENT, Progress


def save_overlay(rows: Overlay, progress: Progress = SILENT) -> None:
    """Save newly derived rows to the overlay, the user's additions to the compatibility matrix.

    They replace the saved rows for cuDNN and for the same frameworks and packages, so a release
    that has been yanked disappears. Other rows are kept.
    """
    with exclusive_mutex("overlay", progress):
        saved = read_overlay()
        frameworks = {}
        for name, additions in (saved.frameworks | rows.frameworks).items():
            if additions.builds or additions.pairings:
                builds = [non_default_fields(build) for build in additions.builds]
                frameworks[name] = {"builds": builds, "pairings": additions.pairings}
        document = {"schema": 1, "frameworks": frameworks, "cudnn": rows.cudnn}
        packages = {name: new for name, new in (saved.packages | rows.packages).items() if new}
        if packages:
            document |= {"schema": 2, "packages": packages}
        text = msgspec.json.format(msgspec.json.encode(document))
        write_atomic(overlay_path(), text + b"\n")
