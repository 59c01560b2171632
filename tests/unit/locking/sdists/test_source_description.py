"""Reading requirements from the files of a source, in the ways that people write them."""

import pytest

from envbuild.locking.sdists.source_description import describe_source
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request

LISTED = "# ours\nnumpy>=1  # why\n-r more.txt\n--index-url https://i.example\n"
FILES = {"requirements.txt": LISTED, "more.txt": "tqdm\n"}


@pytest.mark.parametrize(
    "files",
    [
        {
            "setup.py": "A = ['numpy>=1']\nA.append('tqdm')\nif win: A += ['x']\n"
            "setup(install_requires=A)"
        },
        {"setup.py": "print 'old'\nsetup(install_requires=['numpy>=1'] + ['tqdm'])"},
        {"setup.py": "meta = dict(install_requires='numpy>=1\\ntqdm')\nsetup(**meta)"},
        {"setup.py": "setup(install_requires=read('requirements.txt'))", **FILES},
        {
            "setup.py": "with open('requirements.txt') as f: A = list(f)\n"
            "setup(install_requires=A)",
            **FILES,
        },
        {"setup.py": "setup()", "setup.cfg": "[options]\ninstall_requires =\n numpy>=1\n tqdm"},
        {"pyproject.toml": "[project]\nname = 'a'\ndependencies = ['numpy>=1', 'tqdm']"},
        {
            "pyproject.toml": "[project]\ndynamic = ['dependencies']\n"
            "[tool.setuptools.dynamic]\ndependencies = {file = ['requirements.txt']}",
            **FILES,
        },
        {
            "pyproject.toml": "[tool.poetry.dependencies]\npython = '^3.9'\n"
            "numpy = '>=1'\ntqdm = '*'"
        },
        {"setup.py": "", "PKG-INFO": "Requires-Dist: numpy>=1\nRequires-Dist: tqdm\n"},
    ],
)
def test_requirements(files):
    assert describe_source(files, load_matrix()).requirements == ("numpy>=1", "tqdm")


def test_names_that_refer_to_each_other_end():
    assert (
        describe_source(
            {"setup.py": "a = b + b\nb = a + a\nsetup(install_requires=a)"}, load_matrix()
        ).requirements
        == ()
    )


def test_a_version_is_found_in_the_package():
    files = {
        "setup.py": "setup(name='My_App', version=find())",
        "my_app/__init__.py": "__version__ = '2.0'",
    }
    assert describe_source(files, load_matrix())[:2] == ("my-app", "2.0")


@pytest.mark.parametrize(
    ("script", "cuda", "requires"),
    [
        ("from torch.utils.cpp_extension import CUDAExtension", "required", ("torch",)),
        ("try:\n import torch\nexcept ImportError:\n pass\nrun('nvcc')", "optional", ()),
        ("try:\n import torch\nexcept ImportError:\n raise SystemExit", None, ("torch",)),
        ("# CUDAExtension\nsetup()", None, ()),
    ],
)
def test_what_a_script_compiles_and_against_what(script, cuda, requires):
    found = describe_source({"setup.py": script, "ops/kernel.cu": ""}, load_matrix())
    assert (found.cuda, found.requirements) == (cuda, requires)


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("a @ git+https://g.example/a.git@v1", "a @ git+https://g.example/a.git@v1"),
        (
            "git+https://g.example/a#egg=A[x]&subdirectory=b/",
            "a[x] @ git+https://g.example/a#subdirectory=b",
        ),
        ("-e git://g.example/a@v1#egg=a-1.0", "a @ git+git://g.example/a@v1#editable=1"),
        ("git+git@g.example:o/a.git#egg=a", "a @ git+ssh://git@g.example/o/a.git"),
        ("https://h.example/v1.zip ; os_name == 'posix'", '/v1.zip ; os_name == "posix"'),
        ("-e .[dev]", "/work#editable=1"),
        ("third/my lib", "/work/third/my%20lib"),
        ("a.tar.gz", "/work/a.tar.gz"),
    ],
)
def test_a_source_as_pip_takes_it(text, end):
    [kept] = Request.parse([text]).requirements
    assert kept.endswith(end)
    assert Request.parse([kept]).requirements == (kept,)
