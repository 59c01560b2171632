"""An ignored module stays out of images and bundles, is missed by name, and goes in when named."""

import json
import tarfile
from dataclasses import replace

import pytest

from tests.support.bundles import members_of
from tests.support.marks import large
from tests.support.projects import package, write_folder
from tests.support.user import check

NAMED = "ebtest_ignoring/generated.py"


@pytest.fixture
def author(docker, tmp_path):
    files = package("ebtest-ignoring", code="from ebtest_ignoring import generated") | {
        "envbuild.toml": 'requires = ["."]\npython = "3.12"',
        ".gitignore": "generated.py\nlocal_settings.py\n",
        ".dockerignore": "**/notes.py\n",
        NAMED: "",
        "ebtest_ignoring/local_settings.py": "",
        "ebtest_ignoring/notes.py": "",
    }
    return replace(docker, folder=write_folder(tmp_path / "app", files))


def test_a_rendered_context_has_large_files_and_of_the_ignored_only_the_named(author, tmp_path):
    write_folder(author.folder, {"ebtest_ignoring/weights.bin": "x" * 6_000_000})
    rendering = author("render", "-e", ".", "-o", tmp_path / "context", "--include", NAMED)
    assert "git ignores it: ebtest_ignoring/local_settings.py" in rendering.stderr
    [copy] = (tmp_path / "context").rglob("ebtest_ignoring-1.0.tar")
    with tarfile.open(copy) as archive:
        modules = [name for name in archive.getnames() if "/ebtest_ignoring/" in name]
    kept = ["__init__.py", "generated.py", "weights.bin"]
    assert modules == [f"source/ebtest_ignoring/{name}" for name in kept]


@large
def test_an_import_check_says_how_to_include_the_module(author):
    failure = check(author.json("make", code=1), "import ebtest-ignoring")
    assert f"--include {NAMED}" in failure["advice"][0]
    [cell] = author.json("certify", "-o", "../results", code=1)["cells"]
    assert f"--include {NAMED}" in cell["reason"]
    assert author.json("make", "--include", NAMED)["status"] == "passed"
    author("certify", "-o", "../results", "--include", NAMED)


@large
def test_a_failed_build_says_how_to_include_the_module(author):
    write_folder(author.folder, package("ebtest-ignoring", before=f"open({NAMED!r})"))
    assert f"--include {NAMED}" in author("make", code=1).stderr


def test_repro_and_replay_say_how_to_include_the_module(docker, small, tmp_path):
    script = "import os\nprint(os.path.getsize('weights.bin'))\nimport helper"
    files = {
        "bug.py": script,
        "helper.py": "",
        ".gitignore": "helper.py",
        "weights.bin": "\0" * 2**21,
    }
    user = replace(docker, folder=write_folder(tmp_path, files))
    flags = (*small, "--include", ".", "-o", "bug.tar", "--json")
    packed = json.loads(user("repro", *flags, "--", "python", "bug.py").stdout)
    assert "add --include helper.py" in packed["warnings"][-1]
    assert "files/helper.py" not in members_of(tmp_path / "bug.tar")
    replayed = user.json("replay", "bug.tar", "--extra-index-url", small[3])
    assert replayed["output"].startswith(f"{2**21}\n")
    assert any("--include helper.py" in warning for warning in replayed["warnings"])


def test_repro_does_not_enclose_a_package_that_holds_the_users_secret(author):
    write_folder(author.folder, {"settings.yaml": "login: correct-horse-battery"})
    sender = author.with_env(SERVICE_TOKEN="correct-horse-battery")
    said = sender("repro", "-o", "bug.tar", "--", "true", code=2).stderr
    assert "'settings.yaml' in ebtest-ignoring holds a secret" in said
    assert "horse" not in said
