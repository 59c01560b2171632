"""Run the real uv, Poetry, PDM and Pipenv, to lock a project against an index on loopback."""

import os
import subprocess
import sys

from uv import find_uv_bin

from tests.support import projects


def run_tool(program, *arguments, folder, home):
    """The tool sees none of this machine's settings, so it can use only the project's indexes."""
    home.mkdir(parents=True, exist_ok=True)
    path = [
        os.path.dirname(program),
        os.path.dirname(sys.executable),
        os.path.dirname(projects.GIT),
    ]
    env = {
        "HOME": str(home),
        "PATH": os.pathsep.join([*path, os.defpath]),
        "UV_PYTHON": sys.executable,
        "UV_PYTHON_DOWNLOADS": "never",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "POETRY_VIRTUALENVS_CREATE": "false",
        "POETRY_KEYRING_ENABLED": "false",
        "PDM_CHECK_UPDATE": "false",
        "PDM_PYTHON": sys.executable,
    }
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def uv(*arguments, folder):
    run_tool(find_uv_bin(), *arguments, "--no-cache", folder=folder, home=folder.parent / "uv-home")


def pyproject(*dependencies, name="app", python=">=3.11", more=""):
    return (
        f'[project]\nname = "{name}"\nversion = "1.0"\nrequires-python = "{python}"\n'
        f"dependencies = {[*dependencies]}\n{more}\n"
    )


def uv_index(url, name="main", kind="default"):
    return f'[[tool.uv.index]]\nname = "{name}"\nurl = "{url}"\n{kind} = true\n'
