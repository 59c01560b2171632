from pathlib import Path

import pytest

from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.installer_environment import (
    make_installer_environment,
    make_sources_secret,
    write_ca_bundle,
)
from envbuild.indexes.settings import Sources
from envbuild.util.errors import BadInputError


def secret(**settings):
    lines = make_sources_secret(Sources(**settings), DebianMirror()).decode().splitlines()
    return dict(line.split("=", 1) for line in lines)


def test_a_build_gets_the_remote_indexes_only():
    found = secret(
        index_url="https://a.example",
        find_links=("file:///wheels", "https://b.example"),
        proxies={"https_proxy": "http://proxy.example"},
    )
    assert found["UV_DEFAULT_INDEX"] == found["PIP_INDEX_URL"] == "https://a.example"
    assert found["UV_FIND_LINKS"] == "https://b.example"
    assert found["HTTPS_PROXY"] == "http://proxy.example"


def test_a_local_index_never_turns_into_the_public_one():
    assert secret(index_url="file:///index") == {"NO_INDEX": "1", "PIP_NO_INDEX": "1"}
    found = secret(index_url="file:///index", extra_index_urls=("https://b.example",))
    assert found["UV_DEFAULT_INDEX"] == "https://b.example"


def test_a_password_cannot_add_a_variable():
    with pytest.raises(BadInputError, match="control character"):
        secret(wheel_urls=("https://me:a%0AX=1@a.example/a.whl",))


def test_other_uv_settings_stay_out_of_locks(monkeypatch):
    monkeypatch.setenv("UV_PRERELEASE", "allow")
    monkeypatch.setenv("UV_HTTP_TIMEOUT", "9")
    env = make_installer_environment(Sources(index_url="file:///index"))
    assert {name: value for name, value in env.items() if name.startswith("UV_")} == {
        "UV_HTTP_TIMEOUT": "9",
        "UV_DEFAULT_INDEX": "file:///index",
    }


def test_the_bundle_takes_each_certificate_once_and_no_key():
    block = "-----BEGIN CERTIFICATE-----\nb3Vycw==\n-----END CERTIFICATE-----\n"
    Path("ca.pem").write_text(f"{block}a key\n{block}")
    bundle = write_ca_bundle(Sources(ca_files=("ca.pem",))).read_text()
    assert bundle.count(block) == 1
    assert "a key" not in bundle
