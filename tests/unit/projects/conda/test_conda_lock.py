import json

import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.projects.conda.conda_lock import read_conda_lock
from envbuild.projects.file_format import DependencyFile
from envbuild.util.errors import BadInputError

CHANNEL = "https://lab.example/lab"


def entry(name, version="1.0", **changes):
    return {
        "name": name,
        "version": version,
        "manager": "conda",
        "platform": "linux-64",
        "url": f"{CHANNEL}/linux-64/{name}-{version}-0.conda",
        "hash": {"md5": "a" * 32},
    } | changes


def read(folder, *packages, version=1, categories=()):
    document = {"version": version, "metadata": {"channels": [{"url": CHANNEL}]}}
    text = json.dumps(document | {"package": packages})
    return read_conda_lock(
        DependencyFile(folder / "conda-lock.yml", text, categories, load_matrix())
    )


def test_linuxs_packages_of_the_selected_categories_are_read(tmp_path):
    wheel = {"manager": "pip", "url": f"{CHANNEL}/S_x-1.0-py3-none-any.whl"}
    packages = (
        entry("python", dependencies={"pip": ""}),
        entry("pip", dependencies={"python": ">=3"}),
        entry("python", dependencies={"pip": ""}, category="dev"),
        entry("pytest", category="dev"),
        entry("pywin32", platform="win-64"),
        entry("S_x", hash={"sha256": "b" * 64}, **wheel),
    )
    declared = read(tmp_path, *packages)
    assert (declared.conda, declared.channels) == (["python"], [CHANNEL])
    assert declared.conda_pins[1] == f'{CHANNEL}::pip[version="==1.0",build="0",md5="{"a" * 32}"]'
    [package] = declared.locked_packages
    assert (package.name, package.version, package.hashes) == ("s-x", "1.0", ("b" * 64,))
    assert "conda-lock.yml[dev]" in declared.notes[0]
    assert read(tmp_path, *packages, categories=("dev",)).conda == ["python", "pytest"]


@pytest.mark.parametrize(
    ("packages", "options", "message"),
    [
        ([entry("a")], {"version": 2}, "format '2'"),
        ([entry("a"), entry("a", "2.0")], {}, "'a' twice"),
        ([entry("a", platform="osx-64")], {}, "no packages for linux-64"),
        ([entry("a", hash={"md5": 'x",build="*'})], {}, "not a valid hash"),
        ([entry("a", url="nowhere")], {}, "not the URL"),
        ([{"name": "a"}], {}, "missing required field `version`"),
        ([entry("a")], {"categories": ("dev",)}, "no category 'dev'"),
    ],
)
def test_a_broken_lock_is_refused(tmp_path, packages, options, message):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, *packages, **options)
