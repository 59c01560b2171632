import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuild.matrix.package_files import read_releases
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.util.errors import BadInputError

MATRIX = load_shipped_matrix()


def test_the_facts_have_valid_specifiers_and_known_cuda_series():
    for package in MATRIX.packages.values():
        assert not MATRIX.framework_named(package.name)
        tables = (package.variants, package.limits, package.binaries, package.binaries_per_cuda)
        for rows in (*tables, package.libraries, package.source_builds):
            for row in rows:
                SpecifierSet(row.versions)
        for limit in package.limits:
            SpecifierSet(f"{limit.cuda},{limit.capabilities}")
            series = {limit.driver_cuda, limit.ptx_cuda, limit.min_cuda, limit.max_cuda}
            assert series <= {None, *MATRIX.toolkits}
            assert limit.capabilities or not limit.unsupported


def test_every_file_of_releases_belongs_to_a_package_and_names_known_software():
    paths = list((MATRIX.folder / "packages/releases").iterdir())
    assert paths
    for path in paths:
        assert path.stem in MATRIX.package_named(path.stem).distributions
        requirements = {text for row in MATRIX.package_releases(path.stem) for text in row.requires}
        for name in (Requirement(text).name for text in requirements):
            assert MATRIX.framework_named(name) or MATRIX.package_named(name)


def test_a_row_that_breaks_the_schema_is_named(tmp_path):
    (tmp_path / "releases").mkdir()
    (tmp_path / "releases/fast.jsonl").write_text('{"version": "1.0"}\n')
    with pytest.raises(BadInputError, match=r"fast\.jsonl.*released"):
        read_releases(tmp_path, "fast")
