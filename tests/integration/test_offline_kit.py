"""The offline kit, rehearsed in a namespace with no network. Nothing here is a GPU's result."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from envbuild.engines.conda_tools import install_tool
from envbuild.indexes.settings import Sources
from envbuild.util.progress import SILENT
from tests.support import daemons, gpu, tools
from tests.support.marks import large

pytestmark = pytest.mark.usefixtures("no_gpu")

REPOSITORY = Path(__file__).parents[2]
# As on a compute node: no engine, no nvcc and none of the developer's tools.
BARE_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
IN_A_CONTAINER = [
    f"{name}[{user}]"
    for user in ("root", "not-root")
    for name in ("a_container_writes_files_as_its_user", "the_image_has_no_driver_of_its_own")
]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    command = [REPOSITORY / "scripts/offline-kit", "--python", version, "-o", "kit.tar.gz"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"ENVBUILD_HOME": str(folder / "home"), "PATH": path}
    subprocess.run(command, cwd=folder, env=env, check=True)
    yield folder / "kit.tar.gz"
    shutil.rmtree(folder)


class Run(NamedTuple):
    code: int
    output: str
    report: str

    @property
    def statuses(self):
        rows = re.findall(
            r"^  (passed|FAILED|NOT RUN|FORBIDDEN) +test_([^:\s]+)", self.report, re.M
        )
        return {name: status for status, name in rows}

    def named(self, status):
        return sorted(name for name, actual in self.statuses.items() if actual == status)

    @property
    def certificates(self):
        return list(map(json.loads, re.findall(r"```json\n(.*?)\n```", self.report, re.S)))


class Node:
    """A machine with no network, and the unpacked kit."""

    def __init__(self, archive, folder, scratch):
        self.folder, self.scratch = folder, scratch
        subprocess.run(["tar", "xf", archive], cwd=folder, check=True)
        # This Python has none of envbuild's dependencies.
        self.python = os.path.realpath(sys.executable)
        self.env = {"PATH": BARE_PATH, "HOME": str(folder), "CUDA_HOME": str(folder)}

    def start(self, *arguments, before=()):
        command = [self.python, "-S", "envbuild-kit/run.py", "--scratch", self.scratch, *arguments]
        return subprocess.Popen(
            [*before, "unshare", "--net", *command],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process):
        output, _ = process.communicate("")
        print(output)
        assert list(self.scratch.iterdir()) == []
        report = self.folder / "envbuild-kit-report.md"
        return Run(process.returncode, output, report.read_text() if report.exists() else "")

    def run(self, *arguments):
        return self.finish(self.start(*arguments))

    def add_driver_double(self):
        """A driver that lists three GPUs, and computes nothing."""
        root = gpu.fake_machine(self.scratch.parent / "machine")
        (self.folder / "envbuild-kit/site/sitecustomize.py").write_text(
            f"import envbuild.nvidia.host.kernel_module as k; k.ROOT /= {str(root)!r}"
        )
        self.env["PATH"] = f"{root / 'usr/bin'}:{self.env['PATH']}"
        self.env["LD_LIBRARY_PATH"] = str(root / "usr/lib64")


@pytest.fixture
def node(archive, tmp_path):
    daemons.need(os.geteuid() == 0, "root")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        (scratch := Path(folder, "s")).mkdir()
        yield Node(archive, tmp_path, scratch)


def test_the_archive_is_small_and_names_no_path_of_this_checkout(archive):
    assert archive.stat().st_size <= 55_000_000
    with tarfile.open(archive) as kit:
        for member in kit:
            assert member.name.split("/")[0] == "envbuild-kit"
            if member.isfile() and "/engine/" not in member.name:
                assert os.fsencode(REPOSITORY) + b"/" not in kit.extractfile(member).read()


def test_with_no_gpu_it_runs_containers_and_says_what_was_not_run(node):
    node.env["CUDA_TOKEN"] = "correct-horse-battery"
    run = node.run()
    assert run.named("passed") == sorted(["doctor_offers_stacks", *IN_A_CONTAINER])
    assert run.named("FAILED") == run.named("FORBIDDEN") == []
    assert run.code == 3
    for text in (run.output, run.report):
        assert re.findall(r"^\d\. .*: (.*)", text, re.M) == ["NOT RUN"] * 4
        assert "test_every_framework_reaches_the_gpu: there is no working GPU" in text
        assert "No certificate reached the level gpu." in text
    assert "-m envbuild doctor --json" in run.report
    assert "correct-horse-battery" not in run.report
    # A library that the engine took from this machine might be absent from the next one.
    engine = run.report.partition("### The engine's libraries")[2].partition("###")[0]
    from_here = set(re.findall(r"lib(\w+)\.so\S* => /(?:usr/)?lib", engine))
    assert "libseccomp" in engine
    assert from_here <= {"c", "dl", "m", "pthread", "resolv", "rt"}


@large
def test_a_driver_that_computes_nothing_is_passed_through_and_fails(node):
    node.add_driver_double()
    run = node.run("--step", "1", "--step", "3")
    assert run.code == 1
    assert run.statuses["doctor_sees_the_gpus_that_the_driver_has"] == "passed"
    users = ("not-root", "root")
    assert run.named("FAILED") == [f"a_kernel_runs_in_a_container[{user}]" for user in users]
    for user in users:
        assert run.statuses[f"a_container_sees_the_gpu_that_was_chosen[{user}]"] == "passed"
    assert "undefined symbol: cuDevicePrimaryCtxRetain" in run.report
    assert gpu.RELEASE in run.report.partition("## The machine")[2]


@large
def test_it_says_that_a_machine_forbids_namespaces(node):
    # The limits hold only below this new user namespace, whose ids are mapped once it exists.
    forbid = "for kind in user pid; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done"
    wait = ["unshare", "--user", "sh", "-c", 'echo; read _; exec "$@"', "sh"]
    process = node.start("--step", "3", before=[*wait, "sh", "-c", f'{forbid}; exec "$@"', "sh"])
    process.stdout.readline()
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{process.pid}/{name}").write_text("0 0 65536")
    run = node.finish(process)
    assert run.named("passed") == run.named("FAILED") == []
    assert set(run.named("FORBIDDEN")) >= set(IN_A_CONTAINER)
    assert "This machine forbids a container's namespaces to user 65534: unshare" in run.output


@pytest.fixture
def hanging_python(node):
    (python := node.folder / "python").write_text(
        '#!/bin/sh\ncase $1 in *list_files.py) echo "no end"; touch "$0.hangs"; sleep 600; esac\n'
    )
    python.chmod(0o755)
    return python


@large
def test_a_job_that_is_ended_still_gets_its_report(node, hanging_python):
    process = node.start("--step", "3", "--python-path", hanging_python)
    while process.poll() is None and not hanging_python.with_suffix(".hangs").exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    run = node.finish(process)
    assert run.code == 1
    assert "The step did not finish" in run.output
    assert "no end" in run.report


@large
def test_a_command_that_hangs_is_stopped_in_time(node, hanging_python):
    run = node.run("--step", "3", "--python-path", hanging_python, "--time-limit", "30")
    assert run.code == 1
    assert "The time was up, and the command ended with exit code -2: no end" in run.report


def test_a_report_that_cannot_be_written_is_refused_first(node):
    run = node.run("--report", "missing/report.md")
    assert run.code == 2
    assert "missing is not a folder that you can write to" in run.output


@large
@pytest.mark.timeout(3000)
def test_every_step_with_real_frameworks_and_nvcc_up_to_the_driver(node, monkeypatch):
    folder = node.scratch.parent
    monkeypatch.setenv("ENVBUILD_HOME", str(folder / "home"))
    nvcc = install_tool("nvcc", ["cuda-nvcc 12.6.*"], Sources.discover(), SILENT, folder)
    packages = ("torch==2.10.0", "cupy-cuda12x[ctk]==14.*", "numpy")
    python = tools.environment(folder / "frameworks", *packages) / "bin/python"
    node.env["PATH"] += f":{nvcc / 'bin'}"
    node.add_driver_double()
    run = node.run("--python-path", python, "--time-limit", "2000")
    assert run.named("NOT RUN") == run.named("FORBIDDEN") == []
    # Only what has to compute fails.
    assert {name.partition("[")[0] for name in run.named("FAILED")} == {
        "every_framework_reaches_the_gpu",
        "the_prediction_comes_true",
        "a_kernel_runs_in_a_container",
        "a_framework_reaches_the_gpu_in_a_container",
    }
    assert len(run.certificates) == 7
    assert "gpu" not in {certificate["level"] for certificate in run.certificates}
