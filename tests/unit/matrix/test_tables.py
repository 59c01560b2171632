import shutil
from collections import Counter

import pytest
from packaging.requirements import Requirement

from envbuild.matrix.tables import Matrix, load_matrix, load_shipped_matrix
from envbuild.matrix.user_overlay import overlay_path
from envbuild.matrix.versions import is_in_series, parse_version
from envbuild.util.errors import BadInputError

FRAMEWORKS = pytest.mark.parametrize("name", load_matrix().frameworks)


def test_every_gpu_has_an_architecture():
    assert {gpu.capability for gpu in load_matrix().gpus} <= set(load_matrix().architectures)


def test_the_tables_that_are_read_in_order_are_in_order():
    for keys in (
        load_matrix().pythons,
        list(load_matrix().toolkits),
        list(load_matrix().architectures),
    ):
        assert keys == sorted(keys, key=parse_version)


def test_the_driver_table_and_the_cuda_table_agree():
    reports = {row.branch: parse_version(row.max_cuda) for row in load_matrix().drivers}
    for toolkit in load_matrix().toolkits.values():
        assert reports[parse_version(toolkit.linux).major] >= parse_version(toolkit.cuda)


@FRAMEWORKS
def test_builds_refer_to_known_rows(name):
    for build in load_matrix().frameworks[name].builds:
        assert set(build.cuda) <= set(load_matrix().toolkits)
        assert set(build.python) <= set(load_matrix().pythons)
        assert any(is_in_series(row.cudnn, build.cudnn) for row in load_matrix().cudnn)
        assert build.variant or build.index == "default"
        for cap in build.caps:
            assert {clause.operator for clause in Requirement(cap).specifier} <= {"<", "<="}


@FRAMEWORKS
def test_the_default_index_has_one_build_of_a_release(name):
    builds = [build for build in load_matrix().frameworks[name].builds if build.index == "default"]
    assert set(Counter((b.package, b.extra, b.version) for b in builds).values()) == {1}


@pytest.mark.parametrize(
    "table",
    ["python,source\n3,x\n", "python,source\n3.12,\n", "python,source,extra\n3.12,x,y\n"],
)
def test_a_row_that_breaks_the_schema_is_named(tmp_path, table):
    (tmp_path / "python.csv").write_text(table)
    with pytest.raises(BadInputError, match=r"python\.csv, line 2"):
        _ = Matrix(tmp_path).pythons


def test_loading_sees_a_new_overlay_and_leaves_earlier_matrices_as_they_were(request):
    before = load_matrix()
    assert before is load_shipped_matrix()
    shutil.copy(request.config.rootpath / "tests/samples/overlay-1.json", overlay_path())
    after = load_matrix()
    assert after.overlay.frameworks
    assert not before.overlay.frameworks
    assert load_matrix() is after
