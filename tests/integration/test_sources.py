"""Building from source, on real engines."""

import gzip
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.marks import large
from tests.support.projects import commit, package, write_folder, write_sdist
from tests.support.user import check, failures, statuses
from tests.support.wheels import Index

PYTHON = ("--python", "3.12")
EXAMPLE = Path(__file__).parents[2] / "examples/cuda-extension"
C_MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fast", "WORD " STAMP};
PyMODINIT_FUNC PyInit__fast(void) { return PyModule_Create(&definition); }
"""
# Each compilation gets a stamp of its own.
C_SCRIPT = """import uuid
from setuptools import Extension, setup
stamp = ("STAMP", f'"{uuid.uuid4()}"')
setup(name="ebtest-app", version="1.0", package_dir={"": "src"}, packages=["ebtest_app"],
      package_data={"": ["*.txt"]},
      ext_modules=[Extension("ebtest_app._fast", ["fast.c"], define_macros=[stamp])])
"""
REPORT = """import os, ebtest_app._fast, ebtest_noting, models.net
folder = os.path.dirname(ebtest_app.__file__)
print(ebtest_app.age, open(folder + "/data.txt").read(), os.path.exists(folder + "/keys.py"))
print(ebtest_noting.seen, models.net.size)
print(ebtest_app._fast.__doc__)
"""
REMOVED_SECRET = "ebtest-removed-secret"
# It notes what its step offers, as the package's code.
NOTING = """import os, urllib.request
try:
    reached = urllib.request.urlopen({url!r}, timeout=20).status
except OSError:
    reached = None
secret = os.path.exists("/run/secrets/sources")
open("ebtest_noting/__init__.py", "w").write(f"seen = {{(reached, secret, os.getenv('MINE'))}}")
"""


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with Index(tmp_path / "served") as found:
        yield found


def at(user, folder):
    return replace(user, folder=folder)


def sources(user, server, tmp_path):
    """An editable folder with C in it, an index's source and a git repository."""
    noting = package("ebtest-noting", before=NOTING.format(url=server.url))
    write_sdist(server.folder / "ebtest-noting", "ebtest-noting", "1.0", noting)
    commit(
        server.folder / "repo",
        {
            "setup.py": "import setuptools\nsetuptools.setup(name='loose', packages=[])",
            "models/net.py": "size = 3",
        },
    )
    files = {"setup.py": C_SCRIPT, "fast.c": C_MODULE, "src/ebtest_app/__init__.py": "age = 'old'"}
    files |= {"src/ebtest_app/data.txt": "stale", "src/ebtest_app/keys.py": repr(REMOVED_SECRET)}
    user = at(user, write_folder(tmp_path / "app", files | {".env": "KEY=hunter2hunter2"}))
    wanted = ["-e", ".", "ebtest-noting", f"--editable=git+{server.url}/repo/.git"]
    return user, [*PYTHON, *wanted, "--extra-index-url", server.url, "--build-env", "MINE=a $b"]


def build_edit_and_run(user, server, tmp_path):
    user, wanted = sources(user, server, tmp_path)
    made = user.json("make", *wanted)
    assert set(statuses(made).values()) == {"passed"}
    (user.folder / "src/ebtest_app/keys.py").unlink()
    edits = {"__init__.py": "age = 'new'", "data.txt": "fresh", "added.py": ""}
    write_folder(user.folder / "src/ebtest_app", edits)
    mounted = user.python(made["image"]["ref"], REPORT).splitlines()
    assert mounted[:2] == ["new fresh False", "(None, False, 'a $b') 3"]
    assert "/" not in server.requests

    again = user("make", *wanted, "--tag", "edited:1")
    steps = {line for line in again.stderr.splitlines() if line.startswith("Building")}
    # This step prints nothing, so it is shown only if BuildKit interrupts it in its log.
    steps.discard("Building: Sources of extensions")
    assert steps == {"Building: ebtest-app, from source", "Building: Editable packages"}
    # Without its folder the image has the new code, and the extension that was compiled before.
    shipped = user.engine("run", "--rm", "--network=none", "edited:1", "python", "-c", REPORT)
    assert shipped.splitlines() == mounted
    before, after = (layers(user, ref) for ref in (made["image"]["ref"], "edited:1"))
    # Those are the listing and the files of the editable packages, the lock, and the workloads.
    assert len(set(after) - set(before)) <= 4
    save = shlex.join([*user.engine_command, "save", "edited:1"])
    assert user.run("sh", "-c", f"{save} | grep -caF {REMOVED_SECRET}", code=1).stdout == "0\n"
    return user, wanted


