"""``certify -o`` and ``repro -o`` keep what the user wrote or edited, unless --force is given."""

from pathlib import Path

import pytest

from envbuild.projects.files.reserved_names import REPORT_FILES

# The one cell is incompatible, so the run needs no engine and ends with exit code 1.
PROJECT = '[matrix]\ntorch = ["2.7.1"]\n[[targets]]\ngpu = "K80"\n'


@pytest.fixture
def certify(cli):
    Path("envbuild.toml").write_text(PROJECT)
    assert cli("certify", "-o", "out").code == 1
    return lambda *flags: cli("certify", "-o", "out", *flags)


@pytest.mark.parametrize("name", REPORT_FILES.values())
def test_an_edited_report_is_kept_until_forced(certify, name):
    report = Path("out", name)
    edited = report.read_text() + "My notes"
    report.write_text(edited)
    reply = certify()
    assert (reply.code, "was edited" in reply.err, report.read_text()) == (2, True, edited)
    assert certify("--force").code == 1
    assert "My notes" not in report.read_text()


def test_report_and_certify_replace_each_others_files_on_any_machine(cli, certify, monkeypatch):
    monkeypatch.setenv("ENVBUILD_HOME", str(Path("../another").absolute()))
    assert cli("report", "out", "--format", "junit", "-o", "out/report.html").code == 0
    assert certify().code == 1
    assert Path("out/report.html").read_text().startswith("<!DOCTYPE html>")


def test_results_without_a_manifest_are_resumed_but_a_foreign_report_stays(certify):
    Path("out/envbuild-files.json").unlink()
    assert certify().code == 1
    Path("out/envbuild-files.json").unlink()
    Path("out/summary.md").write_text("mine")
    assert (certify().code, Path("out/summary.md").read_text()) == (2, "mine")


def test_repro_takes_force(cli):
    Path("data.tar").write_text("mine")
    flags = ("repro", "numpy", "-o", "data.tar", "--engine", "docker")
    assert cli(*flags, "--", "true").code == 2
    assert "Docker does not answer" in cli(*flags, "--force", "--", "true").err
    assert Path("data.tar").read_text() == "mine"
