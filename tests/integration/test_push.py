"""``make --push`` and ``verify --pull``, with a real registry that needs a login."""

import json
import os
import sys
import tarfile
from pathlib import Path

import jsonschema
import pytest

from scripts import certificate_schema
from tests.support import registries
from tests.support.daemons import free_port
from tests.support.marks import large
from tests.support.registries import PASSWORD, USER

SCHEMA = json.loads(certificate_schema.PATH.read_text())
SECRETS = (PASSWORD, registries.basic())
SAMPLE = Path(__file__).parents[1] / "samples/certificate-1.json"
# What make does at its end, for an image of one file: compressing a real one takes half a minute.
PUSH_TINY = """
import sys, envbuild, msgspec
from envbuild.publishing.push_image import push_with_certificate
files, name, sample = sys.argv[1:]
certificate = msgspec.json.decode(open(sample).read(), type=envbuild.Certificate)
with envbuild.find_engine() as engine:
    engine.import_filesystem(files, name)
    indexes, progress = envbuild.Sources(), envbuild.Progress()
    result = push_with_certificate(certificate, [name], engine, indexes, progress)
    engine.remove_image(name)
print(result.pushed[0].digest)
"""


def logged_in(user, folder, host, way, password=PASSWORD):
    """The user, with one login, kept in one way."""
    variables = {
        "DOCKER_CONFIG": str(folder / "docker"),
        "XDG_CONFIG_HOME": str(folder / "config"),
        "XDG_RUNTIME_DIR": str(folder),
    }
    if way == "docker login":
        registries.write_login(folder / "docker/config.json", host, password)
    elif way == "podman login":
        registries.write_login(folder / "containers/auth.json", host, password)
    elif way == "keychain":
        registries.write_helper(folder / "docker", host)
        (folder / "docker/config.json").write_text('{"credsStore": "keys"}')
        variables["PATH"] = f"{folder / 'docker'}{os.pathsep}{user.env['PATH']}"
    elif way == "variable":
        variables["ENVBUILD_REGISTRY_LOGIN"] = f"{USER}:{password}@{host}"
    return user.with_env(**variables)


def assert_no_secret(user, *results):
    kept = Path(user.env["ENVBUILD_HOME"])
    folders = ["cache/envbuild/logs", "cache/envbuild/work"]
    folders += ["data/certificates", "data/images", "data/locks"]
    files = [path for name in folders for path in (kept / name).rglob("*") if path.is_file()]
    texts = [r.stdout + r.stderr for r in results] + [f.read_text("latin-1") for f in files]
    assert not [secret for secret in SECRETS for text in texts if secret in text]


def push_and_check(user, small, name):
    """Returns the certificate that ``make`` printed."""
    (user.folder / "pushed.toml").write_text(
        "[[checks]]\nname = 'own'\nrun = 'echo a-private-token'\n"
    )
    flags = ("--project=pushed.toml", "--tag=only-here", f"--tag={name}:1", "--push", "--json")
    result = user("make", *small, *flags)
    certificate = json.loads(result.stdout)
    jsonschema.validate(certificate, SCHEMA)
    [pushed] = certificate["pushed"]
    image = registries.get(name, "manifests/1")
    assert (pushed["ref"], pushed["digest"]) == (
        f"{name}:1",
        image.headers["Docker-Content-Digest"],
    )
    assert "only-here names no registry, so it was not pushed." in certificate["warnings"]
    [(manifest, content)] = registries.attached(name, pushed["digest"])
    assert registries.get(name, f"manifests/{pushed['certificate']}").json() == manifest
    jsonschema.validate(shown := json.loads(content), SCHEMA)
    assert shown["image"] == {"ref": f"{name}:1", "id": image.json()["config"]["digest"]}
    assert (shown["level"], shown["checks"][-1]["name"]) == ("built", "own")
    assert "a-private-token" in result.stdout
    assert b"a-private-token" not in content
    assert_no_secret(user, result)
    user.engine("rmi", "only-here", f"{name}:1")
    return certificate


@large
@pytest.mark.parametrize("way", ["docker login", "variable"])
def test_the_other_engine_pulls_it_and_it_verifies(
    docker, embedded, small, private_registry, tmp_path, way
):
    users = [logged_in(user, tmp_path, private_registry, way) for user in (docker, embedded)]
    sender, recipient = users if way == "variable" else reversed(users)
    name = f"{private_registry}/from/{sender.env['ENVBUILD_ENGINE']}"
    made = push_and_check(sender, small, name)
    ref = f"{name}@{made['pushed'][0]['digest']}"
    result = recipient("verify", "--pull", ref, "--json")
    found = json.loads(result.stdout)
    assert (found["level"], found["image"]["id"]) == ("built", made["image"]["id"])
    assert found["host"]["engine"] != made["host"]["engine"]
    assert_no_secret(recipient, result)
    recipient.engine("rmi", ref)


def test_what_would_stop_the_push_is_found_before_the_build(docker, private_registry, tmp_path):
    for way, host, words in (
        ("none", private_registry, "none was found"),
        ("docker login", private_registry, f"from {tmp_path}/docker/config.json may not push"),
        ("none", f"127.0.0.1:{free_port()}", "Connection refused"),
    ):
        user = logged_in(docker, tmp_path, host, way, "wrong-password")
        result = user("make", "--python=3.12", "ebtest-absent", f"-t{host}/app", "--push", code=3)
        assert words in result.stderr
        assert "wrong-password" not in result.stderr


def test_an_image_that_fails_is_not_pushed(docker, small, private_registry, tmp_path):
    user = logged_in(docker, tmp_path, private_registry, "variable")
    name = f"{private_registry}/failed"
    certificate = user.json("make", *small, "--require=gpu", "-t", name, "--push", code=1)
    assert "pushed" not in certificate
    assert f"The image failed, so it was not pushed or tagged {name}." in certificate["warnings"]
    assert registries.get(name, "manifests/latest").status_code == 404


def test_a_push_and_a_pull_take_a_login_wherever_it_is_kept(user, private_registry, tmp_path):
    name = f"{private_registry}/tiny/{user.env['ENVBUILD_ENGINE']}"
    with tarfile.open(tmp_path / "files.tar", "w") as archive:
        archive.add(__file__, "etc/mark")
    sender = logged_in(user, tmp_path, private_registry, "variable")
    sent = sender.run(sys.executable, "-c", PUSH_TINY, tmp_path / "files.tar", name, SAMPLE)
    digest = registries.get(name, "manifests/latest").headers["Docker-Content-Digest"]
    assert sent.stdout == f"{digest}\n"
    [(_, content)] = registries.attached(name, digest)
    assert json.loads(content)["image"]["ref"] == name
    for way in ("none", "podman login" if user.engine_command == ("docker",) else "keychain"):
        (folder := tmp_path / way).mkdir()
        recipient = logged_in(user, folder, private_registry, way)
        result = recipient("verify", "--pull", name, "--python-path=none", code=None)
        # It holds no Python, which shows only once it is here.
        assert ("No login was found" if way == "none" else "no Python") in result.stderr
        assert_no_secret(recipient, sent, result)
    user.engine("rmi", name)
