"""A cached lock stays under the key that earlier releases of envbuild gave it.

If one of these keys changes, users lose their cached locks and get other versions than before.
"""

import zipfile
from pathlib import Path

import pytest

from envbuild.indexes.settings import Sources
from envbuild.locking.lock_cache import cached_lock_path
from envbuild.locking.sdists.direct_sources import read_local_sources
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target

PRIVATE = "https://user:secret@index.example/simple"
EVERY_OPTION = {
    "constraints": ["numpy<2"],
    "hashes": [("tqdm", "0" * 64)],
    "python": "3.11",
    "cuda": "12.6",
    "cudnn": "9",
    "apt": ["ffmpeg"],
    "base": "ubuntu:22.04",
    "as_of": "2025-06-30",
    "cuda_compat": True,
    "overrides": ["torch==2.6.0"],
    "requires_python": ">=3.9",
    "devel": True,
    "build_env": ["FORCE_CUDA=1"],
    "build_network": ["tqdm"],
    "include": ["data"],
}
SETUP_PY = """
import yaml
from setuptools import setup
from torch.utils.cpp_extension import CUDAExtension
setup(name="My_App", version="1.2", python_requires=">=3.8", install_requires=["tqdm>=4"],
      extras_require={"plots": ["matplotlib"]}, setup_requires=["cython"])
"""


def cache_key(request, target=None, sources=None):
    local = read_local_sources(request, load_matrix())
    return cached_lock_path(
        request, target or Target(), sources or Sources(), local, load_matrix()
    ).stem


def test_a_plain_request():
    assert cache_key(Request.parse(["torch"])) == "cf639226fc1c092a"


def test_a_request_for_two_gpus_and_a_driver():
    target = Target.parse(["T4", "H100"], "550", matrix=load_matrix())
    assert cache_key(Request.parse(["jax[cuda12]", "flax>=0.8"]), target) == "d028395af3f239a1"


def test_a_request_with_every_option():
    assert cache_key(Request.parse(["torch==2.7.1", "tqdm"], **EVERY_OPTION)) == "dab7ff26a77373b0"


@pytest.mark.parametrize("index_url", [PRIVATE, PRIVATE.replace("secret", "renewed")])
def test_private_indexes_whatever_the_password(index_url):
    page = "https://team.example/simple/app/"
    sources = Sources(
        index_url=index_url,
        extra_index_urls=("https://extra.example/simple",),
        find_links=(page,),
        package_pages=(("app", page),),
        first_index=True,
        mirrors_only=True,
    )
    assert cache_key(Request.parse(["app"]), sources=sources) == "38d7baa6e210da64"


def test_a_local_wheel_counts_by_its_content():
    wheel = Path("app-1.0-py3-none-any.whl").absolute()
    wheel.write_bytes(b"content")
    sources = Sources(no_index=True, wheel_urls=(wheel.as_uri(),))
    assert cache_key(Request.parse(["app"]), sources=sources) == "a481bb1821add783"


def test_a_local_source_package_counts_by_its_metadata():
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("app/setup.py", SETUP_PY)
        archive.writestr("app/kernel.cu", "")
    # The archive's path differs from run to run, so it is kept out of the request that is hashed.
    local = read_local_sources(Request.parse(["./app.zip"]), load_matrix())
    assert (
        cached_lock_path(Request.parse(["my-app"]), Target(), Sources(), local, load_matrix()).stem
        == "d5f6493961b79ff7"
    )
