"""No pass is kept or reported for other files or another lock. No image is built."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import structs

from envbuild.certification.plan.build_matrix import CellSettings, create_plan
from envbuild.certification.plan.shards import match_cell_ids, restrict_plan
from envbuild.certification.results import ResultsFolder
from envbuild.certification.run.build_job import ResultEvent, RunProgress
from envbuild.certification.run.run_plan import PlanRunner, PlanRunOptions
from envbuild.matrix.tables import load_matrix
from envbuild.projects.project_file import read_project
from tests.support.projects import GIT, commit, package, write_folder

TEE = shutil.which("tee")
TARGETS = '[[targets]]\ngpu = "T4"\n[[targets]]\ngpu = "H100"\n'
MATRIX = f'python = "3.12"\n{TARGETS}[matrix]\nlib = [1, 2]\n'
CHECKED = TARGETS + '[[checks]]\nrun = "true"'
# A project with no matrix certifies a finished image, which saves these tests from locking.
IMAGE = "app@sha256:" + "0" * 64


class PassingExecutor:
    """Passes every cell, and leaves a file behind as a check would."""

    engine = None

    def list_gpus(self):
        return []

    def run_jobs(self, jobs):
        for job in jobs:
            for cell in job.cells:
                if job.checks:
                    Path(f"output-of-{cell.id}").write_text("")
                yield ResultEvent(structs.replace(cell, status="passed"))


@pytest.fixture
def certify(shelf, blank_machine):
    (blank_machine / "bin/git").symlink_to(GIT)
    for name, version in (("lib", "1.0"), ("lib", "2.0"), ("extra", "1.0"), ("wheel", "1.0")):
        shelf.add(name, version)

    def certify(pattern="*", output="one", **options):
        """Returns how many cells were run, and not kept from before."""
        project = read_project(Path("envbuild.toml"), load_matrix())
        settings = CellSettings(image=None if project.build_matrix else IMAGE)
        plan = create_plan(project, settings, vendor_allowed=False, matrix=load_matrix())
        results = ResultsFolder(blank_machine / "results" / output)
        runner = PlanRunner(
            PassingExecutor(), results, RunProgress(), PlanRunOptions(**options), load_matrix()
        )
        cells = runner.run(plan, restrict_plan(plan, match_cell_ids(plan, [pattern])))
        assert {cell.status for cell in cells} == {"passed"}
        return sum(not cell.resumed for cell in cells)

    return certify


@pytest.fixture
def report(cli, blank_machine):
    return lambda: cli("report", blank_machine / "results", "--check")


@pytest.mark.parametrize("is_repository", [True, False])
@pytest.mark.parametrize("name", ["expected.log", "data/table.csv", "data/large.bin"])
def test_a_rerun_repeats_the_checks_when_a_file_has_changed(certify, name, is_repository):
    files = {"envbuild.toml": CHECKED, ".gitignore": "data/", name: "old"}
    (commit if is_repository else write_folder)(Path(), files)
    if name.endswith(".bin"):
        os.truncate(name, 2**26)
    assert [certify(), certify()] == [2, 0]
    before = os.stat(name)
    with open(name, "r+") as file:
        file.write("new")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert certify("*-t4") == 1
    assert [cell.status for cell in ResultsFolder(Path("../results/one")).read_cells()] == [
        "passed",
        "planned",
    ]


def test_the_log_of_certify_itself_is_no_change():
    program = (
        "from pathlib import Path; "
        "from envbuild.certification.run.project_changes import ProjectSnapshot; "
        "snapshot = ProjectSnapshot(Path('envbuild.toml'), Path('../results')); "
        "snapshot.start_run(); print(snapshot.folder_digest)"
    )
    digests = set()
    Path("../results").mkdir()
    for log in ("first.log", "second.log"):
        Path(log).write_text("from an earlier day")
        with subprocess.Popen(
            [TEE, "-a", log], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as tee:
            subprocess.run([sys.executable, "-c", program], stdout=tee.stdin, check=True)
            digests.add(tee.communicate()[0])
    assert len(digests) == 1


@pytest.mark.parametrize("is_repository", [True, False])
def test_shards_of_one_commit_pass_together(certify, report, is_repository, tmp_path, monkeypatch):
    files = {"envbuild.toml": CHECKED, ".gitignore": "*.cache", "test_a.py": ""}
    (commit if is_repository else write_folder)(Path(), files)
    shutil.copytree(".", tmp_path / "checkout", copy_function=shutil.copyfile)
    certify("*-t4", "one")
    certify("*-h100", "two")
    monkeypatch.chdir(tmp_path / "checkout")
    Path("machine.cache").write_text("differs")
    certify("*-h100", "three")
    assert report().code == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tests/expected.log": "new"}, "different commits"),
        ({"envbuild.toml": CHECKED.replace("true", "pytest")}, "different plans"),
    ],
)
def test_a_shard_from_another_commit_fails_the_report(certify, report, change, said):
    commit(Path(), {"envbuild.toml": CHECKED})
    certify("*-t4", "one")
    commit(Path(), change)
    certify("*-h100", "two")
    assert (report().code, said in report().err) == (1, True)
    certify("*-t4", "one")
    assert report().code == 0


def test_a_shard_with_other_code_fails_the_report_with_no_checks_too(certify, report):
    write_folder(Path(), package("app") | {"envbuild.toml": 'requires = ["-e ."]\n' + MATRIX})
    certify("lib1-*", "one")
    write_folder(Path(), {"app/__init__.py": "new = 1"})
    certify("lib2-*", "two")
    assert (report().code, "different copies of app" in report().err) == (1, True)
    certify("lib1-*", "one")
    assert report().code == 0


@pytest.mark.parametrize(("pattern", "output"), [("lib1-*", "two"), ("lib1-h100", "one")])
def test_a_result_from_another_lock_fails_the_report(certify, report, shelf, pattern, output):
    Path("envbuild.toml").write_text(MATRIX.replace("[1, 2]", "[1]"))
    certify("*-t4")
    shelf.add("lib", "1.1")
    certify(pattern, output, upgrade=True)
    reply = report()
    assert (reply.code, "come from different locks" in reply.err) == (1, True)
    assert "2 cells: lib1-h100, lib1-t4." in reply.err


def test_a_wheel_rebuilt_between_shards_fails_the_report(certify, report, shelf):
    Path("envbuild.toml").write_text('requires = ["extra"]\n' + MATRIX)
    certify("lib1-*", "one")
    shelf.add("extra", "1.0", code="rebuilt = True")
    certify("lib2-*", "two")
    assert (report().code, "different copies of extra" in report().err) == (1, True)
