"""Locking for Python 2.7, source packages, conda's CUDA and days in the past."""

import json

import pytest

from envbuild.image.render_context import render
from envbuild.matrix.tables import load_matrix
from envbuild.util.errors import BadInputError
from tests.support.offline import add_source, versions
from tests.support.projects import package, write_sdist


@pytest.fixture
def old(shelf):
    for name in ("pip", "setuptools", "wheel", "helper", "backport"):
        shelf.add(name, "0.9", tag="py2.py3-none-any")
    return shelf


def test_python_2_gets_the_wheels_of_its_own_abi(old):
    for release, abi in (("1.0", "cp27mu"), ("2.0", "cp27m")):
        old.add("app", release, tag=f"cp27-{abi}-manylinux1_x86_64")
    old.add("app", "3.0", tag="py2.py3-none-any", python=">=3.6")
    lock = old.lock("app", python="2.7")
    assert versions(lock) == {"app": "1.0", "pip": "0.9"}
    assert "pip.sh" in render(lock, matrix=load_matrix()).files["Dockerfile"].decode()


def test_an_older_release_is_taken_where_the_newest_conflicts(old):
    old.add("app", "2.0", tag="py2-none-any", requires=["helper>=5"])
    old.add("app", "1.0", tag="py2-none-any", requires=["helper"])
    assert versions(old.lock("app", python="2.7"))["app"] == "1.0"
    with pytest.raises(BadInputError, match=r"app 2\.0 needs helper>=5"):
        old.lock("app==2.0", python="2.7")


@pytest.mark.parametrize(("python", "extra"), [("2.7", {"backport"}), ("3.7", set())])
def test_a_source_package_is_locked_without_running_it(old, python, extra):
    listed = "helper\n\n[:python_version<'3']\nbackport\n\n[docs]\nabsent\n"
    add_source(old, "app", "1.0", requires=listed)
    lock = old.lock("app", python=python)
    assert [source.file for source in lock.sdists] == ["app-1.0.tar.gz"]
    assert set(versions(lock)) == {"pip", "setuptools", "wheel", "helper"} | extra
    assert not (old.folder / "ran").exists()


@pytest.mark.parametrize("python", ["2.7", "3.7"])
def test_requirements_that_only_setup_py_lists_are_locked(old, python):
    write_sdist(old.wheels, "app", "1.0", package("app", install_requires=["helper"]))
    assert "helper" in versions(old.lock("app", python=python))


def test_a_source_package_is_built_with_no_secret(old):
    add_source(old, "app", "1.0")
    dockerfile = (
        render(old.lock("app", python="3.7"), matrix=load_matrix()).files["Dockerfile"].decode()
    )
    step = dockerfile.partition("# Source packages")[2].partition("\n\n")[0]
    assert "pip.sh" in step
    assert "type=secret" not in step


@pytest.mark.parametrize("files", [("setup.py", "fast.c"), ("pyproject.toml",)])
def test_python_2_builds_no_source_that_needs_more_than_setuptools(old, files):
    add_source(old, "app", "1.0", files=files)
    with pytest.raises(BadInputError, match="cannot be met"):
        old.lock("app", python="2.7")


def test_an_old_framework_takes_its_cuda_from_conda_and_keeps_its_caps(old):
    old.add("tensorflow-gpu", "1.15.5", requires=["protobuf"])
    for release in ("3.20.3", "4.24.0"):
        old.add("protobuf", release)
    for name, release in (("cudatoolkit", "10.0.130"), ("cudatoolkit", "10.2.89")):
        old.add_conda(name, release)
    old.add_conda("cudnn", "7.6.5.32")
    lock = old.lock("tensorflow==1.15.5")
    assert [(p.name, p.version) for p in lock.toolkit] == [
        ("cudatoolkit", "10.0.130"),
        ("cudnn", "7.6.5.32"),
    ]
    assert versions(lock)["protobuf"] == "3.20.3"


def test_a_stack_that_no_source_offers_rests_on_the_users_base(old):
    old.add("mxnet-cu80", "0.11.0")
    old.add_conda("cuda-driver-dev_linux-64", "12.0")
    lock = old.lock("mxnet-cu80==0.11.0", base="lab/cuda:8.0")
    assert (lock.cuda_from_base, lock.toolkit, lock.base) == (True, (), "lab/cuda:8.0")


def test_matlab_is_built_on_mathworks_image_and_holds_no_licence(old, monkeypatch):
    monkeypatch.setenv("MLM_LICENSE_FILE", "27000@licences.example")
    files = render(old.lock("matlab==R2024b"), matrix=load_matrix()).files
    assert b"IMAGE_BASE=docker.io/mathworks/matlab-deep-learning:r2024b" in files["Dockerfile"]
    assert "workloads/smoke.m" in files
    assert not any(b"licences.example" in content for content in files.values())


def test_forward_compatibility_brings_its_driver_and_widens_the_runtimes_test(old):
    old.add("torch", "2.14.1")
    for name in ("cuda-compat", "cuda-compat-impl"):
        old.add_conda(name, "13.2.0")
    lock = old.lock("torch==2.14.1", gpu="A100", driver="535", cuda_compat=True)
    assert (lock.cuda_compat, [p.name for p in lock.toolkit]) == ("13.2", ["cuda-compat-impl"])
    assert (
        "driver>=535,driver<536" in render(lock, matrix=load_matrix()).files["Dockerfile"].decode()
    )
    assert json.loads(lock.dumps())["cuda_compat"] == "13.2"
