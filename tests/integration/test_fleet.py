"""A real Dask scheduler and real workers on loopback, over TLS."""

import hashlib
import json
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.support.daemons import free_port
from tests.support.marks import large
from tests.support.offline import Shelf
from tests.support.plans import Project, eventually, statuses, with_gpus
from tests.support.projects import write_folder
from tests.support.wheels import Index, write_wheel


@contextmanager
def running(command, log, **options):
    with (
        log.open("w") as output,
        subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, **options
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class Fleet:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.address = f"tls://127.0.0.1:{self.port}"
        cert, key = folder / "cert.pem", folder / "key.pem"
        request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=fleet"]
        subprocess.run([*request, "-keyout", key, "-out", cert], check=True, capture_output=True)
        self.tls = ("--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key)
        self.flags = ("--scheduler", self.address, *self.tls)

    def scheduler(self):
        command = [sys.executable, "-m", "dask", "scheduler", "--host", self.address, *self.tls]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return running(command, self.folder / "scheduler")

    def worker(self, user, name):
        command = [
            *user.program,
            "worker",
            self.address,
            "--name",
            name,
            "--patience",
            120,
            *self.tls,
        ]
        return running(command, self.folder / name, env=user.env, cwd=self.folder)

    def log(self, name):
        return (self.folder / name).read_text()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    found = Fleet(tmp_path_factory.mktemp("fleet"))
    with found.scheduler() as found.process:
        yield found


@pytest.fixture(scope="module")
def survivor(docker, fleet):
    with fleet.worker(docker, "survivor") as process:
        yield process


@pytest.fixture
def project(no_gpu, docker, tmp_path_factory):
    with Index(tmp_path_factory.mktemp("server")) as server:
        folder = tmp_path_factory.mktemp("project")
        found = Project(docker, folder, server, "ebtest-fleet", ["1.0", "2.0"])
        # This side needs no engine.
        found.user = found.user.with_env(ENVBUILD_ENGINE="docker", DOCKER_HOST="unix:///none")
        yield found


@large
def test_a_plan_is_finished_though_a_worker_is_killed(docker, fleet, survivor, project):
    project.hold("/checked/")
    with (
        fleet.worker(docker, "victim") as victim,
        project.start(*fleet.flags, "--min-workers", "2", "--patience", "120") as run,
    ):
        eventually(lambda: len(project.server.requests) == 2, run, victim, survivor)
        victim.kill()
        project.release()
        said = run.communicate()[0]
    assert run.returncode == 0, said
    cells = project.results()
    assert [(cell["status"], cell["worker"]) for cell in cells.values()] == [
        ("passed", "survivor")
    ] * 4
    assert len(project.checked()) == 3
    # The image that the other worker had built from the same lock was found by its name.
    assert sum("already built" in cell["log"] for cell in cells.values()) == 2
    assert not list(project.folder.glob("left-by-a-check-*"))
    assert all(cell["resumed"] for cell in project.certify(*fleet.flags).values())


@large
def test_a_worker_builds_a_fresh_clones_locks_with_the_projects_own_sources(
    fleet, survivor, project, tmp_path
):
    folder = project.folder
    private = Shelf(tmp_path / "private")
    private.add_conda_file("ebtest-solver", {"share/solver.txt": b"solved"})
    # Only this package, so that Python comes from conda-forge.
    listing = private.channel / "linux-64/repodata.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"packages.conda": {}}))
    channel = private.channel.rename(tmp_path / "team")
    write_wheel(folder / "wheels", "ebtest-local", "1.0")
    write_wheel(folder / "wheels", "ebtest-listed", "1.0")
    (folder / "needs.txt").write_text("ebtest-listed")
    (folder / "envbuild.toml").write_text(
        f'python = "3.12"\nrequires = ["-r needs.txt"]\nfind-links = ["wheels"]\n'
        f'conda = ["ebtest-solver"]\nchannels = ["{channel}"]\n[matrix]\nebtest-local = 1\n'
        '[[targets]]\ngpu = "T4"\n[[checks]]\nrun = "python check.py"\n'
    )
    (folder / "check.py").write_text(
        "import sys, ebtest_listed, ebtest_local\n"
        "assert ebtest_local.__version__ == ebtest_listed.__version__ == '1.0'\n"
        "assert open(sys.base_prefix + '/share/solver.txt').read() == 'solved'\n"
    )
    project.user("lock")

    clone = shutil.copytree(folder, tmp_path / "clone")
    shutil.rmtree(folder / "wheels")
    for name in ("ebtest-local", "ebtest-listed"):
        write_wheel(clone / "wheels", name, "1.1")
    user = replace(project.user, folder=clone).with_env(ENVBUILD_HOME=str(tmp_path / "empty"))
    [cell] = user.json("certify", "--locked", *fleet.flags)["cells"]
    assert (cell["status"], cell["worker"]) == ("passed", "survivor")


@large
def test_a_worker_gets_a_large_file_whole_and_an_ignored_one_only_by_name(fleet, survivor, project):
    data = random.Random(0).randbytes(9 * 2**20)
    (project.folder / "data.bin").write_bytes(data)
    write_folder(project.folder, {".gitignore": "helper.py", "helper.py": ""})
    script = f"sha256sum data.bin | grep {hashlib.sha256(data).hexdigest()}; python -m helper"
    project.write(["1.0"], ["T4"], f'run = "{script}"')
    [cell] = project.certify(*fleet.flags, code=1).values()
    assert "add --include helper.py" in cell["reason"]
    project.certify(*fleet.flags, "--include", "helper.py")


@large
def test_a_worker_that_joins_late_shares_the_work_and_its_error_is_tried_elsewhere(
    docker, fleet, survivor, project
):
    project.hold("/checked/")
    with project.start(*fleet.flags, "--patience", "120") as run:
        eventually(project.server.held.is_set, run, survivor)
        broken = docker.with_env(ENVBUILD_BASE_IMAGE="not a name")
        with fleet.worker(broken, "broken") as worker:
            eventually(lambda: ": error" in fleet.log("broken"), run, worker)
            project.release()
            said = run.communicate()[0]
    assert run.returncode == 0, said
    assert {cell["worker"] for cell in project.results().values()} == {"survivor"}


@large
def test_a_cell_goes_to_its_gpu_and_ends_with_the_reason_when_that_is_gone(
    docker, fleet, survivor, project, tmp_path
):
    with fleet.worker(with_gpus(docker, tmp_path), "t4-node") as node:
        eventually(lambda: all("Joined" in fleet.log(n) for n in ("t4-node", "survivor")), node)
        project.write(["1.0"], ["T4"])
        [cell] = project.certify(*fleet.flags).values()
        assert (cell["worker"], cell["gpu"]["gpu"]) == ("t4-node", "Tesla T4")

        project.write(["2.0"], ["T4", "H100"])
        project.hold("/checked/")
        with project.start(*fleet.flags, "--patience", "2") as run:
            eventually(project.server.held.is_set, run, node)
            node.kill()
            project.release()
            said = run.communicate()[0]
    assert run.returncode == 1, said
    cells = project.results()
    assert statuses(cells) == {"2.0-t4": "error", "2.0-h100": "passed"}
    assert cells["2.0-t4"]["reason"].startswith("Every worker with Tesla T4 (sm_75) is gone")
    assert cells["2.0-h100"]["worker"] == "survivor"


def test_a_lost_scheduler_ends_the_run_and_the_worker(fleet, survivor, project):
    project.write(["1.0"], ["T4"])
    project.hold("/checked/")
    with project.start(*fleet.flags) as run:
        eventually(project.server.held.is_set, run, survivor)
        fleet.process.kill()
        said = run.communicate()[0]
    assert run.returncode == 1, said
    assert "scheduler is gone" in project.results()["1.0-t4"]["reason"]
    assert survivor.wait() == 0, fleet.log("survivor")
    assert "Traceback" not in said + fleet.log("survivor"), said
