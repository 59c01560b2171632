"""``certify`` on one machine, with small real images."""

import os
import signal
from pathlib import Path

import pytest
from junitparser import Failure, JUnitXml

from tests.support.marks import large
from tests.support.plans import Project, eventually, statuses, with_gpus
from tests.support.user import check
from tests.support.wheels import Index

VERSIONS = ["1.0", "2.0", "3.0"]


@pytest.fixture
def project(no_gpu, docker, tmp_path_factory):
    """Its wheels are the same in each test, so the images are built once."""
    with Index(tmp_path_factory.mktemp("server")) as server:
        yield Project(docker, tmp_path_factory.mktemp("project"), server, "ebtest-cell", VERSIONS)


def images(project):
    return project.user.engine("images", "--format={{.ID}}", "envbuild").split()


@large
def test_a_killed_run_loses_no_finished_cell_and_builds_none_twice(project):
    project.write(["1.0", "2.0"], ["T4", "H100"])
    project.hold("/checked/")
    with project.start() as run:
        # The first image's check goes on, and the second's is held.
        eventually(project.server.held.is_set, run)
        [first] = project.checked()
        second = "2.0" if first == "1.0" else "1.0"
        project.server.released.set()
        project.hold(f"/checked/{second}")
        eventually(project.server.held.is_set, run)
        run.kill()
    built, kept = images(project), project.results()
    assert (kept[f"{first}-t4"]["status"], kept[f"{second}-t4"]["status"]) == ("passed", "planned")
    containers = ("ps", "--all", "--quiet", "--filter=label=io.envbuild.temporary")
    eventually(lambda: not project.user.engine(*containers))
    project.release()
    project.checked()

    cells = project.certify()
    assert set(statuses(cells).values()) == {"passed"}
    assert project.checked() == [second]
    assert cells[f"{first}-h100"] == kept[f"{first}-h100"] | {"resumed": True}
    assert "Starting the build" not in cells[f"{second}-t4"]["log"]
    assert images(project) == built


def test_a_failing_check_fails_its_cells_the_junit_file_and_the_run_and_is_all_that_repeats(
    project,
):
    (project.folder / "strict").touch()
    cells = project.certify("--jobs", "2", code=1)
    assert [name for name, cell in cells.items() if cell["status"] != "passed"] == [
        "2.0-t4",
        "2.0-h100",
    ]
    assert cells["2.0-t4"]["reason"] == "own test: exit code 1: 2.0 is <not> good enough"
    assert len({cell["certificate"]["image"]["id"] for cell in cells.values()}) == 3
    assert cells["1.0-h100"]["certificate"]["target"]["machines"][0]["gpu"] == "H100"
    assert sorted(project.checked()) == VERSIONS
    cases = [
        case
        for suite in JUnitXml.fromfile(project.folder / "envbuild-results/junit.xml")
        for case in suite
    ]
    failures = [result for case in cases for result in case.result if isinstance(result, Failure)]
    assert (len(cases), len(failures)) == (6, 2)
    assert "2.0 is <not> good enough" in failures[0].message

    project.certify(code=1)
    assert project.checked() == ["2.0"]
    (project.folder / "strict").unlink()
    assert set(statuses(project.certify("--jobs", "2")).values()) == {"passed"}
    assert sorted(project.checked()) == VERSIONS


@large
def test_three_shards_merged_equal_one_run_and_a_cell_is_rebuilt_by_its_command(project):
    def observed(cells):
        return [
            (name, cell["status"], cell["reason"], cell["stack"], cell["certificate"]["image"])
            for name, cell in cells.items()
        ]

    (project.folder / "strict").touch()
    whole = project.certify("--jobs", "2", "-o", "whole", code=1)
    for number in (1, 2, 3):
        part = project.certify("--shard", f"{number}/3", "-o", f"shards/{number}", code=None)
        assert len(part) == 2
    assert observed(project.results("shards")) == observed(whole)
    os.symlink("whole/locks", project.folder / "locks")
    rebuilt = project.user.json(*whole["3.0-t4"]["rebuild"].split()[1:-3], *project.flags)
    assert rebuilt["image"] == whole["3.0-t4"]["certificate"]["image"]


@large
def test_a_cell_that_crashes_or_cannot_be_locked_stops_no_other(project):
    project.write(["1.0", "2.0", "99"], ["T4"])
    project.hold("/checked/1.0")
    with project.start() as run:
        eventually(project.server.held.is_set, run)
        [child] = (
            pid
            for file in Path(f"/proc/{run.pid}/task").glob("*/children")
            for pid in file.read_text().split()
        )
        os.kill(int(child), signal.SIGKILL)
        said = run.communicate()[0]
    assert run.returncode == 1, said
    cells = project.results()
    assert statuses(cells) == {"1.0-t4": "error", "2.0-t4": "passed", "99-t4": "error"}
    assert "SIGKILL" in cells["1.0-t4"]["reason"]
    assert "ebtest-cell==99" in cells["99-t4"]["reason"]
    assert (
        project.user.engine("ps", "--all", "--quiet", "--filter=label=io.envbuild.temporary") == ""
    )


@large
def test_each_cell_gets_the_gpu_of_its_target_and_has_it_alone(project, tmp_path):
    project.user = with_gpus(project.user, tmp_path)
    script = "mkdir busy; nvidia-smi --query-gpu=name; sleep 1.5; rmdir busy"
    project.write(["1.0", "2.0"], ["T4", "H100"], f'run = "{script}"\nneeds-gpu = true')
    cells = project.certify("--jobs", "2")
    for version in ("1.0", "2.0"):
        ran = check(cells[f"{version}-t4"]["certificate"], "own test")
        assert ran["output"] == "Tesla T4, 535.104.05, 7.5"
        assert check(cells[f"{version}-h100"]["certificate"], "own test")["status"] == "skipped"
    assert "Waiting for its GPU" in cells["1.0-t4"]["log"] + cells["2.0-t4"]["log"]
    # A stand-in computes nothing, and so earns nothing.
    assert {cell["certificate"]["level"] for cell in cells.values()} == {"built"}


def test_one_image_is_certified_on_every_target(project, small):
    image = project.user.json("make", "--no-project", *small)["image"]
    project.write(VERSIONS, ["T4", "H100"], "run = \"python -c 'import ebtest_greeting'\"")
    cells = project.certify("--image", image["ref"])
    assert statuses(cells) == {"image-t4": "passed", "image-h100": "passed"}
    assert cells["image-h100"]["certificate"]["image"] == image
    # With its lock set aside, it has nothing to earn a level with. The check finds its Python.
    unlocked = project.certify("--image", image["ref"], "--ignore-lock", code=1)["image-t4"]
    found = [check(unlocked["certificate"], name)["status"] for name in ("lock", "own test")]
    assert found == ["skipped", "passed"]
    assert "no image absent:1" in project.user("certify", "--image", "absent:1", code=2).stderr


@large
def test_finished_images_go_when_the_disk_is_low_but_not_those_that_make_gave(project, small):
    made = project.user.json("make", *small, "--no-project")["image"]["ref"]
    for version in ("4.0", "5.0"):
        project.server.add("ebtest-cell", version)
    project.write(["4.0", "5.0"], ["T4"])
    cells = project.certify("--min-free", "1000TB", "--jobs", "2")
    refs = [cell["certificate"]["image"]["ref"] for cell in cells.values()]
    assert sorted(bool(project.user.engine("images", "--quiet", ref)) for ref in refs) == [
        False,
        True,
    ]
    assert project.user.engine("images", "--quiet", made)
