import os
import subprocess
import sys
from pathlib import Path

import pytest

from envbuild.certification.reports.formats import render_report
from envbuild.projects.files.reserved_names import PLAN_FILE
from tests.support.cells import cell, one_of_each, write_results


@pytest.mark.parametrize("name", ["html", "junit", "markdown"])
def test_three_shards_give_the_report_of_one_run(cli, name):
    cells = one_of_each()
    shards = [write_results(f"artifacts/{i}/results", cells, cells[i::3]) for i in (2, 0, 1)]
    whole = cli("report", write_results("whole", cells), "--format", name)
    assert whole[:2] == (0, render_report(name, cells))
    assert cli("report", *shards, "--format", name) == whole
    assert cli("report", "artifacts", "--format", name, "-o", "-") == whole


@pytest.mark.parametrize(
    ("file", "more", "start"),
    [
        ("new/folder/r.HTML", [], "<!DOCTYPE html>"),
        ("r.xml", [], "<?xml"),
        ("r", [], "## envbuild"),
        ("r.html", ["--format", "junit"], "<?xml"),
    ],
)
def test_the_format_follows_the_suffix(cli, file, more, start):
    reply = cli("report", write_results("a", [cell("failed")]), "-o", file, *more)
    assert reply == (0, "", "1 failed.\n")
    assert Path(file).read_text().startswith(start)


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        ([cell(), cell("incompatible", "jax")], 0),
        ([cell(), cell("incompatible", "jax", required=True)], 1),
        ([cell(), cell("failed", "jax")], 1),
        ([cell(), cell("error", "jax")], 1),
        ([cell(), cell("planned", "jax")], 1),
        ([cell("incompatible")], 1),
    ],
)
def test_check_writes_the_report_and_then_judges(cli, cells, code):
    assert cli("report", write_results("a", cells), "--check", "-o", "r.md").code == code
    assert Path("r.md").exists()


def test_json_with_a_baseline_that_lies_among_the_results(cli):
    write_results("all/now", [cell("failed"), cell(row="jax")])
    write_results("all/before", [cell(), cell("failed", "jax"), cell(row="cupy")])
    found = cli("report", "all", "--baseline", "all/before", "--json").json
    assert [one["status"] for one in found["cells"]] == ["failed", "passed"]
    assert (found["newly_broken"], found["fixed"]) == ([cell().id], ["jax-tesla-t4"])
    assert (found["dropped"], found["verdict"]) == (["cupy-tesla-t4"], "failed")
    assert "newly broken" in found["text"]
    saved = cli("report", "all/now", "--baseline", "all/now", "-o", "r.xml", "--json").json
    assert (saved["format"], saved["file"], saved["text"]) == ("junit", "r.xml", None)


def test_different_plans_are_noted(cli):
    folders = [write_results(name, [cell(question=name)]) for name in "ab"]
    assert f"may disagree about 1 cell: {cell().id}" in cli("report", *folders).err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["good", "absent"], "Cannot read absent"),
        (["good", "empty"], "no results in empty"),
        ([f"good/{PLAN_FILE}"], "Not a directory"),
        (["damaged"], f"damaged/cells/{cell().id}.json is not a valid result"),
        (["good", "--baseline", "absent"], "Cannot read absent"),
        (["good", "--format", "pdf"], "junit"),
        (["good", "-o", "empty"], "Cannot write empty: it is a folder"),
        (["good", "-o", f"good/{PLAN_FILE}/r.md"], "Not a directory"),
    ],
)
def test_bad_input_is_named(cli, arguments, said):
    write_results("good", [cell()])
    (write_results("damaged", [cell()]) / f"cells/{cell().id}.json").write_text("{")
    Path("empty").mkdir()
    reply = cli("report", *arguments, "--json")
    assert reply.code == 2
    assert said in reply.json["error"]["message"]


def test_a_link_and_a_pipe_are_written_through_and_a_file_keeps_its_mode(cli):
    folder = write_results("a", [cell()])
    Path("link").symlink_to("linked")
    Path("private").touch(0o600)
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        for name in ("link", "pipe", "private"):
            cli("report", folder, "-o", name)
        assert pipe.read() == Path("linked").read_text() == render_report("markdown", [cell()])
    assert Path("private").stat().st_mode & 0o777 == 0o600


def test_standard_output_is_utf_8_in_any_locale():
    command = [sys.executable, "-m", "envbuild", "report", write_results("a", [cell()])]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert "● cpu" in result.stdout.decode()
