"""ENVBUILD_HOME may be a scratch folder that also holds the user's own files."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from envbuild.engines import conda_tools, embedded_engine
from envbuild.indexes.http import find_cached_download
from envbuild.indexes.settings import Sources
from envbuild.matrix.user_overlay import overlay_path
from envbuild.util.errors import UnavailableError
from envbuild.util.paths import cache_dir, data_dir
from envbuild.util.progress import SILENT
from envbuild.util.scratch_folders import scratch_folder

USERS_FILES = [
    "cache/logs/build-20240101.log",
    "cache/work/thesis/chapter.tex",
    "cache/work/scratch-notes/todo.txt",
    "cache/uv/wheels-v5/numpy",
    "cache/conda/pkgs/urls.txt",
    "cache/apt/archives/lock",
    "cache/files/results.csv",
    "cache/metadata/labels.json",
    "cache/secrets/sources-list",
]


@pytest.fixture
def scratch():
    return Path(os.environ["ENVBUILD_HOME"])


def write_old_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    for place in (path, path.parent):
        os.utime(place, (0, 0))


@pytest.mark.parametrize("command", ["prune", "prune --all", "render app --python 3.12 -o out"])
def test_the_users_files_stay(cli, shelf, scratch, command):
    shelf.add("app", "1.0")
    for name in USERS_FILES:
        write_old_file(scratch / name)
    assert cli(*command.split()).code == 0
    assert [name for name in USERS_FILES if not (scratch / name).exists()] == []


def test_prune_all_removes_envbuilds_own_caches(cli):
    own = [cache_dir(name) / "entry" for name in ("uv", "files", "logs", "stubs")]
    for path in own:
        path.write_text("cached")
    cli("prune")
    assert all(path.exists() for path in own)
    cli("prune", "--all")
    assert not any(path.exists() for path in own)


def test_a_cache_that_is_a_link_to_the_users_own_is_not_emptied(cli, tmp_path):
    write_old_file(tmp_path / "wheel")
    link = cache_dir("uv")
    link.rmdir()
    link.symlink_to(tmp_path)
    assert cli("prune", "--all").code == 0
    assert (tmp_path / "wheel").exists()


def test_prune_leaves_the_scratch_folder_of_a_long_run(cli):
    with scratch_folder() as folder:
        os.utime(folder.parent, (0, 0))
        cli("prune")
        assert folder.exists()


def test_a_stored_overlay_is_found_and_kept(cli, scratch, request):
    stored = scratch / "cache/matrix-overlay.json"
    stored.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(request.config.rootpath / "tests/samples/overlay-1.json", stored)
    cli("prune", "--all")
    assert overlay_path().read_bytes() == stored.read_bytes()


def test_a_source_archive_that_an_earlier_release_cached_is_found(scratch):
    sha256 = hashlib.sha256(b"mine").hexdigest()
    write_old_file(stored := scratch / "cache/files" / sha256 / "app-1.0.tar.gz")
    assert find_cached_download(stored.name, sha256) == stored


def test_a_tool_is_not_installed_over_a_folder_of_the_users(shelf, scratch):
    write_old_file(mine := scratch / "data/tools/python/notes.txt")
    with pytest.raises(UnavailableError, match="envbuild did not make it"):
        conda_tools.install_tool("python", ["python 3.12.*"], Sources.discover(), SILENT)
    assert mine.exists()


def test_the_embedded_engine_does_not_empty_a_folder_of_the_users(scratch, tmp_path):
    write_old_file(mine := scratch / "data/engine/run/output.txt")
    with pytest.raises(UnavailableError, match="envbuild did not make it"):
        embedded_engine.configure_podman(tmp_path, data_dir("engine"))
    assert mine.exists()
