"""What an image leaves out: the compiler on request, and static libraries without --devel."""

import json
from dataclasses import replace

import pytest

from tests.support.conda_archives import write_conda_package
from tests.support.marks import large
from tests.support.projects import write_folder
from tests.support.user import check
from tests.support.wheels import write_wheel

ARCHIVE = "!<arch>\n" + "x" * 2_000_000
# It needs OpenMP's and C++'s run-time libraries, and notes whether its build saw the conda
# package's static library.
SOURCE = {
    "fast.cpp": """#include <Python.h>
#include <omp.h>
#include <string>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ebtest_fast"};
PyMODINIT_FUNC PyInit_ebtest_fast(void) {
    static std::string doc = SEEN + std::to_string(omp_get_max_threads() > 0);
    definition.m_doc = doc.c_str();
    return PyModule_Create(&definition);
}
""",
    "setup.py": """import os
from setuptools import Extension, setup
seen = ("SEEN", f'"{os.path.exists("/opt/env/lib/libebtest.a")} "')
setup(name="ebtest-fast", version="1.0", ext_modules=[Extension("ebtest_fast", ["fast.cpp"],
      define_macros=[seen], extra_compile_args=["-fopenmp"], extra_link_args=["-fopenmp"])])
""",
}
REPORT = """import glob, json, shutil
archives = [name.rpartition("/")[2] for name in glob.glob("/opt/env/**/*.a", recursive=True)]
print(json.dumps({"compilers": [*filter(None, map(shutil.which, ["cc", "gcc", "g++"]))],
                  "archives": archives}))
"""


@pytest.fixture
def project(user, tmp_path):
    files = {f"ebtest_archives/{name}": ARCHIVE for name in ("libunused.a", "libcudadevrt.a")}
    write_wheel(tmp_path / "wheels", "ebtest-archives", "1.0", files=files)

    def write(*requires, settings="", image=""):
        listed = json.dumps(["ebtest-archives", *requires])
        (tmp_path / "envbuild.toml").write_text(
            f'python = "3.12"\nrequires = {listed}\nfind-links = ["wheels"]\n{settings}\n'
            f"[image]\ncompiler = false\n{image}\n"
        )
        return replace(user, folder=tmp_path)

    return write


@large
def test_an_image_without_a_compiler_and_where_its_bytes_are(project, tmp_path):
    write_folder(tmp_path, {"app/data.txt": "x" * 100_000})
    user = project(image='copy = ["app"]\nrun = ["cp app/data.txt made.txt"]')
    certificate = user.json("make")
    image = certificate["image"]["ref"]
    assert check(certificate, "lock")["status"] == "passed"
    found = json.loads(user.python(image, REPORT))
    assert found["compilers"] == []
    assert "libcudadevrt.a" in found["archives"]
    assert "libunused.a" not in found["archives"]

    layers = {row["layer"]: row for row in user.json("images", "--layers", image)}
    assert list(layers) == [
        *("base", "system", "python", "dependencies", "packages", "envbuild"),
        *("application", "application-run"),
    ]
    assert "libgomp1" in layers["system"]["packages"]
    assert "python" in layers["python"]["packages"]
    assert layers["packages"]["packages"] == ["ebtest-archives"]
    assert 2e6 < layers["packages"]["size"] < 3e6
    size = int(user.engine("image", "inspect", "--format={{.Size}}", image))
    assert sum(row["size"] for row in layers.values()) == pytest.approx(size, rel=0.01)
    user.engine("rmi", image)


@large
def test_a_source_build_has_the_compiler_and_the_static_libraries(project, tmp_path):
    write_folder(tmp_path / "fast", SOURCE)
    write_conda_package(tmp_path / "channel", "ebtest-native", "1.0", {"lib/libebtest.a": ARCHIVE})
    channels = json.dumps([(tmp_path / "channel").as_uri(), "conda-forge"])
    settings = f'conda = ["ebtest-native"]\nchannels = {channels}\napt = ["tree"]'
    user = project("./fast", settings=settings)
    certificate = user.json("make")
    image = certificate["image"]["ref"]
    assert check(certificate, "lock")["status"] == "passed"
    found = json.loads(user.python(image, REPORT))
    assert found["compilers"] == []
    assert "libebtest.a" not in found["archives"]
    assert user.python(image, "import ebtest_fast; print(ebtest_fast.__doc__)") == "True 1"
    user.engine("rmi", image)
