import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.projects.conda.pixi_manifest import read_pixi_pyproject, read_pixi_toml
from envbuild.projects.file_format import DependencyFile
from envbuild.util.errors import BadInputError

WORKSPACE = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64", "win-64"]\n'
FEATURES = """
[dependencies]
python = "3.11.*"
numpy = "<2"
[target.win-64.dependencies]
pywin32 = "*"
[target.unix.dependencies]
numpy = "1.26.*"
[feature.gpu]
channels = ["lab", { channel = "last", priority = -1 }]
system-requirements = { cuda = "12.4" }
[feature.gpu.dependencies]
pytorch = { version = ">=2", build = "cuda*", channel = "lab" }
[feature.lint.dependencies]
ruff = "*"
[environments]
gpu = ["gpu"]
lint = { features = ["lint"], no-default-feature = true }
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *environments):
        file = DependencyFile(tmp_path / "pixi.toml", WORKSPACE + text, environments, load_matrix())
        return read_pixi_toml(file)

    return read


def test_the_default_environment_has_linuxs_targets_and_names_the_others(read):
    declared = read(FEATURES)
    assert declared.conda == ["python 3.11.*", "numpy 1.26.*"]
    assert (declared.channels, declared.conda_pins) == (["conda-forge"], [])
    assert "-r 'pixi.toml[gpu]': gpu, lint" in declared.notes[0]


def test_an_environment_adds_its_features(read):
    declared = read(FEATURES, "gpu")
    assert declared.conda[0] == 'lab::pytorch[version=">=2",build="cuda*"]'
    assert declared.conda[1:] == ["python 3.11.*", "numpy 1.26.*"]
    assert declared.channels == ["lab", "conda-forge", "last"]
    assert declared.conda_pins == ["cuda-version <13"]
    assert read(FEATURES, "lint").conda == ["ruff"]


def test_all_the_specs_of_a_package_hold(read):
    declared = read("""
        [system-requirements]
        cuda = "12"
        [dependencies]
        cuda-version = "12.4.*"
        sox = "<2"
        tool = ">=1"
        [constraints]
        sox = ">=1"
        zlib = "<2"
        [feature.lab]
        dependencies = { tool = { version = "<3", channel = "lab" } }
        constraints = { zlib = ">=1" }
        [environments]
        default = ["lab"]
    """)
    assert declared.conda == ["lab::tool >=1,<3", "cuda-version 12.4.*", "sox >=1,<2"]
    assert declared.conda_pins == ["zlib <2,>=1"]


def test_python_packages_keep_their_sources(read, tmp_path):
    declared = read("""
        [pypi-dependencies]
        a = "*"
        b = { version = ">=2", extras = ["x"], index = "https://lab.example/simple" }
        c = { path = "c", editable = true }
        d = { git = "https://lab.example/d.git", tag = "v1", subdirectory = "python" }
        [pypi-options]
        no-binary = ["a"]
        dependency-overrides = { numpy = "<2" }
    """)
    assert declared.lines == [
        "a",
        "b[x]>=2",
        f"-e c @ {tmp_path.as_uri()}/c",
        "d @ git+https://lab.example/d.git@v1#subdirectory=python",
    ]
    assert [(index.package, index.priority) for index in declared.indexes] == [("b", "explicit")]
    assert (declared.no_binary, declared.overrides) == (["a"], ["numpy<2"])


def test_variables_are_expanded_for_the_image_or_left_out_by_name(read):
    declared = read("""
        [activation]
        scripts = ["setup.sh"]
        [activation.env]
        DATA = "${PIXI_PROJECT_ROOT}/data"
        LD_LIBRARY_PATH = "$CONDA_PREFIX/lib:$DATA:$LD_LIBRARY_PATH"
        JOBS = "$(nproc)"
    """)
    assert declared.variables == [
        ("DATA", "/work/data"),
        ("LD_LIBRARY_PATH", "/opt/env/lib:/work/data"),
    ]
    assert [item for _, item in declared.changed] == ["setup.sh", "JOBS"]


@pytest.mark.parametrize(
    ("text", "environments", "message"),
    [
        (FEATURES, ["cuda"], "no environment 'cuda'"),
        (FEATURES, ["gpu", "lint"], "one environment"),
        ('[environments]\ndefault = ["gone"]', [], "no feature 'gone'"),
        ('[dependencies]\nmine = { path = "." }', [], "builds the conda package 'mine'"),
        ('[dependencies]\na = { verison = "1" }', [], "the key 'verison'"),
        ("[dependencies]\na = [1]", [], "not a line of text"),
        ('[pypi-dependencies]\na = "*\\n--index-url x"', [], "not a line of text"),
    ],
)
def test_what_cannot_be_read_is_refused(read, text, environments, message):
    with pytest.raises(BadInputError, match=message):
        read(text, *environments)


def test_a_pyprojects_groups_are_features(tmp_path):
    project = """
        [project]
        name = "mine"
        requires-python = ">= 3.11"
        dependencies = ["six"]
        [dependency-groups]
        test = ["pytest"]
    """
    pixi = """
        [tool.pixi.workspace]
        channels = ["conda-forge"]
        [tool.pixi.dependencies]
        python-dateutil = "*"
        [tool.pixi.environments]
        ci = ["test"]
    """
    file = DependencyFile(tmp_path / "pyproject.toml", project + pixi, ("ci",), load_matrix())
    declared = read_pixi_pyproject(file)
    assert declared.lines == ["six", "pytest"]
    assert declared.conda == ["python-dateutil", "python >=3.11"]
    assert read_pixi_pyproject(file._replace(extras=())).lines == ["six"]
    assert read_pixi_pyproject(file._replace(text=project)) is None
