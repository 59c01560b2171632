"""Paths with characters that engines split at."""

import csv
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from envbuild.cli.options.sandbox_options import SandboxOptions
from envbuild.engines.build_spec import BuildSpec
from envbuild.engines.container_job import ContainerJob


@pytest.mark.parametrize("character", ",:\\")
def test_the_embedded_engine_is_not_installed_where_overlayfs_cannot_work(
    cli, shelf, monkeypatch, character
):
    folder = Path(f"Smith{character}ro").absolute()
    monkeypatch.setenv("ENVBUILD_HOME", str(folder))
    reply = cli("base", "--engine", "embedded")
    assert (reply.code, f"does not allow '{character}'" in reply.err) == (3, True)


def test_a_printed_docker_command_names_a_secret_as_one_csv_field():
    spec = BuildSpec(Path("context"), "tag", {}, {"ca": Path('/a,b "c"/ca.pem')})
    flag, value, *_ = shlex.split(spec.shell_arguments("docker"))
    assert (flag, *next(csv.reader([value]))) == ("--secret", "id=ca", 'src=/a,b "c"/ca.pem')


def test_a_printed_podman_command_opens_such_a_secret_in_the_shell():
    spec = BuildSpec(Path("context"), "tag", {}, {"ca": Path("/a,b/ca.pem")})
    expected = "--secret id=ca,src=/dev/fd/3 -t tag context 3</a,b/ca.pem"
    assert spec.shell_arguments("podman") == expected


def test_a_replays_volume_may_lie_in_a_folder_with_a_colon(monkeypatch):
    Path("12:30/data").mkdir(parents=True)
    monkeypatch.chdir("12:30")
    grants = SandboxOptions(volume=["data:/in:ro"]).parse_permissions(None)
    with ExitStack() as links:
        [bind] = ContainerJob("image", [], 1, volumes=grants.volumes).host_config(links, "")[
            "binds"
        ]
        source, *rest = bind.split(":")
        assert (Path(source).samefile("data"), rest) == (True, ["/in", "ro"])
