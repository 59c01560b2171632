"""The real pixi, from conda-forge, kept away from every source but those that a test names."""

import os
import subprocess

from filelock import FileLock

from envbuild.engines.conda_tools import install_tool
from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import SILENT
from tests.support.daemons import need


def install_for_run(name, tmp_path_factory):
    """The path of a program from conda-forge. All the processes of a test run share it."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with FileLock(folder / f"{name}.lock"):
        try:
            return install_tool(name, [name], Sources.discover(), SILENT, folder) / "bin" / name
        except UnavailableError as error:
            # Some mirrors of conda-forge have few packages for Arm.
            need("does not offer" not in error.message, f"{name} from conda-forge")
            raise


def name_map(folder, *channels):
    """The manifest's line that keeps pixi from downloading its table of package names."""
    (folder / "names.json").write_text('{"ebtest-module": "ebtest-module"}')
    entries = ", ".join(f'"{channel}" = "names.json"' for channel in channels)
    return f"conda-pypi-map = {{ {entries} }}"


def pixi_lock(pixi, folder, cache):
    env = make_installer_environment(Sources.discover())
    env |= {"PIXI_CACHE_DIR": str(cache), "PIXI_HOME": str(cache), "PIXI_NO_PROGRESS": "true"}
    result = subprocess.run([pixi, "lock"], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder / "pixi.lock"
