from pathlib import Path

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.projects.pyproject.reader import read_pyproject_dependencies
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError

STANDARD = """\
[project]
name = "My_Paper"
requires-python = ">=3.9"
dependencies = ["torch>=2"]
optional-dependencies = { train = ["wandb"], all = ["my-paper[train,all]"], docs = ["sphinx"] }
[dependency-groups]
test = ["pytest"]
dev = ["ruff", { include-group = "test" }]
[tool.uv]
constraint-dependencies = ["numpy<2"]
override-dependencies = ["pillow==10.0"]
sources.torch = { index = "theirs" }
"""
POETRY = """\
[tool.poetry.dependencies]
python = "^3.9"
torch = "^2.1"
tiny = "^0.0.3"
numpy = "~1.26.1"
rich = "*"
six = "1.16.0"
scipy = [{ version = ">= 1.7, <1.12", python = "<3.12" }]
wandb = { version = "^0.16", optional = true, extras = ["media"] }
[tool.poetry.extras]
log = ["wandb"]
[tool.poetry.group.dev.dependencies]
pytest = "^7 || ^8"
"""


def read(text, extras=""):
    Path("pyproject.toml").write_text(text)
    return read_requirements_files([Path(f"pyproject.toml{extras}")], matrix=load_shipped_matrix())


def test_extras_and_groups_go_in_when_named_and_may_include_each_other():
    assert read(STANDARD).requirements == ["torch>=2"]
    found = read(STANDARD, "[All, dev]")
    assert found.requirements == ["torch>=2", "wandb", "ruff", "pytest"]
    assert found.requires_python == [">=3.9"]
    assert (found.constraints, found.overrides) == (["numpy<2"], ["pillow==10.0"])
    assert [note.rpartition(": ")[2] for note in found.notes] == ["docs.", "torch."]


def test_poetrys_table():
    found = read(POETRY, "[log,dev]")
    assert found.requirements == [
        *("torch<3,>=2.1", "tiny<0.0.4,>=0.0.3", "numpy<1.27,>=1.26.1", "rich", "six==1.16.0"),
        'scipy<1.12,>=1.7; python_version < "3.12"',
        *("wandb[media]<0.17,>=0.16", "pytest<9,>=7"),
    ]
    assert found.requires_python == ["<4,>=3.9"]
    assert found.notes == []


@pytest.mark.parametrize(
    "start",
    ["[project]\ndependencies = ['a[x]', 'b']\n[tool.uv.sources]", "[tool.poetry.dependencies]"],
)
def test_a_package_from_git_or_a_folder_never_comes_from_the_index(start):
    sources = (
        "a = { git = 'https://g.example/a', tag = 'v1', subdirectory = 'lib', extras = ['x'] }\n"
        "b = { path = 'third/b', editable = true }"
    )
    assert read_pyproject_dependencies(
        f"{start}\n{sources}", [], Path(), load_shipped_matrix()
    ).lines == [
        *(
            "a[x] @ git+https://g.example/a@v1#subdirectory=lib",
            f"b @ {Path.cwd().as_uri()}/third/b#editable=1",
        )
    ]


def test_dynamic_dependencies_are_read_from_their_files():
    Path("base.txt").write_text("rich")
    Path("gpu list.txt").write_text("cupy")
    text = (
        "[project]\ndynamic = ['dependencies']\n[tool.setuptools.dynamic]\n"
        "dependencies.file = 'base.txt'\noptional-dependencies.gpu.file = ['gpu list.txt']"
    )
    assert read(text, "[gpu]").requirements == ["rich", "cupy"]


@pytest.mark.parametrize(
    ("text", "extras", "said"),
    [
        (STANDARD, "[trian]", "no extra or group 'trian'"),
        ("[tool.black]", "", "lists no dependencies"),
        ("[project]\ndynamic = ['dependencies']", "", "lists no dependencies"),
        ("requires = ['torch']", "", "own project file"),
        ("[project]\ndependencies = [1]", "", "must be a list"),
        ("project = 1", "", "must be a table"),
        ("[project", "", "not valid TOML"),
        ("[tool.poetry.dependencies]\na = 'latest'", "", "cannot be read"),
        ("[tool.poetry.dependencies]\na = { pth = 'a' }", "", "unknown key 'pth'"),
        (
            POETRY + "[[tool.poetry.source]]\nurl = 'u'\npriority = 'explict'",
            "",
            "not the priority",
        ),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused(text, extras, said):
    with pytest.raises(BadInputError, match=f"pyproject.toml.*{said}"):
        read(text, extras)
