"""Engines and registries that differ from the plain case: a snap, and a slow registry."""

import os
import shutil
import sys
import tarfile
import time

import pytest
import requests

from envbuild.engines.conda_tools import install_tool
from envbuild.indexes.settings import Sources
from envbuild.util.progress import SILENT
from tests.support import daemons, registries
from tests.support.marks import large
from tests.support.user import new_user

# The real client, which sees only what snapd would let it: no hidden folder in the user's home, and
# none of the machine's temporary files. Its HOME is the snap's folder.
SNAP = """#!/bin/sh
exec unshare --mount sh -ec '
mount --bind {socket_folder} /mnt
mount --bind "$HOME" /media
mount -t tmpfs tmpfs /tmp
mkdir -p "$HOME/snap"
mount --bind /media/snap "$HOME/snap"
cd /
HOME=$HOME/snap/docker/current DOCKER_HOST=unix:///mnt/sock exec {client} "$@"' sh "$@"
"""
MOVE_AN_IMAGE = """
import sys
from pathlib import Path
from envbuild import find_engine
archive, ref = Path.home() / ".cache/image.tar", sys.argv[1]
with find_engine() as engine:
    engine.save(ref, archive)
    assert engine.remove_image(ref)
    engine.load(archive)
    assert engine.image(ref)
"""


@pytest.fixture
def snap(tmp_path):
    with daemons.docker_daemon() as host, daemons.short_folder() as home:
        socket_folder = os.path.dirname(host.removeprefix("unix://"))
        script = SNAP.format(socket_folder=socket_folder, client=shutil.which("docker"))
        (tmp_path / "snap").write_text(script)
        (tmp_path / "snap").chmod(0o755)
        (tmp_path / "docker").symlink_to("snap")
        # The snap brings its own buildx.
        buildx = install_tool("buildx", ["docker-buildx"], Sources.discover(), SILENT, tmp_path)
        plugins = home / "snap/docker/current/.docker/cli-plugins"
        plugins.mkdir(parents=True)
        shutil.copy(buildx / "bin/docker-buildx", plugins)
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        yield new_user(home, "auto", DOCKER_HOST=host, HOME=str(home), PATH=path, ENVBUILD_HOME="")


@large
def test_docker_from_snap_builds_saves_and_loads(snap, small):
    certificate = snap.json("make", *small)
    assert certificate["status"] == "passed"
    assert certificate["host"]["engine"].startswith("docker")
    snap.run(sys.executable, "-c", MOVE_AN_IMAGE, certificate["image"]["ref"])
    assert os.listdir(f"{snap.env['HOME']}/snap/docker/common/envbuild") == []
    # The imitation does hide what the snap hides.
    hidden = f"--input={snap.env['HOME']}/.cache/image.tar"
    assert "no such file" in snap.run("docker", "load", hidden, code=1).stderr


@large
def test_a_slow_registry_is_waited_for(user, docker, registry, tmp_path):
    with tarfile.open(tmp_path / "files.tar", "w") as archive:
        archive.add(__file__, "etc/mark")
    docker.engine("import", tmp_path / "files.tar", f"{registry}/slow:1")
    docker.engine("push", f"{registry}/slow:1")
    docker.engine("rmi", f"{registry}/slow:1")

    def relay_slowly(request):
        if request.path.endswith("/manifests/1"):
            time.sleep(12)
        accept = {"Accept": ", ".join(request.headers.get_all("Accept", ["*/*"]))}
        answer = requests.get(f"http://{registry}{request.path}", headers=accept)
        return answer.status_code, {"Content-Type": answer.headers["Content-Type"]}, answer.content

    with registries.serving(relay_slowly) as slow:
        result = user.with_env(ENVBUILD_BASE_IMAGE=f"{slow}/slow:1")("base")
    assert "bootstrap" not in (result.stdout + result.stderr).lower()
    user.engine("rmi", f"{slow}/slow:1", result.stdout.strip())
