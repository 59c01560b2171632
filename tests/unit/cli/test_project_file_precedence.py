"""``./envbuild.toml`` is always read, and the command line goes on top of it."""

import shlex
from pathlib import Path

import pytest

from envbuild.cli.options import build_inputs
from tests.support.projects import package, write_folder

PROJECT = """
requires = ["torch==2.7.1", "Six==1.15", "tensorflow-cpu; python_version < '3'", "-e ./app"]
python = "3.12"
apt = ["ffmpeg"]

[[targets]]
gpu = "T4"
driver = "580"

[[checks]]
run = "pytest"
"""


@pytest.fixture
def wish(cli, monkeypatch):
    """Runs a command as far as putting its request together, and returns that."""
    write_folder(Path(), {"envbuild.toml": PROJECT})
    write_folder(Path("app"), package("my-app"))
    real = build_inputs.gather

    class GatheredError(BaseException):
        pass

    def stop_after(*arguments, **options):
        raise GatheredError(real(*arguments, **options))

    def wish(*words):
        with monkeypatch.context() as patch:
            patch.setattr(build_inputs, "gather", stop_after)
            with pytest.raises(GatheredError) as stopped:
                cli(*words)
        return stopped.value.args[0]

    return wish


def asked(found):
    """The requirements, with a folder as its path."""
    here = Path.cwd().as_uri()
    texts = (text.replace(here, ".").split("@")[-1].strip() for text in found.request.requirements)
    return {text for text in texts if ";" not in text}


@pytest.mark.parametrize(
    "words",
    [
        "resolve rich",
        "make rich",
        "render rich -o out",
        "make -r requirements.txt",
        "repro rich -o bug.tgz -- true",
        "repro rich --from-env python -o bug.tgz -- true",
    ],
)
def test_arguments_add_to_the_project_file(wish, words):
    Path("requirements.txt").write_text("rich")
    found = wish(*words.split())
    assert asked(found) == {"torch==2.7.1", "six==1.15", "./app#editable=1", "rich"}
    assert (found.request.python, found.request.apt) == ("3.12", ("ffmpeg",))
    assert [machine.gpu for machine in found.target.machines] == ["Tesla T4"]
    assert [check.run for check in found.project.checks] == ["pytest"]


@pytest.mark.parametrize(
    ("words", "gone", "new"),
    [
        (["SIX==1.16"], "six==1.15", "six==1.16"),
        (["-r", "requirements.txt"], "six==1.15", "six>1.15"),
        (["torch"], "torch==2.7.1", "torch"),
        (["./app"], "./app#editable=1", "./app"),
        (["my_app==2"], "./app#editable=1", "my-app==2"),
        (["-e", "fork"], "six==1.15", "./fork#editable=1"),
    ],
)
def test_an_argument_replaces_the_requirement_for_its_package(wish, words, gone, new):
    Path("requirements.txt").write_text("six>1.15\ntorch==2.0; sys_platform == 'darwin'")
    write_folder(Path("fork"), package("six"))
    expected = {"torch==2.7.1", "six==1.15", "./app#editable=1", new} - {gone}
    assert asked(wish("make", *words)) == expected


def test_a_framework_is_replaced_under_any_of_its_names_and_so_is_its_override(cli):
    text = 'requires = ["tensorflow-gpu==2.10.0"]\noverride = ["tensorflow==2.15.0"]'
    Path("envbuild.toml").write_text(text)
    stack = cli("resolve", "tensorflow==2.20.0", "--json").json["stack"]
    assert stack["frameworks"] == {"tensorflow": "2.20.0"}


def test_arguments_replace_single_values_and_targets(wish):
    found = wish("make", "rich", "--python", "3.11", "--gpu", "A100", "--apt", "git")
    assert (found.request.python, found.request.apt) == ("3.11", ("ffmpeg", "git"))
    assert [machine.compute_capability for machine in found.target.machines] == ["8.0"]


@pytest.mark.parametrize(("allowed", "python"), [(">=3.9", "3.12"), ("<3.12", "3.11")])
def test_a_files_python_replaces_the_projects_only_where_they_differ(cli, allowed, python):
    Path("envbuild.toml").write_text('python = "3.12"')
    text = f'[project]\nname = "a"\nrequires-python = "{allowed}"\ndependencies = ["torch==2.7.1"]'
    Path("pyproject.toml").write_text(text)
    assert cli("resolve", "-r", "pyproject.toml", "--json").json["stack"]["python"] == python


def test_a_lock_keeps_the_projects_targets_and_checks(wish):
    found = wish("make", "--lock", "envbuild.lock")
    assert (len(found.target.machines), len(found.project.checks)) == (1, 1)


def test_no_project_ignores_the_file(wish, cli):
    found = wish("make", "rich", "--no-project")
    assert (asked(found), found.target.machines, found.project.checks) == ({"rich"}, (), ())
    assert cli("resolve", "--no-project").code == 2
    assert cli("resolve", "--no-project", "--project", "envbuild.toml").code == 2


def suggested(text):
    """Each suggested command, as arguments of resolve."""
    lines = (line.partition("envbuild make ")[2] for line in text.splitlines())
    return [shlex.split(line, comments=True) for line in lines if line]


@pytest.mark.parametrize(
    ("settings", "flags", "keeps_project"),
    [
        ('cuda = "12.8"', [], True),
        ('cuda = "12.8"', ["--project", "other.toml"], True),
        ('as-of = "2020-01-01"', [], False),
        ('as-of = "2020-01-01"', ["torch==2.8.0", "--cuda", "12.8", "--no-project"], False),
    ],
)
def test_suggested_commands_work_in_the_projects_folder(cli, settings, flags, keeps_project):
    for name in ("envbuild.toml", "other.toml"):
        Path(name).write_text(f'requires = ["torch==2.8.0"]\n{settings}')
    reply = cli("resolve", *flags, "--gpu", "GTX 1080 Ti", "--driver", "580")
    commands = suggested(reply.out)
    assert reply.code == 1
    assert commands
    for words in commands:
        assert cli("resolve", *words).code == 0, words
        assert ("other.toml" in words) == ("other.toml" in flags)
    if keeps_project:
        assert not any("--no-project" in words for words in commands)


def test_the_command_of_a_diagnosis_is_not_changed_by_the_project_file(cli):
    log = "torch==2.8.0\nRuntimeError: CUDA error: no kernel image is available for execution"
    write_folder(Path(), {"log.txt": log + " on the device", "envbuild.toml": 'cuda = "12.8"'})
    reply = cli("diagnose", "log.txt", "--gpu", "GTX 1080 Ti", "--driver", "580", "--json")
    [words] = suggested(reply.json["command"])
    assert "--no-project" in words
    assert cli("resolve", *words).code == 0


def test_files_are_named_by_a_flag_or_in_the_project_file(wish, cli):
    write_folder(Path("sub"), {"envbuild.toml": 'include = ["a.py"]', "a.py": "", "b.py": ""})
    found = wish("make", "--project", "sub", "--include", "sub/b.py")
    assert found.request.include == (
        str(Path("sub/a.py").absolute()),
        str(Path("sub/b.py").absolute()),
    )
    for command in ("make", "certify"):
        for path, said in (("sub", "only by its own name"), ("absent.py", "does not exist")):
            reply = cli(command, "--include", path)
            assert (reply.code, said in reply.err) == (2, True)
