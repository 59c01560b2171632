"""A conda package's name reaches the Python index only through a table."""

from pathlib import Path

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.projects.conda.package_names import find_conda_names, find_index_name
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError

STRANGERS = ("boost", "aria2", "hmmer", "cudf", "lit-nlp", "in-house")


def read(text):
    Path("freeze.txt").write_text(text)
    return read_requirements_files([Path("freeze.txt")], matrix=load_shipped_matrix())


def test_frozen_conda_packages_in_no_table_are_refused_all_at_once():
    line = "{0} @ file:///opt/conda/conda-bld/{0}_1607977543210/work"
    with pytest.raises(BadInputError) as caught:
        read("numpy==1.0\n" + "\n".join(map(line.format, STRANGERS)))
    assert caught.value.message.endswith(f": {', '.join(STRANGERS)}.")
    assert "--override boost" in caught.value.hint


def test_a_missing_folder_of_the_users_own_is_not_taken_for_condas():
    line = "tqdm @ file:///home/me/work/tqdm"
    assert read(line).requirements == [line]


@pytest.mark.parametrize(
    ("conda_name", "index_name"),
    [
        *(("scikit-learn", "scikit-learn"), ("libpysal", "libpysal"), ("redis-py", "redis")),
        *(("python-lmdb", "lmdb"), ("pytorch_scatter", "torch-scatter")),
        *(("lmdb", None), ("libclang", None), ("xxhash", None), ("boost", None)),
    ],
)
def test_the_tables_give_the_indexs_name(conda_name, index_name):
    matrix = load_shipped_matrix()
    assert find_index_name(conda_name, matrix) == index_name
    assert (conda_name in find_conda_names(index_name or conda_name, matrix)) == bool(index_name)
