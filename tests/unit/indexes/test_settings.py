import os
from pathlib import Path

import pytest

from envbuild.indexes import conda_config, pip_config, uv_config
from envbuild.indexes.settings import Sources
from envbuild.util.errors import BadInputError

A, B, C = (f"https://{name}.example/simple" for name in "abc")


@pytest.fixture(autouse=True)
def write(blank_machine, monkeypatch):
    """Write a file in the home folder. Those in /etc, which no test controls, are left out."""
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.delenv("UV_NO_CONFIG")
    for module in (pip_config, uv_config, conda_config):
        real = module.read_text
        monkeypatch.setattr(
            module,
            "read_text",
            lambda path, real=real: real(path) if path.is_relative_to(blank_machine) else "",
        )

    def write(name, text):
        path = Path.home() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


def test_flags_beat_pips_variables_which_beat_its_files(write, monkeypatch):
    write(".pip/pip.conf", f"[global]\nindex-url = {C}\ntrusted-host = a.example\n")
    write(".config/pip/pip.conf", f"[global]\nindex_url = {A}\nextra-index-url =\n {B}\n {C}\n")
    found = Sources.discover()
    assert (found.index_url, found.extra_index_urls) == (A, (B, C))
    assert (found.trusted_hosts, found.first_index) == (("a.example",), False)
    monkeypatch.setenv("PIP_INDEX_URL", B)
    assert Sources.discover().index_url == B
    assert Sources.discover(index_url=C).index_url == C


def test_pips_files_can_be_switched_off(write, monkeypatch):
    write(".pip/pip.conf", f"[global]\nindex-url = {A}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    assert Sources.discover().index_url is None


def test_uvs_indexes_and_their_logins(write, monkeypatch):
    monkeypatch.setenv("UV_INDEX_MY_TEAM_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_MY_TEAM_PASSWORD", "p/w")
    Path("pyproject.toml").write_text(
        f'[tool.uv]\nindex = [{{name = "my-team", url = "{B}"}}, {{url = "{C}", explicit = true}}]'
    )
    write(".config/uv/uv.toml", f'[[index]]\nurl = "{A}"\ndefault = true\n')
    found = Sources.discover()
    assert (found.index_url, found.first_index) == (A, True)
    assert found.extra_index_urls == ("https://me:p%2Fw@b.example/simple",)


def test_a_folder_in_uvs_settings_starts_at_their_file(write):
    path = write(".config/uv/uv.toml", 'index-url = "wheels"')
    assert Sources.discover().index_url == path.with_name("wheels").as_uri()


@pytest.mark.parametrize("text", ["tool = 3", "[tool]\nuv = 'x'", "not toml"])
def test_an_odd_pyproject_is_none_of_our_business(text):
    Path("pyproject.toml").write_text(text)
    assert Sources.discover().index_url is None


@pytest.mark.parametrize(
    ("text", "channel"),
    [
        ("channel_alias: https://m.example/", "https://m.example/conda-forge"),
        (
            "custom_channels: {conda-forge: 'https://m.example/c'}",
            "https://m.example/c/conda-forge",
        ),
        ("mirrored_channels: {conda-forge: ['https://m.example/cf/']}", "https://m.example/cf"),
        ("channels: [defaults, 'https://m.example/conda-forge']", "https://m.example/conda-forge"),
        ("channels: [conda-forge]", None),
        ("channels: 5", None),
        ("", None),
    ],
)
def test_condas_mirror(write, text, channel):
    write(".condarc", text)
    assert Sources.discover().conda_channel == channel


def test_condas_files_add_up(write):
    write(".conda/.condarc", "channels: ['https://m.example/conda-forge']")
    write(".condarc", "channels: [bioconda]")
    assert Sources.discover().conda_channel == "https://m.example/conda-forge"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".pip/pip.conf", "index-url = https://me:hunter22@a.example"),
        (".condarc", "channels: ['https://me:hunter22@a.example'"),
        (".condarc", "since: 2025-13-45"),
        (".config/uv/uv.toml", "index-url = https://me:hunter22@a.example"),
        (".config/uv/uv.toml", "index = 'https://me:hunter22@a.example'"),
    ],
)
def test_a_broken_file_is_named_and_not_quoted(write, name, text):
    path = write(name, text)
    with pytest.raises(BadInputError) as caught:
        Sources.discover()
    assert str(path) in caught.value.message
    assert "hunter22" not in caught.value.message


def test_a_proxy_with_no_scheme_is_still_redacted(write):
    write(".pip/pip.conf", "[global]\nproxy = me:hunter22@proxy.example:3128\n")
    found = Sources.discover()
    assert found.proxies["https_proxy"] == "http://me:hunter22@proxy.example:3128"
    assert found.redact("refused hunter22") == "refused ****"


def test_a_missing_folder_is_an_error_only_when_it_was_just_named(monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", "gone")
    assert Sources.discover().find_links == ()
    for given in ({"find_links": ["gone"]}, {"index_url": "a.example/simple"}):
        with pytest.raises(BadInputError, match="does not exist"):
            Sources.discover(**given)


@pytest.mark.parametrize(
    ("variable", "mirror", "allowed"), [("1", None, False), ("1", A, True), ("false", None, True)]
)
def test_when_vendor_builds_are_allowed(monkeypatch, variable, mirror, allowed):
    monkeypatch.setenv("ENVBUILD_MIRRORS_ONLY", variable)
    assert Sources.discover(torch_index=mirror).vendor_allowed is allowed


@pytest.mark.parametrize("ending", ["", "/", "/cu126/", "/cu118"])
def test_a_vendors_mirror_can_be_named_by_any_of_its_variants(ending):
    sources = Sources(torch_index=f"https://m.example/whl{ending}")
    assert sources.vendor_url("cu126") == "https://m.example/whl/cu126"
