"""Attaching a file in real registries. No engine is needed."""

import hashlib
import json

import pytest

from envbuild.engines.registry_logins import RegistryLogin, Repository
from envbuild.indexes.settings import Sources
from envbuild.publishing import referrers
from envbuild.publishing.referrers import Artifact, attach_artifact
from envbuild.publishing.registry import RegistryClient
from envbuild.util.errors import UnavailableError
from tests.support import daemons, registries
from tests.support.registries import PASSWORD, READER, REFRESH_TOKEN, USER

OCI = "application/vnd.oci.image.manifest.v1+json"
LOGIN = RegistryLogin("a file", USER, PASSWORD)
NOTE = Artifact("application/vnd.test+json", "note.json", b"[1]", {"made": "today"})


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path / "envbuild"))


@pytest.fixture(scope="module")
def token_registry(tmp_path_factory):
    with registries.with_tokens(tmp_path_factory.mktemp("tokens")) as address:
        yield address


def connect(host, login=LOGIN, path="team/app", insecure=True):
    return RegistryClient(
        Repository(host, path), login, Sources(), insecure=insecure, login_hint="Log in."
    )


def put_image(registry, tag="1"):
    config = referrers.upload_blob(registry, "application/vnd.oci.image.config.v1+json", b"{ }")
    content = json.dumps({"schemaVersion": 2, "mediaType": OCI, "config": config, "layers": []})
    referrers.upload_manifest(registry, tag, OCI, content.encode())
    return f"sha256:{hashlib.sha256(content.encode()).hexdigest()}", len(content)


def test_each_file_is_listed_once_under_the_images_digest(private_registry, tmp_path):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login other password wrong")
    registry = connect(private_registry)
    digest, size = put_image(registry)
    own = [
        attach_artifact(registry, digest, a) for a in (NOTE, NOTE._replace(content=b"[2]"), NOTE)
    ]
    name = f"{private_registry}/team/app"
    [(first, one), (_, two)] = registries.attached(name, digest)
    assert (one, two) == (b"[1]", b"[2]")
    assert first["subject"] == {"mediaType": OCI, "digest": digest, "size": size}
    index = registries.get(name, f"manifests/sha256-{digest[7:]}").json()["manifests"]
    assert [entry["digest"] for entry in index] == own[:2]
    assert (index[0]["artifactType"], index[0]["annotations"]) == (
        NOTE.media_type,
        NOTE.annotations,
    )


def test_an_image_that_has_the_lists_tag_is_left_alone(private_registry):
    registry = connect(private_registry, path="taken")
    digest, _ = put_image(registry)
    put_image(registry, tag := digest.replace(":", "-"))
    with pytest.raises(UnavailableError, match="is taken"):
        attach_artifact(registry, digest, NOTE)
    assert "config" in registries.get(f"{private_registry}/taken", f"manifests/{tag}").json()


@pytest.mark.parametrize(
    "login", [LOGIN, RegistryLogin("a file", "", REFRESH_TOKEN, is_token=True)]
)
def test_a_login_is_traded_for_a_token_and_again_when_that_runs_out(token_registry, login):
    registry = connect(token_registry, login)
    digest, _ = put_image(registry)
    registry._authorization = "Bearer stale"
    own = attach_artifact(registry, digest, NOTE)
    found = registry.request("GET", f"manifests/{own}", expect=[200], headers={"Accept": OCI})
    assert found.json()["subject"]["digest"] == digest


@pytest.mark.parametrize(
    ("kind", "login", "words"),
    [
        ("private_registry", None, "needs a login, and none was found"),
        (
            "private_registry",
            RegistryLogin("a file", USER, "wrong-password"),
            "from a file may not push",
        ),
        ("token_registry", None, "needs a login, and none was found"),
        ("token_registry", RegistryLogin("a file", USER, "wrong-password"), "401 .*who is that"),
        ("token_registry", RegistryLogin("a file", READER, PASSWORD), "from a file may not push"),
    ],
)
def test_a_login_that_will_not_do_is_named(request, kind, login, words):
    with pytest.raises(UnavailableError, match=words) as raised:
        connect(request.getfixturevalue(kind), login).check_access()
    assert raised.value.hint == "Log in."


def test_an_authority_is_taken_from_where_the_engines_keep_it(tmp_path):
    key, certificate = registries.key_pair(tmp_path)
    with daemons.registry(tmp_path, tls={"key": str(key), "certificate": str(certificate)}) as host:
        with pytest.raises(UnavailableError, match="certificate verify failed") as raised:
            connect(host, insecure=False).check_access()
        assert f"certs.d/{host}/ca.crt" in raised.value.hint
        (folder := tmp_path / ".config/containers/certs.d" / host).mkdir(parents=True)
        (folder / "ca.crt").write_bytes(certificate.read_bytes())
        connect(host, insecure=False).check_access()


def test_a_registry_with_the_referrers_api_gets_no_tag_and_its_storage_no_login():
    seen = []

    def storage(request):
        seen.append(("storage", request.headers["Authorization"]))
        return 201, {}, b""

    def front(request):
        if not request.headers["Authorization"]:
            return 401, {"WWW-Authenticate": 'Basic realm="tests"'}, b""
        seen.append((request.command, request.path))
        return {
            "GET": (200, {"Content-Type": OCI}, b"{}"),
            "POST": (202, {"Location": f"http://{far}/upload"}, b""),
            "PUT": (201, {"OCI-Subject": "sha256:00"}, b""),
        }[request.command]

    with registries.serving(storage) as far, registries.serving(front) as host:
        own = attach_artifact(connect(host), "sha256:00", NOTE)
    assert [what for who, what in seen if who == "storage"] == [None, None]
    assert [path for who, path in seen if who == "PUT"] == [f"/v2/team/app/manifests/{own}"]


def test_a_password_that_the_registry_repeats_is_not_shown():
    body = json.dumps({"errors": [{"message": f"{PASSWORD} {registries.basic()}"}]}).encode()
    with (
        registries.serving(lambda request: (403, {}, body)) as host,
        pytest.raises(UnavailableError, match=r"403 Forbidden, \*{4} \*{4}\.$"),
    ):
        connect(host).check_access()
