"""Finding a registry's login where Docker and Podman keep it."""

import base64
import codecs
import json
from pathlib import Path

import pytest

from envbuild.engines.registry_logins import LOGIN_VARIABLE, Repository, find_login
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress
from tests.support.registries import PASSWORD, USER, basic, write_helper, write_login

APP = Repository("registry.example", "team/app")


class Notes(Progress):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


@pytest.fixture(autouse=True)
def no_runtime_login(blank_machine, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(blank_machine))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)


def docker_settings(settings, encoding="utf-8"):
    (path := Path.home() / ".docker/config.json").parent.mkdir(exist_ok=True)
    path.write_text(settings if isinstance(settings, str) else json.dumps(settings), encoding)
    return path


def secret(engine="docker", repository=APP, progress=None):
    login = find_login(engine, repository, progress or Progress())
    return login and login.secret


@pytest.mark.parametrize(
    ("ref", "whole"),
    [
        ("app", "docker.io/library/app"),
        ("app:1.2", "docker.io/library/app"),
        ("index.docker.io/team/app@sha256:00", "docker.io/team/app"),
        ("localhost:5000/app", "localhost:5000/app"),
        ("Registry.example:5000/a/b:1@sha256:00", "registry.example:5000/a/b"),
    ],
)
def test_a_name_gives_its_repository(ref, whole):
    assert str(Repository.from_image_name(ref)) == whole


def test_each_engine_prefers_its_own_login_and_takes_the_others():
    write_login(docker := Path.home() / ".docker/config.json", APP.host, "docker's")
    write_login(Path.home() / ".config/containers/auth.json", APP.host, "podman's")
    assert list(map(secret, ("docker", "podman", "embedded"))) == ["docker's", *["podman's"] * 2]
    docker.unlink()
    assert secret("docker") == "podman's"


def test_a_login_is_only_for_its_own_registry_and_the_narrowest_wins(monkeypatch):
    keys = ("registry.example.org", "registry.example/te", "https://registry.example/v2/")
    auths = {key: {"auth": basic(USER, key)} for key in keys}
    docker_settings({"auths": auths})
    assert secret() == keys[2]
    docker_settings({"auths": auths | {"registry.example/team": {"auth": basic(USER, "team")}}})
    assert secret() == "team"
    monkeypatch.setenv(LOGIN_VARIABLE, f"{USER}:{PASSWORD}@registry.example")
    assert secret() == PASSWORD
    assert secret(repository=Repository("registry.example:5000", "team/app")) is None


def test_a_helper_is_asked_under_docker_hubs_old_name(blank_machine):
    write_helper(blank_machine / "bin", "https://index.docker.io/v1/")
    docker_settings({"credsStore": "keys", "auths": {"https://index.docker.io/v1/": {}}})
    notes = Notes()
    assert secret("embedded", Repository.from_image_name("team/app"), notes) == PASSWORD
    assert (secret("embedded", APP, notes), notes.notes) == (None, [])


def test_a_registrys_own_helper_comes_before_the_store(blank_machine):
    write_helper(blank_machine / "bin", APP.host)
    docker_settings({"credsStore": "absent", "credHelpers": {APP.host: "keys"}})
    assert secret() == PASSWORD


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_any(encoding):
    path = docker_settings({"auths": {APP.host: {"auth": basic()}}}, encoding)
    assert path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    assert secret() == PASSWORD


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"credsStore": "desktop"}, "docker-credential-desktop, which is not on PATH"),
        ({"auths": {APP.host: {"auth": PASSWORD}}}, "not a valid file of logins"),
        (f'{{"auths": {PASSWORD}', "not a valid file of logins"),
    ],
)
def test_a_broken_source_is_named_and_passed_over(settings, words):
    docker_settings(settings)
    assert secret(progress=(notes := Notes())) is None
    assert words in notes.notes[0]
    assert PASSWORD not in notes.notes[0]


def test_the_variable_must_name_its_registry(monkeypatch):
    monkeypatch.setenv(LOGIN_VARIABLE, "ada:hunter22")
    with pytest.raises(BadInputError, match="USER:PASSWORD@REGISTRY") as raised:
        secret()
    assert "hunter22" not in raised.value.message


def test_a_token_is_found_beside_a_user_name_with_no_password():
    entry = {"auth": base64.b64encode(USER.encode()).decode(), "identitytoken": "token"}
    docker_settings({"auths": {APP.host: entry}})
    assert secret() == "token"


def test_a_registry_may_be_named_by_a_url_in_any_letter_case():
    docker_settings({"auths": {f"HTTPS://{APP.host.upper()}/v1/": {"auth": basic()}}})
    assert secret() == PASSWORD
