"""A command replaces only what envbuild wrote and nobody has edited, unless --force is given."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import envbuild
from tests.support.cells import cell, write_results


def snapshot(folder="."):
    return {
        str(path): (path.lstat().st_mode, path.read_bytes() if path.is_file() else None)
        for path in Path(folder).rglob("*")
    }


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.fixture
def render(cli, shelf):
    shelf.add("app", "1.0")
    return lambda *arguments: cli("render", "--python", "3.12", *arguments)


@pytest.mark.parametrize(
    "name",
    ["layers/encoder/weights.json", "workloads/runner.py", "installers/setup.sh", "Dockerfile"],
)
def test_render_beside_a_lock_keeps_the_users_files(cli, sample_lock, name):
    Path("envbuild.lock").write_bytes(sample_lock.dumps())
    write(name, "# Written by envbuild, and then by me")
    before = snapshot()
    reply = cli("render", "--lock", "envbuild.lock", "-o", ".")
    assert (reply.code, name.split("/")[0] in reply.err, "--force" in reply.err) == (2, True, True)
    assert snapshot() == before


def test_the_users_lock_is_rendered_in_place_and_stays_theirs(cli, render):
    render("-o", "../first")
    shutil.copy("../first/envbuild.lock", ".")
    assert cli("render", "--lock", "envbuild.lock", "-o", ".").code == 0
    assert render("-o", ".").code == 0
    before = snapshot()
    assert render("app", "-o", ".").code == 2
    assert snapshot() == before


@pytest.mark.parametrize(
    "name", ["Dockerfile", "envbuild.lock", "workloads/cuda.py", "layers/packages/requirements.txt"]
)
def test_an_edit_to_a_rendered_file_is_kept_until_forced(render, name):
    render("app", "-o", "out")
    with Path("out", name).open("a") as file:
        file.write("# my edit\n")
    before = snapshot()
    # The package does not exist, so the folder was checked before any locking.
    reply = render("absent", "-o", "out")
    assert (reply.code, f"out/{name} was edited" in reply.err) == (2, True)
    assert snapshot() == before
    assert render("app", "-o", "out", "--force").code == 0
    assert "# my edit" not in Path("out", name).read_text()


def test_a_context_is_updated_on_another_machine_and_added_files_stay(render, monkeypatch):
    render("app", "-o", "out")
    write("out/layers/mine/weights.json")
    monkeypatch.setenv("ENVBUILD_HOME", os.path.abspath("../another"))
    assert render("-o", Path("out").rename("moved")).code == 0
    assert not Path("moved/layers/packages").exists()
    assert Path("moved/layers/mine/weights.json").read_text() == "mine"


def test_force_replaces_only_the_files_of_the_context(render):
    write("layers/encoder/weights.json")
    write("workloads/runner.py")
    write("builders/mine.py")
    assert render("-o", ".", "--force").code == 0
    assert Path("layers/encoder/weights.json").read_text() == "mine"
    assert Path("workloads/runner.py").read_text() != "mine"
    assert render("app", "-o", ".").code == 0


@pytest.mark.parametrize("name", ["Dockerfile", "envbuild.lock", "workloads", "layers/packages"])
def test_render_never_writes_through_a_link(render, name):
    render("app", "-o", "out")
    Path("elsewhere").mkdir()
    Path("out", name).symlink_to(Path("out", name).rename("elsewhere/moved").absolute())
    before = snapshot("elsewhere")
    assert render("-o", "out").code == 2
    assert render("-o", "out", "--force").code == 0
    assert snapshot("elsewhere") == before


def test_a_manifest_cannot_name_files_outside_the_context(render):
    render("-o", "out")
    write("notes.txt")
    write("out/train.py")
    manifest = json.loads(Path("out/envbuild-files.json").read_text())
    names = ("layers/../../notes.txt", os.path.abspath("notes.txt"), "train.py")
    manifest["files"] |= dict.fromkeys(names, ())
    write("out/envbuild-files.json", json.dumps(manifest))
    assert render("-o", "out", "--force").code == 0
    assert Path("notes.txt").read_text() == Path("out/train.py").read_text() == "mine"


def test_a_manifest_in_format_1_is_read(render, request):
    write("out/Dockerfile", "FROM scratch\n")
    shutil.copy(request.config.rootpath / "tests/samples/files-1.json", "out/envbuild-files.json")
    assert render("-o", "out").code == 0


def test_write_context_follows_the_same_rule(sample_lock, tmp_path):
    context = envbuild.render(sample_lock)
    envbuild.write_context(context, tmp_path)
    with (tmp_path / "Dockerfile").open("a") as file:
        file.write("RUN true\n")
    with pytest.raises(envbuild.BadInputError, match="was edited"):
        envbuild.write_context(context, tmp_path)
    envbuild.write_context(context, tmp_path, force=True)
    assert (tmp_path / "Dockerfile").read_bytes() == context.files["Dockerfile"]


@pytest.mark.parametrize("name", ["README.md", "link.md"])
def test_a_report_replaces_only_an_unedited_report(cli, name):
    passed, failed = write_results("a", [cell()]), write_results("b", [cell("failed")])
    write("README.md")
    Path("link.md").symlink_to("README.md")
    assert cli("report", passed, "-o", name).code == 2
    assert Path("README.md").read_text() == "mine"
    assert cli("report", passed, "-o", name, "--force").code == 0
    assert cli("report", failed, "-o", name).code == 0
    edited = Path("README.md").read_text().replace("failed", "FAILED")
    write("README.md", edited)
    assert cli("report", passed, "-o", name).code == 2
    assert (Path("README.md").read_text(), Path("link.md").is_symlink()) == (edited, True)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_a_report_to_standard_output_is_appended_to_a_log(name):
    write("log", "earlier\n")
    command = [sys.executable, "-m", "envbuild", "report", write_results("a", [cell()]), "-o", name]
    with open("log", "a") as log:
        subprocess.run(command, stdout=log, check=True)
    assert Path("log").read_text().startswith("earlier\n## envbuild")


@pytest.mark.parametrize(
    "flags",
    [
        ("-o", "data.tar"),
        ("-o", "link.sif"),
        ("-o", "package.json"),
        ("-o", "new.tar", "--sbom", "package.json"),
    ],
)
def test_export_refuses_a_file_of_the_users_before_it_looks_for_the_image(cli, flags):
    write("data.tar")
    write("package.json")
    Path("link.sif").symlink_to("data.tar")
    reply = cli("export", "app", *flags)
    assert (reply.code, "envbuild did not write it" in reply.err) == (2, True)
    assert "There is no image app" in cli("export", "app", *flags, "--force").err
