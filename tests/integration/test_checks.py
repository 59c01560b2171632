"""A project's own checks, in ``make``."""

import json
import os
from dataclasses import replace

from envbuild import find_engine, verify
from envbuild.matrix.tables import load_matrix
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.projects.project_file import ProjectCheck
from envbuild.verification.project_checks import run_project_checks
from tests.support.marks import embedded_is_large
from tests.support.user import check, statuses


def project(user, folder, index, *checks):
    lines = ['requires = ["ebtest-greeting"]', 'python = "3.12"']
    for table in checks:
        lines += ["[[checks]]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    (folder / "envbuild.toml").write_text("\n".join(lines))
    return replace(user, folder=folder.parent), "--project", folder, "--extra-index-url", index.url


@embedded_is_large
def test_they_run_in_the_projects_folder_and_a_failure_withholds_the_tag(
    no_gpu, user, index, tmp_path
):
    (tmp_path / "given").write_text("hello")
    here, *flags = project(
        user,
        tmp_path,
        index,
        {
            "name": "sees",
            "run": "python -c 'import ebtest_greeting'\ncp given made; ls /sys/class/net",
        },
        {"name": "pipe", "run": "python -c 'import ctypes; ctypes.CDLL(\"libno.so\")' | cat\ntrue"},
        {"name": "hangs", "run": "seq 100000; echo last words; sleep 600", "time-limit": 3},
        {"name": "signal", "run": "kill -TERM $$; echo survived"},
        {"name": "gpu", "run": "false", "needs-gpu": True},
    )
    certificate = here.json("make", *flags, "--tag", "checked:1", code=1)
    assert list(statuses(certificate).items())[-5:] == [
        ("sees", "passed"),
        ("pipe", "failed"),
        ("hangs", "failed"),
        ("signal", "failed"),
        ("gpu", "skipped"),
    ]
    assert (certificate["status"], certificate["level"]) == ("failed", "built")
    assert user.engine("images", "--quiet", "checked:1") == ""
    assert (tmp_path / "made").read_text() == "hello"
    assert (tmp_path / "made").stat().st_uid == os.getuid()
    assert "eth" not in check(certificate, "sees")["output"]
    assert check(certificate, "pipe")["cause"] == "library-missing"
    hung = check(certificate, "hangs")
    assert hung["detail"] == "no end after 3 s"
    assert hung["output"].endswith("100000\nlast words")
    assert len(hung["output"]) < 5000
    assert any("'gpu'" in line for line in certificate["not_tested"])
    assert user.engine("ps", "--all", "--quiet", "--filter=label=io.envbuild.temporary") == ""


def test_an_engine_that_cannot_mount_the_folder_gets_a_copy(docker, small, tmp_path, monkeypatch):
    ref = docker.json("make", *small)["image"]["ref"]
    (script := tmp_path / "bin/run.sh").parent.mkdir()
    script.write_text("#!/bin/sh\ntouch bin/made; echo ran in $PWD")
    script.chmod(0o755)
    for name in ("DOCKER_HOST", "DOCKER_CONFIG", "ENVBUILD_HOME"):
        monkeypatch.setenv(name, docker.env[name])
    with find_engine("docker") as engine:
        certificate = verify(image := engine.image(ref), engine)
        monkeypatch.setattr(type(engine), "is_remote", True)
        own = [ProjectCheck("script", "bin/run.sh")]
        [result] = run_project_checks(
            own, tmp_path, image, engine, certificate, GpuSelection(()), matrix=load_matrix()
        )
    assert (result.status, result.output) == ("passed", "ran in /work")
    assert not (tmp_path / "bin/made").exists()
