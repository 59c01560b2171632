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
  - scipy >= 1.7
  - tqdm=4.1|4.2
  - scipy<2
  - mpi=*=openmpi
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
    "mkl_fft=1.3.0=py37h42c9631_2",
]


def read(text, name="environment.yml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return read_requirements_files([Path(name)], matrix=load_shipped_matrix())


def test_a_file_written_by_hand():
    Path("env").mkdir()
    Path("env/more.txt").write_text("rich")
    found = read(BY_HAND, "env/environment.yml")
    assert found.conda == [
        *("python 3.10.*", "pytorch::pytorch 1.13.1.*", "torchvision", "pytorch-cuda 11.7.0.*"),
        *("scipy >=1.7,<2", "tqdm 4.1.*|==4.2", "mpi * openmpi", "ffmpeg", "pip"),
    ]
    assert (found.requirements, found.channels) == (
        ["pillow==9.4.0", "rich"],
        ["pytorch", "defaults"],
    )
    assert (found.variables, found.notes) == ([("SEED", "1")], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "dependencies:\n" + "".join(f"- {line}\n" for line in EXPORTED)),
        ("requirements.txt", "# platform: linux-64\n" + "\n".join(EXPORTED)),
    ],
    ids=["env-export", "list-export"],
)
def test_an_export_gives_pip_what_pip_installed(name, text):
    found = read(text, name)
    assert found.conda == ["_libgcc_mutex ==0.1 main", "mkl_fft ==1.3.0 py37h42c9631_2"]
    assert (found.requirements, found.channels) == (["einops==0.6.0"], ["defaults"])


def test_an_explicit_list_keeps_each_files_channel_and_hash():
    lines = [
        "@EXPLICIT",
        f"https://c.example/team/linux-64/my-tool-1.0-h1_0.conda#{'a' * 32}",
        f"https://c.example/team/osx-64/other-2.0-h2_0.tar.bz2#{'b' * 64}",
    ]
    found = read("\n".join(lines), "spec.txt")
    assert found.conda == [
        f"https://c.example/team::my-tool ==1.0 h1_0[md5={'a' * 32}]",
        "https://c.example/team::other ==2.0 h2_0",
    ]
    assert found.channels == ["https://c.example/team"]


def test_an_explicit_list_may_percent_encode_a_version():
    found = read("@EXPLICIT\nhttps://c.example/team/linux-64/x264-1%21164.3-h1_2.conda", "spec.txt")
    assert found.conda == ["https://c.example/team::x264 ==1!164.3 h1_2"]


def test_nodefaults_leaves_out_defaults():
    found = read("channels: [conda-forge, nodefaults]\ndependencies: [sox]")
    assert found.channels == ["conda-forge", "nodefaults"]


def test_a_version_is_never_a_yaml_number():
    assert read("dependencies:\n  - python: 3.10").conda == ["python 3.10.*"]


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
        ("dependencies: ['a[build_number=\">1\"]']", "selects by build_number"),
        ("dependencies: ['https://c.example/t/se.cret/team::a>>1']", r"/t/\*+/team::a>>1' is not"),
        ("dependencies: [a]\nchannels: ['https://c.example/t/se.cret/a b']", r"/t/\*+/a b' is not"),
        ("dependencies: [a]\nchannels: ['https://[host/team']", "not a conda channel"),
        ("dependencies: ['a=1=^(']", "not a conda package"),
        ("dependencies: [a]\nchannels: conda-forge", "channels must be a list"),
        ("dependencies: [a]\nchannels: ['a b']", "not a conda channel"),
        ("dependencies: [a]\nvariables: [A]", "NAME: value"),
        ("dependencies: [a]\nvariables: {A B: c}", "'A B' is invalid"),
        ("dependencies: [a]\nvariables: {HF_TOKEN: abcdefgh}", "looks like a secret"),
    ],
)
def test_a_bad_file_is_refused(text, said):
    with pytest.raises(BadInputError, match=f"environment.yml.*{said}"):
        read(text)
