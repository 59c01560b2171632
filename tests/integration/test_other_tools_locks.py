"""Bare ``make`` in a project that the real uv, Poetry, PDM or Pipenv has locked."""

import json
from dataclasses import replace
from functools import partial

import pytest

from envbuild.indexes.python_index import find_default_index_url
from envbuild.indexes.settings import Sources
from tests.support import tools
from tests.support.lock_tools import pyproject, run_tool, uv, uv_index
from tests.support.marks import large
from tests.support.projects import package, write_folder, write_sdist
from tests.support.wheels import Handler, Index

LOCKED = {"ebtest-top": "1.0", "ebtest-base": "1.0", "ebtest-extra": "1.0", "ebtest-own": "1.0"}
LIST_PACKAGES = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({d.name: d.version for d in m.distributions() if 'ebtest' in d.name}))"
)
# PDM does not limit hishel, and fails with its release 2.
INSTALL = {"poetry": ["poetry"], "pdm": ["pdm[locked]"], "pipenv": ["pipenv"]}


class Proxying(Handler):
    """Like a company's index, the general one also offers the public packages that a build uses."""

    def send_head(self):
        if self.path.startswith("/main/") and "ebtest" not in self.path:
            public = Sources.discover().index_url or find_default_index_url()
            self.send_response(302)
            self.send_header("Location", public.rstrip("/") + self.path.removeprefix("/main"))
            return self.end_headers()
        return super().send_head()


@pytest.fixture
def index(tmp_path):
    """A general index, and a private one for ``ebtest-own``."""
    with Index(tmp_path / "index") as found:
        # Pipenv ignores an extra that the wheel's metadata does not declare.
        extra = "ebtest-extra; extra == 'x'\nProvides-Extra: x"
        requires = ["ebtest-base", extra, "ebtest-win; os_name == 'nt'"]
        found.add("ebtest-top", "1.0", under="main", requires=requires)
        for name in ("ebtest-base", "ebtest-extra", "ebtest-win", "ebtest-dev"):
            found.add(name, "1.0", under="main")
        found.RequestHandlerClass = partial(Proxying, directory=found.folder)
        found.add("ebtest-own", "1.0", under="private")
        yield found


def uv_files(main, private):
    more = (
        '[dependency-groups]\ndev = ["ebtest-dev"]\n'
        '[tool.uv.sources]\nebtest-own = {index = "private"}\n'
        f"[tool.uv]\npackage = false\n{uv_index(main)}{uv_index(private, 'private', 'explicit')}"
    )
    return {"pyproject.toml": pyproject("ebtest-top[x]", "ebtest-own", more=more)}


def poetry_files(main, private):
    return {
        "pyproject.toml": f"""
[tool.poetry]
package-mode = false
[tool.poetry.dependencies]
python = "^3.11"
ebtest-top = {{version = "*", extras = ["x"]}}
ebtest-own = {{version = "*", source = "private"}}
[tool.poetry.group.dev.dependencies]
ebtest-dev = "*"
[[tool.poetry.source]]
name = "main"
url = "{main}"
priority = "primary"
[[tool.poetry.source]]
name = "private"
url = "{private}"
priority = "explicit"
"""
    }


def pdm_files(main, private):
    more = f"""
[dependency-groups]
dev = ["ebtest-dev"]
[tool.pdm]
distribution = false
[[tool.pdm.source]]
name = "pypi"
url = "{main}"
[[tool.pdm.source]]
name = "private"
url = "{private}"
include_packages = ["ebtest-own"]
"""
    return {"pyproject.toml": pyproject("ebtest-top[x]", "ebtest-own", more=more)}


def pipenv_files(main, private):
    return {
        "Pipfile": f"""
[[source]]
name = "main"
url = "{main}"
verify_ssl = false
[[source]]
name = "private"
url = "{private}"
verify_ssl = false
[packages]
ebtest-top = {{version = "*", extras = ["x"]}}
ebtest-own = {{version = "*", index = "private"}}
[dev-packages]
ebtest-dev = "*"
"""
    }


@pytest.mark.parametrize(
    ("tool", "list_files"),
    [
        ("uv", uv_files),
        pytest.param("pylock", uv_files, marks=large),
        pytest.param("poetry", poetry_files, marks=large),
        pytest.param("pdm", pdm_files, marks=large),
        pytest.param("pipenv", pipenv_files, marks=large),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_image_has_the_versions_of_the_lock(docker, index, tmp_path, tool, list_files):
    folder = tmp_path / "project"
    write_folder(folder, list_files(f"{index.url}/main", f"{index.url}/private"))
    if tool in INSTALL:
        program = tools.environment(tmp_path / tool, *INSTALL[tool]) / "bin" / tool
        run_tool(program, "lock", folder=folder, home=tmp_path / "home")
    else:
        uv("lock", folder=folder)
    if tool == "pylock":
        uv("export", "--no-dev", "--output-file=pylock.toml", folder=folder)
        (folder / "uv.lock").unlink()
    (folder / ".python-version").write_text("3.12\n")
    for name in LOCKED:
        index.add(name, "2.0", under="private" if name == "ebtest-own" else "main")

    user = replace(docker, folder=folder)
    image = user.json("make")["image"]["ref"]
    assert json.loads(user.python(image, LIST_PACKAGES)) == LOCKED


@large
def test_no_binary_gives_what_the_sdist_builds(docker, tmp_path):
    with Index(tmp_path / "index") as index:
        index.add("ebtest-both", "1.0", code="ORIGIN = 'wheel'")
        files = package("ebtest-both", code="ORIGIN = 'sdist'")
        write_sdist(index.folder / "ebtest-both", "ebtest-both", "1.0", files)
        arguments = ("--python", "3.12", "--extra-index-url", index.url, "ebtest-both")
        image = docker.json("make", *arguments, "--no-binary", "ebtest-both")["image"]["ref"]
    assert docker.python(image, "import ebtest_both; print(ebtest_both.ORIGIN)") == "sdist"
