from pathlib import Path

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.request import Request
from envbuild.model.target import Machine
from envbuild.projects.project_file import Project, ProjectCheck, read_project
from envbuild.util.errors import BadInputError

SAMPLES = Path(__file__).parents[2] / "samples"


def read(text, name="envbuild.toml"):
    Path(name).write_text(text)
    return read_project(Path(name), load_shipped_matrix())


def test_the_stored_sample_of_format_1():
    assert read_project(SAMPLES / "envbuild-1.toml", load_shipped_matrix()) == Project(
        Request(
            requirements=("torch<2.8,>=2.5", "transformers"),
            python="3.12",
            cuda="12",
            cudnn="9",
            apt=("ffmpeg", "libgl1"),
            base="registry.example/team/base:1.2",
        ),
        (Machine("Tesla T4", "7.5", "535.104.05"), Machine("GeForce GTX 1080 Ti", "6.1")),
        (ProjectCheck("unit tests", "pytest -q tests/gpu", needs_gpu=True),),
        frozenset([Machine("Tesla T4", "7.5", "535.104.05")]),
        {
            "torch": ["2.6", "2.7.1"],
            "python": ["3.11", "3.12"],
            "exclude": [{"torch": "2.6", "python": "3.11"}],
        },
        SAMPLES / "envbuild-1.toml",
    )


def test_loose_spellings_keep_their_meaning():
    project = read('Requires = "torch"\npython = 3.10\n[targets]\ngpu = 8.6\ndriver = 536.40\n')
    assert project.request == Request(("torch",), python="3.10")
    assert project.machines == (Machine("sm_86", "8.6", "536.40"),)


def test_how_sources_are_built():
    text = 'devel = true\nbuild-env = ["MAX_JOBS=2"]\nBuild_Network = "Flash_Attn"\n'
    assert read(text).request == Request(
        devel=True, build_env=(("MAX_JOBS", "2"),), build_network=("flash-attn",)
    )
    with pytest.raises(BadInputError, match="build-env: "):
        read('build-env = ["no value"]')


def test_a_wheels_path_starts_at_the_project_file():
    Path("app").mkdir()
    project = read('requires = ["dist/a-1-py3-none-any.whl"]', "app/envbuild.toml")
    wheel = Path.cwd() / "app/dist/a-1-py3-none-any.whl"
    assert project.request.requirements == (f"a @ {wheel.as_uri()}",)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('require = ["torch"]', "Did you mean requires?"),
        ('gpu = "T4"', "belongs in a table that starts with [[targets]]"),
        ('[[targets]]\ngpu = "T4"\npython = "3.12"', "belongs at the top"),
        ('[matrix]\nrequires = ["torch"]', "belongs at the top"),
        ('[[targets]]\ngpus = "T4"', "Did you mean gpu?"),
        ("[[targets]]\nrequired = true", "needs a gpu or a driver"),
        ('[[targets]]\ngpu = "T4"\nrequired = "no"', "true or false"),
        ('[[targets]]\ngpu = "T44"', "Unknown GPU"),
        ("[[targets]]\ndriver = 535.104.05", "line 2"),
        ('[[checks]]\nname = "tests"', "needs a command"),
        ('[[checks]]\nrun = "a"\ntimeout = 5', "Did you mean time-limit?"),
        ('[[checks]]\nrun = "a"\n[[checks]]\nrun = "b"\ntime-limit = 0', "number 2: time-limit"),
        ('[[checks]]\nrun = "a"\ntime-limit = nan', "time-limit must be seconds"),
        ('[[checks]]\nrun = "a\\u0000"', "run must be text"),
        ('[[targets]]\ngpu = "T4"\n[[targets]]\ndriver = "new"', "number 2: driver: "),
        ('python = "three"', ": python: "),
        ('requires = ["a b"]', ": requires: "),
        ('targets = ["T4"]', "start with [[targets]]"),
        ("matrix = 3", "must be a table"),
        ("requires = [1]", "list of values"),
        ('python = ["3.12"]', "single value"),
        ('cuda = "12"\nCUDA = "11"', "given twice"),
        ('schema = 2\nnew-key = "x"', "Upgrade envbuild"),
        ('as-of = "last year"', "not a date"),
        pytest.param("apt = " + "[" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_mistakes(text, said):
    with pytest.raises(BadInputError, match=r"^envbuild\.toml") as caught:
        read(text)
    assert said in f"{caught.value.message} {caught.value.hint}"
