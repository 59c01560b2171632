from pathlib import Path

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError

BY_HAND = """\
name: paper
channels: [pytorch, defaults]
dependencies:
  - python=3.10
  - pytorch::pytorch=1.13.1
  - torchvision
  - pytorch-cuda=11.7.0
  - cudnn=8.5
  - numpy=1.23
  - scipy >= 1.7
  - conda-forge::opencv=4.6.0
  - tqdm=4.1|4.2
  - pillow=9.0.0
  - librosa
  - libpng
  - ffmpeg
  - sel(win): pywin32
  - pip
  - pip:
      - Pillow==9.4.0  # newer than conda's
      - -r more.txt
variables: {SEED: 1}
"""
EXPORTED = [
    "_libgcc_mutex=0.1=main",
    "einops=0.6.0=pypi_0",
    "ffmpeg=4.3=hf484d3e_0",
    "jpeg=9b=h024ee3a_2",
    "mkl_fft=1.3.0=py37h42c9631_2",
    "numpy=1.20.2=py37h2d18471_0",
    "python=3.7.10=h12debd9_4",
    "pytorch=1.9.0=py3.7_cuda11.1_cudnn8.0.5_0",
    "pywin32=228=py37hbaba5e8_1",
    "six=1.16.0=pyhd3eb1b0_0",
    "unheard-of=2.0=h1234567_0",
    "vs2015_runtime=14.27.29016=h5e58377_2",
]


def read(text, name="environment.yml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return read_requirements_files([Path(name)], matrix=load_shipped_matrix())


def listed(found):
    return [note.rpartition(": ")[2] for note in found.notes]


def test_a_file_written_by_hand():
    Path("env").mkdir()
    Path("env/more.txt").write_text("rich")
    found = read(BY_HAND, "env/environment.yml")
    assert found.requirements == [
        *("torch==1.13.1", "torchvision", "numpy==1.23.*", "scipy>=1.7"),
        *("opencv-python-headless==4.6.0.*", "tqdm==4.2", "librosa", "pillow==9.4.0", "rich"),
    ]
    assert (found.requires_python, found.cuda, found.cudnn) == (["==3.10.*"], "11.7", "8.5")
    assert found.apt == ["ffmpeg"]
    assert listed(found) == [
        *("SEED.", "opencv as opencv-python-headless.", "tqdm ==4.2.", "libpng.", "ffmpeg.")
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "dependencies:\n" + "".join(f"- {line}\n" for line in EXPORTED)),
        ("requirements.txt", "# platform: linux-64\n" + "\n".join(EXPORTED)),
        (
            "spec.txt",
            "@EXPLICIT\n"
            + "\n".join(f"https://c.example/{line.replace('=', '-')}.conda" for line in EXPORTED),
        ),
    ],
    ids=["env-export", "list-export", "list-explicit"],
)
def test_an_export_names_all_that_it_leaves_out_in_two_notes(name, text):
    found = read(text, name)
    assert found.requirements == ["einops==0.6.0", "numpy==1.20.2", "torch==1.9.0", "six==1.16.0"]
    assert (found.requires_python, found.cuda, found.apt) == (["==3.7.*"], "11.1", [])
    assert listed(found) == [
        "mkl-fft, pywin32.",
        "_libgcc_mutex, ffmpeg, jpeg, unheard-of, vs2015-runtime.",
    ]


def test_a_choice_of_versions_allows_no_other():
    found = read("dependencies: ['numpy 1.23.*|1.25.*', 'scipy >=1.5,<1.7|>=1.8']")
    assert found.requirements == ["numpy!=1.24.*,<1.26,>=1.23", "scipy!=1.7.*,>=1.5"]
    assert found.notes == []


def test_a_version_is_never_a_yaml_number():
    assert read("dependencies:\n  - python: 3.10").requires_python == ["==3.10.*"]


def test_a_harmless_alias_is_read():
    assert read("x: &x [rich]\ndependencies: [pip: *x]").requirements == ["rich"]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        pytest.param(BOMB + "dependencies: *a40", "more YAML aliases", id="bomb"),
        ("dependencies: [[a]]", "one line of text"),
        pytest.param("dependencies: " + "[" * 10_000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "larger than the limit", id="large"),
        ("services: {}", "not a conda environment"),
        ("dependencies:\n  -numpy", "must be a list"),
        ("dependencies:\n  - a\n - b", "not valid YAML on line 3"),
        ("dependencies: ['numpy=>1']", "not a conda package"),
        ("dependencies: ['https://me:hunter22@c.example/a']", "'https://c.example/a' is not"),
    ],
)
def test_a_bad_file_is_refused(text, said):
    with pytest.raises(BadInputError, match=f"environment.yml.*{said}"):
        read(text)
