"""``refresh`` against the index that this machine is set up for."""

import os
import re
import shutil

from msgspec import structs

from envbuild.matrix.tables import Matrix, load_shipped_matrix
from envbuild.matrix.versions import parse_version
from tests.support.marks import large
from tests.support.user import User


def default_builds(matrix, releases):
    builds = matrix.frameworks["torch"].builds
    return [build for build in builds if build.index == "default" and build.version in releases]


@large
def test_the_two_newest_torch_releases_come_back_for_under_2_percent_of_their_size(tmp_path):
    known = {build.version for build in load_shipped_matrix().frameworks["torch"].builds}
    newest = sorted(known, key=parse_version)[-2:]
    folder = shutil.copytree(load_shipped_matrix().folder, tmp_path / "matrices")
    path = folder / "frameworks/torch.toml"
    tables = re.split(r"(?m)^(?=\[\[builds\]\])", path.read_text())
    gone = [f'version = "{release}"' for release in newest]
    path.write_text("".join(table for table in tables if not any(line in table for line in gone)))
    assert not default_builds(Matrix(folder), newest)

    user = User(os.environ | {"ENVBUILD_HOME": str(tmp_path / "home")}, tmp_path)
    report = user.json("refresh", "torch", "--matrix", folder)

    restored, expected = (
        default_builds(Matrix(folder), newest),
        default_builds(load_shipped_matrix(), newest),
    )
    assert len(restored) == 2
    for found, wanted in zip(restored, expected, strict=True):
        # The index may have gained releases of a companion since the matrix was written.
        companions = {
            name: tuple(
                r for r in found.companions[name] if parse_version(r) <= parse_version(listed[0])
            )
            for name, listed in wanted.companions.items()
        }
        assert structs.replace(found, companions=companions) == wanted
    assert 0 < report["downloaded_bytes"] < 0.02 * report["wheel_bytes"]
