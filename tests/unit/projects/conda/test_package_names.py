"""A conda package's name reaches the Python index only through a table."""

import json
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.lock import read_lock
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError
from tests.support.offline import versions

CASES = Path(__file__).parents[5] / "shared/cases/projects"
STRANGERS = ("boost", "aria2", "hmmer", "cudf", "lit-nlp", "in-house")


def read(name, text):
    Path(name).write_text(text)
    return read_requirements_files([Path(name)], matrix=load_shipped_matrix())


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("e.yml", "dependencies:\n- numpy\n", "- {}"),
        ("e.yml", "prefix: /opt\ndependencies:\n", "- {}=1.0=py38h2b96118_5"),
        ("list.txt", "", "{}=1.0=py38_0"),
        ("explicit.txt", "@EXPLICIT\n", "https://c.example/linux-64/{}-1.0-py38_0.conda"),
        ("freeze.txt", "numpy==1.0\n", "{0} @ file:///opt/conda/conda-bld/{0}_1607977543210/work"),
    ],
)
def test_packages_in_no_table_are_refused_all_at_once(name, start, line):
    with pytest.raises(BadInputError) as caught:
        read(name, start + "\n".join(map(line.format, STRANGERS)))
    assert caught.value.message.endswith(f": {', '.join(STRANGERS)}.")
    assert "--override boost" in caught.value.hint


def test_the_tables_give_the_indexs_name():
    names = "scikit-learn, scipy, pyyaml, libpysal, redis-py, python-wget, huggingface::datasets"
    assert read("e.yml", f"dependencies: [{names}]").requirements == [
        *("scikit-learn", "scipy", "pyyaml", "libpysal", "redis", "wget", "datasets")
    ]


def test_a_c_library_is_not_its_python_binding():
    found = read("e.yml", "dependencies: [lmdb, libclang, libsvm, xxhash, python-lmdb]")
    assert found.requirements == ["lmdb"]


def test_a_name_in_somebodys_own_channel_is_not_the_tables():
    with pytest.raises(BadInputError, match=r"there: tqdm\."):
        read("e.yml", "dependencies: [our-team::tqdm, conda-forge/label/dev::six]")


def test_what_pip_is_told_to_install_comes_from_the_index():
    text = "dependencies: [in-house, other=2=pypi_0, pip: [in_house==1]]"
    assert read("e.yml", text).requirements == ["other==2", "in-house==1"]


def test_a_missing_folder_of_the_users_own_is_not_taken_for_condas():
    line = "tqdm @ file:///home/me/work/tqdm"
    assert read("r.txt", line).requirements == [line]


def test_the_refusals_ways_out_lock(cli, shelf):
    for name in ("boost", "in-house"):
        shelf.add(name, "1.0")
    Path("e.yml").write_text("dependencies: [numpy, boost, in-house]")
    assert cli("render", "-r", "e.yml", "-o", "out").code == 2
    overrides = ("--override", 'boost; sys_platform=="never"', "--override", "in-house")
    assert cli("render", "-r", "e.yml", "-o", "out", *overrides).code == 0
    assert set(versions(read_lock(Path("out/envbuild.lock")))) == {"in-house", "numpy", "pip"}


@pytest.mark.skipif(not CASES.is_dir(), reason="needs ../shared/cases")
@pytest.mark.parametrize("case", ["solver-mpi", "vision-prefixes", "molecule-export"])
def test_public_projects(case):
    expected = json.loads((CASES / case / "expect.json").read_text())
    found = read_requirements_files(
        [CASES / case / expected["file"]], overridden=["boost"], matrix=load_shipped_matrix()
    )
    names = {Requirement(text).name for text in found.requirements} - {"boost"}
    assert names >= expected["locks"].keys() - {"openmpi"}
    assert not names & set(expected["never"])
