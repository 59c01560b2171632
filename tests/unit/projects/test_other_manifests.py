"""``Pipfile``, ``setup.py``, ``setup.cfg`` and ``.python-version``."""

from pathlib import Path

import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.model.direct_requirement import UNNAMED_PREFIX
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError
from tests.support.lock_tools import pyproject
from tests.support.projects import script, write_folder

PIPFILE = """
[[source]]
name = "main"
url = "https://${LOGIN}@a.example/simple"
[[source]]
name = "private"
url = "https://b.example/simple"
[[source]]
name = "cuda"
url = "https://c.example/whl/cu117"
[packages]
ase = "3.20"
Tqdm = "*"
torch = {version = "==1.13.1", index = "cuda"}
secret = {version = ">=1", extras = ["x"], index = "private", os_name = "== 'posix'"}
tool = {git = "https://d.example/tool.git", ref = "v1", subdirectory = "src"}
app = {path = ".", editable = true}
[dev-packages]
pytest = "*"
[requires]
python_version = 3.10
[scripts]
train = "python train.py"
"""
SETUP_CFG = """
[options]
python_requires = >=3.9  # for zoneinfo
install_requires = file: base.txt
[options.extras_require]
train = tqdm
"""


def read(name, files):
    write_folder(Path.cwd(), files)
    return read_requirements_files([Path(name)], matrix=load_matrix())


def test_a_pipfile_gives_its_packages_indexes_and_python(monkeypatch):
    monkeypatch.setenv("LOGIN", "me")
    found = read("Pipfile", {"Pipfile": PIPFILE})
    assert found.requirements == [
        "ase==3.20",
        "tqdm",
        "torch==1.13.1",
        'secret[x]>=1; os_name == "posix"',
        "tool @ git+https://d.example/tool.git@v1#subdirectory=src",
        f"app @ {Path.cwd().as_uri()}#editable=1",
    ]
    assert [(index.url, index.priority, index.package) for index in found.indexes] == [
        ("https://me@a.example/simple", "default", None),
        ("https://b.example/simple", "explicit", "secret"),
    ]
    assert found.requires_python == ["==3.10.*"]
    assert "pytest" in read("Pipfile[dev]", {}).requirements


def test_an_old_pipfile_has_hashes_for_names_and_urls_for_frameworks():
    wheel = "https://a.example/whl/cu111/torch-1.9.0%2Bcu111-cp37-cp37m-linux_x86_64.whl"
    text = (
        f'[packages]\n"9f3a1b2" = {{file = "{wheel}"}}\ne1839a8 = {{path = ".", editable = "true"}}'
    )
    torch, project = read("Pipfile", {"Pipfile": text}).requirements
    assert torch == "torch==1.9.0+cu111"
    assert project.startswith(UNNAMED_PREFIX)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('a = {gti = "https://a.example"}', "unknown field `gti`"),
        ('a = {index = "missing"}', "index 'missing', which is not defined"),
        ('a = "newest"', "'newest', is invalid"),
    ],
)
def test_a_bad_entry_of_a_pipfile_is_named(line, said):
    with pytest.raises(BadInputError, match=f"^Pipfile: .*{said}"):
        read("Pipfile", {"Pipfile": f"[packages]\n{line}"})


@pytest.mark.parametrize("name", ["setup.py", "setup.cfg", "pyproject.toml"])
def test_setup_files_are_read_and_never_run(name):
    files = {"pyproject.toml": "[tool.ruff]", "base.txt": "numpy<2"}
    marks = "open('ran', 'w')"
    if name == "setup.cfg":
        files |= {"setup.cfg": SETUP_CFG, "setup.py": script("app", before=marks)}
    else:
        details = {"install_requires": ["numpy<2"], "extras_require": {"train": ["tqdm"]}}
        files["setup.py"] = script("app", before=marks, python_requires=">=3.9", **details)
    found = read(name, files)
    assert (found.requirements, found.requires_python) == (["numpy<2"], [">=3.9"])
    assert read(f"{name}[train]", {}).requirements == ["numpy<2", "tqdm"]
    assert not Path("ran").exists()


def test_dependencies_that_only_running_the_script_would_give_are_refused():
    text = "from setuptools import setup\nsetup(name='app', install_requires=compute())"
    with pytest.raises(BadInputError, match="computes its dependencies"):
        read("setup.py", {"setup.py": text})
    found = read("setup.py", {"setup.py": text.replace("compute()", "['six'] + compute()")})
    assert found.requirements == ["six"]
    assert "computes some of its dependencies" in found.notes[0]


def test_a_damaged_setup_cfg_is_refused():
    with pytest.raises(BadInputError, match=r"^setup\.cfg: It is not valid: .*line 3"):
        read("setup.cfg", {"setup.cfg": "[options]\ninstall_requires = six\nnumpy\n"})


@pytest.mark.parametrize(
    ("text", "expected", "said"),
    [
        ("3.10", ">=3.9,==3.10.*", ""),
        ("# pyenv\n\n3.11.4\r\n3.9.1\n", ">=3.9,==3.11.*", ""),
        ("cpython-3.12.1-macos-aarch64-none", ">=3.9,==3.12.*", ""),
        ("3.10.4/envs/app", ">=3.9,==3.10.*", ""),
        (">=3.11", ">=3.9,>=3.11", ""),
        ("3.8", ">=3.9", "not used, because the project needs Python >=3.9"),
        ("3.99", ">=3.9", "envbuild has no such Python"),
        ("my-env", ">=3.9", "'my-env' names no version of CPython"),
        ("pypy3.10", ">=3.9", "names no version of CPython"),
    ],
)
def test_python_version_chooses_among_the_projects_pythons(text, expected, said):
    files = {"pyproject.toml": pyproject("a", python=">=3.9"), ".python-version": text}
    found = read("pyproject.toml", files)
    assert found.choose_python_range(load_matrix()) == expected
    assert said in " ".join(found.notes)
    assert bool(found.notes) == bool(said)