def layers(user, image):
    return json.loads(user.engine("image", "inspect", image))[0]["RootFS"]["Layers"]


def test_sources_are_built_offline_and_an_edit_compiles_nothing(docker, server, tmp_path):
    build_edit_and_run(docker, server, tmp_path)


@large
def test_the_same_on_podman(embedded, server, tmp_path):
    user, wanted = build_edit_and_run(embedded, server, tmp_path)
    write_folder(user.folder, {"fast.c": C_MODULE.replace("WORD", "OTHER")})
    assert "OTHER" in user.python(user.json("make", *wanted)["image"]["ref"], REPORT)


@large
def test_a_script_that_downloads_needs_the_flag_and_the_certificate_says_so(user, server, tmp_path):
    getting = f"import urllib.request; urllib.request.urlopen({server.url!r})"
    user = at(user, write_folder(tmp_path / "app", package("ebtest-getting", before=getting)))
    assert "--build-network ebtest-getting" in user("make", *PYTHON, ".", code=1).stderr
    flags = ("--build-network", "ebtest-getting", "--extra-index-url", server.url)
    made = user.json("make", *PYTHON, ".", *flags)
    assert "lock does not cover" in check(made, "lock")["detail"]


@large
def test_a_bundle_brings_its_local_source_and_asks_before_git(user, server, tmp_path):
    user, wanted = sources(user, server, tmp_path)
    wanted[wanted.index("-e")] = "--editable"
    bundle, failing = (
        tmp_path / "bug.tar.gz",
        "import ebtest_app._fast as f; raise KeyError(f.__doc__)",
    )
    user("repro", *wanted, "-o", bundle, "--", "python", "-c", failing, code=None)
    assert b"hunter2" not in gzip.decompress(bundle.read_bytes())
    shutil.rmtree(Path(user.env["ENVBUILD_HOME"], "cache/envbuild/files"))
    replay = ("replay", bundle, "--with", "six", "--extra-index-url", server.url)
    assert "--fetch-urls" in at(user, tmp_path)(*replay, code=2).stderr
    assert at(user, tmp_path).json(*replay, "--fetch-urls")["reproduced"]


@large
@pytest.mark.timeout(3600)  # torch-scatter compiles its extensions one by one
def test_cuda_extensions_compile_for_the_target_and_for_no_other(docker):
    made = docker.json("make", "torch==2.7.1", "torch-scatter", EXAMPLE, "--gpu", "RTX 4090")
    image = made["image"]["ref"]
    for name in ("saxpy", "torch-scatter"):
        for kind in (f"{name} kernels", f"{name} extensions", f"import {name}"):
            assert statuses(made)[kind] == "passed"
    said = docker.python(
        image,
        "import shutil, saxpy, torch, torch_scatter; x = torch.tensor([1., 2., 3.]); "
        "most = torch_scatter.scatter_max(x, torch.tensor([0, 0, 1]))[0]; "
        "print(saxpy.saxpy(2, x, x).tolist(), most.tolist(), shutil.which('nvcc'))",
    )
    assert said == "[3.0, 6.0, 9.0] [2.0, 3.0] None"
    assert failures(docker.json("verify", image, "--gpu", "T4", code=1)) == {
        "saxpy kernels": "arch-unsupported",
        "torch-scatter kernels": "arch-unsupported",
    }


@large
def test_an_extension_that_builds_for_the_cpu_where_it_sees_no_gpu_fails(docker, tmp_path):
    before = "import torch\nfrom torch.utils.cpp_extension import CUDAExtension"
    folder = write_folder(tmp_path / "shy", package("shy", before=before) | {"kernel.cu": ""})
    made = docker.json("make", "torch==2.7.1", folder, "--gpu", "RTX 4090", code=1)
    assert failures(made) == {"shy kernels": "cpu-only-build"}


@large
def test_devel_compiles_and_links_at_run_time(docker, tmp_path):
    image = docker.json("make", "torch==2.7.1", "--devel", "--gpu", "RTX 4090")["image"]["ref"]
    code = "#include <cublas_v2.h>\n#include <cusparse.h>\n__global__ void k() {}\nint main() {}\n"
    command = "$CUDA_HOME/bin/nvcc -arch=sm_89 a.cu -lcublas -o a && ./a && nvcc --version"
    user = at(docker, write_folder(tmp_path / "work", {"a.cu": code}))
    assert "release 12.6" in user("run", image, "--", "sh", "-c", command).stdout
