"""What an engine needs of its machine, and what is said if that is missing."""

import json

import pytest

from envbuild.engines.docker_engine import DockerEngine, read_containerd_root
from envbuild.engines.single_id import is_single_id_map
from envbuild.engines.user_namespaces import explain_refusal
from envbuild.engines.versions import EngineTooOldError, require_recent_engine
from tests.support import registries

ALLOWED = {
    "user.max_user_namespaces": "63000",
    "kernel.unprivileged_userns_clone": "1",
    "kernel.apparmor_restrict_unprivileged_userns": "0",
}


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"kernel.apparmor_restrict_unprivileged_userns": "1"}, "unprivileged_userns=0`"),
        ({"kernel.unprivileged_userns_clone": "0"}, "-w kernel.unprivileged_userns_clone=1`"),
        ({"user.max_user_namespaces": "0"}, "-w user.max_user_namespaces=15000`"),
        ({}, "--privileged"),
    ],
)
def test_the_remedy_names_the_setting_that_forbids_user_namespaces(tmp_path, change, remedy):
    for name, value in (ALLOWED | change).items():
        path = tmp_path / name.replace(".", "/")
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{value}\n")
    assert remedy in explain_refusal("Operation not permitted", tmp_path).hint


@pytest.mark.parametrize(
    ("uid_map", "expected"),
    [
        ("         0       1000          1\n", True),
        ("0 1000 1\n1 100000 65536\n", False),
        ("0 0 4294967295\n", False),
        ("", False),
    ],
)
def test_a_single_id_is_recognised(uid_map, expected):
    assert is_single_id_map(uid_map) is expected


@pytest.mark.parametrize(
    ("product", "too_old", "recent"),
    [
        ("Podman", "podman version 3.4.4", "podman version 4.9.3"),
        ("Podman", "podman version 4.0.2", "podman version 10.0.0-dev"),
        ("Docker", "19.03.15", "20.10.24+dfsg1"),
        ("Docker", "18.09.1", "dev"),
    ],
)
def test_an_engine_that_cannot_build_is_refused(product, too_old, recent):
    require_recent_engine(product, recent)
    with pytest.raises(EngineTooOldError, match=f"{product} .* is too old"):
        require_recent_engine(product, too_old)


@pytest.mark.parametrize(
    ("config", "root"),
    [
        (None, "/var/lib/containerd"),
        ('disabled_plugins = ["cri"]\n#root = "/elsewhere"\n', "/var/lib/containerd"),
        ('version = 2\nroot = "/data/containerd"\n', "/data/containerd"),
    ],
)
def test_containerds_folder_comes_from_its_config(tmp_path, config, root):
    if config:
        (tmp_path / "config.toml").write_text(config)
    assert str(read_containerd_root(tmp_path / "config.toml")) == root


@pytest.mark.parametrize(("offered", "used"), [("1.54", "1.51"), ("1.41", "1.41")])
def test_docker_29_is_asked_for_its_cache_in_an_older_api(offered, used, tmp_path, monkeypatch):
    def answer(request):
        body = {"Version": "29.0.0", "ApiVersion": offered}
        if request.path == f"/v{used}/system/df":
            body = {"BuildCache": [{"ID": "step"}]}
        return 200, {}, json.dumps(body).encode()

    (tmp_path / "docker").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with registries.serving(answer) as address:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://{address}")
        with DockerEngine() as engine:
            assert engine.list_idle_steps() == {"step"}
