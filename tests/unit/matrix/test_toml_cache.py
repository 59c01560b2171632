import tomllib

import pytest

from envbuild.matrix.toml_cache import parse_toml_cached
from envbuild.util.paths import cache_dir


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.toml"
    path.write_text("release = '1.0'\n")
    assert parse_toml_cached(path) == {"release": "1.0"}
    return path


def test_a_file_is_parsed_once(table, monkeypatch):
    monkeypatch.delattr(tomllib, "loads")
    assert parse_toml_cached(table) == {"release": "1.0"}


def test_a_changed_file_is_parsed_again(table):
    table.write_text("release = '2.0'\n")
    assert parse_toml_cached(table) == {"release": "2.0"}


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-3], lambda b: b.replace(b'"1.0"', b'"9.0"')]
)
def test_a_damaged_copy_is_not_believed(table, damage):
    [copy] = cache_dir("matrix").iterdir()
    copy.write_bytes(damage(copy.read_bytes()))
    assert parse_toml_cached(table) == {"release": "1.0"}


def test_no_cache_is_needed(table, monkeypatch):
    monkeypatch.setenv("ENVBUILD_HOME", str(table / "under-a-file"))
    assert parse_toml_cached(table) == {"release": "1.0"}
