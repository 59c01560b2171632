"""New releases of NVIDIA's cuDNN wheels."""

import datetime
from collections.abc import Iterator

from envbuild.matrix.schema import Cudnn
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import version
from envbuild.nvidia.kernels import parse_kernel
from envbuild.refresh.new_releases import Release, fresh, maintained, releases
from envbuild.refresh.rows import source_of
from envbuild.refresh.wheel_members import Wheels


def new_cudnn(matrix: Matrix, wheels: Wheels) -> Iterator[Cudnn]:
    for cuda, known in maintained((r.cuda, r.cudnn, r.wheel) for r in matrix.cudnn).items():
        rows = [row for row in matrix.cudnn if row.cuda == cuda]
        for release in fresh(releases(wheels.index, f"nvidia-cudnn-cu{cuda}"), known):
            listed = any(version(row.cudnn) == release.version for row in rows)
            if not listed and not release.version.is_postrelease:
                rows.append(_row(release, cuda, rows, wheels))
                yield rows[-1]


def _row(release: Release, cuda: str, rows: list[Cudnn], wheels: Wheels) -> Cudnn:
    with wheels.open(release) as wheel:
        # The engines' library still lists GPUs that the others have dropped.
        kernels = wheel.kernels("nvidia/*/lib/libcudnn_cnn.so.*")
    if kernels:
        oldest = ".".join(map(str, min(parse_kernel(name).capability for name in kernels)))
    else:
        nearest = max(rows, key=lambda r: (version(r.cudnn) < release.version, version(r.cudnn)))
        oldest = nearest.min_capability
    doubts = ["min_capability"] * (not kernels) + ["wheel"] * (not release.uploaded)
    return Cudnn(
        cudnn=str(release.version),
        cuda=cuda,
        min_capability=oldest,
        wheel=release.uploaded or datetime.date.today(),
        source=source_of(doubts),
    )
