"""What counts as a change to the project's folder."""

import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from envbuild.certification.run.project_changes import ProjectSnapshot
from envbuild.projects.files import file_selection
from envbuild.util.errors import BadInputError
from tests.support.daemons import need

GIT = shutil.which("git")


def write(name, text="x"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def run(*written, killed=False):
    """The digest at the start of a run whose checks write these files."""
    write("results/envbuild-plan.json")
    snapshot = ProjectSnapshot(Path("envbuild.toml"), Path("results"))
    snapshot.start_run()
    for name in written:
        write(name)
    snapshot.record_heartbeat()
    if not killed:
        snapshot.finish_run()
    return snapshot.folder_digest


@pytest.mark.parametrize(
    "name",
    ["run.log", "tests/test_a.py", "data/new.txt", "results/test_b.sh", os.fsdecode(b"caf\xe9")],
)
def test_an_edit_or_a_new_file_is_a_change(name):
    write("tests/test_a.py", "before")
    before = run()
    write(name)
    assert ProjectSnapshot(Path("envbuild.toml"), Path("results")).changed_file == name
    assert run() != before
    assert run() == run()


@pytest.mark.parametrize(
    "name",
    ["envbuild.toml", "a/__pycache__/a.pyc", ".venv/pyvenv.cfg", "results/cells/x"],
)
def test_the_plan_environments_and_results_are_none(name):
    write("a/a.py")
    before = run()
    write(name)
    write("a/a.py")
    assert run() == before


@pytest.mark.parametrize("killed", [False, True])
def test_a_checks_output_is_none_until_something_else_touches_it(killed):
    before = run("coverage.xml", killed=killed)
    assert run("coverage.xml") == run() == before
    write("coverage.xml", "edited")
    assert run() != before


def test_a_test_added_during_a_run_is_a_change():
    assert run("test_new.py") != run()


def test_a_link_counts_as_the_file_that_it_leads_to():
    write("../outside")
    os.symlink("../outside", "link")
    before = run()
    write("../outside", "edited")
    assert run() != before


def test_what_git_ignores_is_a_change_but_is_not_sent(monkeypatch):
    need(GIT, "git")
    monkeypatch.setenv("PATH", os.path.dirname(GIT))
    subprocess.run([GIT, "init", "-q"], check=True)
    write(".gitignore", "data/\n*.secret\n*.so")
    write("bin/run.sh")
    os.chmod("bin/run.sh", 0o755)
    before = run()
    write("data/large")
    write("bin/key.secret")
    assert run() != before
    with tarfile.open(
        fileobj=io.BytesIO(file_selection.pack_project_files(Path(), "work"))
    ) as archive:
        assert archive.getnames() == [
            "work",
            "work/.gitignore",
            "work/bin",
            "work/bin/run.sh",
            "work/results",
        ]
        assert archive.getmember("work/bin/run.sh").mode == 0o755


def test_a_folder_too_large_to_send_is_refused():
    with open("sparse", "wb") as file:
        file.truncate(file_selection.MAX_ARCHIVE_SIZE + 1)
    with pytest.raises(BadInputError, match="over the limit of 256 MB"):
        file_selection.pack_project_files(Path(), "work")
