"""Locking what is built from source. No script may run: each would leave a mark."""

import io
import json
import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from envbuild.bundles.bundled_packages import find_packages_to_bundle
from envbuild.image.context_folder import collect_package_files
from envbuild.image.prefetch import LockedFileFinder, UnapprovedUrlError, prefetch_locked_files
from envbuild.image.render_context import render, render_untrusted
from envbuild.indexes.http import find_cached_download
from envbuild.locking.update.relock import relock
from envbuild.matrix.tables import load_matrix
from envbuild.model.lock import parse_lock, read_lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import Session
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import SILENT
from tests.support import projects
from tests.support.offline import versions
from tests.support.projects import commit, git, package, write_folder, write_sdist
from tests.support.wheels import Index

TORCH_SCRIPT = "from torch.utils.cpp_extension import CUDAExtension"


@pytest.fixture
def shelf(shelf, blank_machine, tmp_path):
    shelf.add("wheel", "1.0")
    (blank_machine / "bin/git").symlink_to(projects.GIT)
    yield shelf
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def marked(tmp_path):
    def files(name, version="1.0", before="", **more):
        mark = f"open({str(tmp_path / 'ran')!r}, 'w')\n{before}"
        return package(name, version, before=mark, **more)

    return files


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with Index(tmp_path / "served", password="correct-horse-battery") as found:
        yield found


@pytest.fixture
def extension(shelf, marked):
    for release in ("2.0.1", "2.6.0", "2.7.1"):
        shelf.add("torch", release)
    for name, release in (
        *((name, series) for name in ("cuda-nvcc", "cuda-version") for series in ("12.4", "12.6")),
        ("gxx_linux-64", "12.4"),
        ("sysroot_linux-64", "2.28"),
        ("cuda-profiler-api", "12.6"),
        ("cuda-nvml-dev", "12.6"),
        ("ninja", "1.0"),
    ):
        shelf.add_conda(name, release)
    write_sdist(shelf.wheels, "fast", "1.0", marked("fast", before=TORCH_SCRIPT) | {"k.cu": ""})
    return shelf


def members(file):
    with tarfile.open(
        fileobj=io.BytesIO(find_cached_download(file.file, file.sha256).read_bytes())
    ) as archive:
        return {name.removeprefix("source/") for name in archive.getnames()}


def forget_downloads():
    shutil.rmtree(Path(os.environ["ENVBUILD_HOME"], "cache/envbuild/files"))


def test_a_source_is_locked_with_what_it_needs_and_what_builds_it(shelf, marked):
    shelf.add("app", "1.0", requires=["old<2"])
    for name in ("helper", "cython"):
        shelf.add(name, "3.0")
    shelf.add("old", "2.0")
    files = marked("old", before="import numpy, Cython", install_requires=["helper"])
    write_sdist(shelf.wheels, "old", "1.0", files | {"old/fast.pyx": ""})
    lock = shelf.lock("app")
    assert versions(lock) == {"app": "1.0", "helper": "3.0", "pip": "1.0"}
    assert [(file.file, file.layer) for file in lock.sdists] == [("old-1.0.tar.gz", "built")]
    tools = [tool.name for tool in lock.recipes["old"].tools]
    assert tools == ["cython", "numpy", "setuptools", "wheel"]
    assert not lock.compiler
    assert b"shelf" not in lock.dumps()


def test_a_python_with_wheels_is_preferred_to_building_an_older_source(shelf, marked):
    shelf.add("app", "1.0", requires=["lib"])
    shelf.add("lib", "2.0", tag="cp312-cp312-manylinux2014_x86_64")
    for release in ("1.0", "2.0"):
        write_sdist(shelf.wheels, "lib", release, marked("lib", release))
    lock = shelf.lock("app")
    assert (lock.stack.python, versions(lock)["lib"], lock.sdists) == ("3.12", "2.0", ())


def test_a_script_that_a_later_python_cannot_run_gets_an_earlier_one(shelf, marked):
    write_sdist(shelf.wheels, "old", "1.0", marked("old", before="import imp"))
    assert shelf.lock("old").stack.python == "3.11"


def test_a_folder_is_locked_by_content_and_without_what_is_private(shelf, marked, tmp_path):
    shelf.add("plot", "1.0")
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc"
    private = {".env": "A=b", ".git/config": "", "app/deploy": key, "id_rsa": "", "k.pem": ""}
    files = marked("app", extras_require={"show": ["plot"]}) | {"app/secrets/__init__.py": ""}
    locks = []
    for name in ("one", "two"):
        folder = write_folder(tmp_path / name, files | private | {"app.egg-info/PKG-INFO": ""})
        (folder / "outside").symlink_to("/etc/passwd")
        locks.append(shelf.lock(f"{folder}[show]", python="3.12"))
    assert locks[0] == locks[1]
    assert members(locks[0].sdists[0]) == set(files)
    assert (locks[0].requested, versions(locks[0])["plot"]) == (("app",), "1.0")
    assert str(tmp_path).encode() not in locks[0].dumps()


def test_an_editable_folder_is_mounted_and_travels_in_a_bundle(shelf, marked):
    def locked(text):
        return Session(load_matrix(), shelf.sources()).lock(Request.parse([text]), Target())

    write_folder(Path(), marked("app"))
    found, copied = locked("-e ."), locked(".")
    assert (found.lock.recipes["app"].mounted, copied.lock.recipes["app"].mounted) == (".", None)
    assert list(find_packages_to_bundle(found.lock, found.indexes, load_matrix()).enclosed) == [
        "context/layers/built/app-1.0.tar",
    ]


def test_git_is_locked_by_commit_and_fetched_again_by_it(shelf, marked, server):
    files = {f"lib/{path}": text for path, text in marked("app").items()}
    first = commit(server.folder / "repo", files, tag="v1")
    commit(server.folder / "repo", {"lib/later.py": ""})
    wanted = Request.parse([f"git+{server.url}/repo/.git@v1#subdirectory=lib"])
    lock, _, sources = Session(load_matrix(), shelf.sources()).lock(wanted, Target())
    [file] = lock.sdists
    assert file.url == f"git+http://127.0.0.1:{server.server_port}/repo/.git@{first}"
    assert (file.name, file.recipe.subdirectory, members(file)) == ("app", "lib", set(files))
    assert b"horse" not in lock.dumps()
    assert lock.stack.python == "3.10", "the commit is from 2020"
    forget_downloads()
    assert (
        collect_package_files(render(lock, matrix=load_matrix()), sources)[
            "layers/built/app-1.0.tar"
        ].parent.name
        == file.sha256
    )


def test_a_strangers_git_is_contacted_only_once_allowed(shelf, marked, server, monkeypatch):
    server.password = None
    commit(server.folder / "repo", marked("app"))
    lock = shelf.lock(f"git+{server.url}/repo/.git")
    [file] = lock.sdists
    forget_downloads()
    server.requests.clear()
    # The shelf only lists its conda packages.
    monkeypatch.setattr(type(lock), "conda_by_context_path", {})
    with pytest.raises(UnapprovedUrlError, match=r"repo/\.git"):
        prefetch_locked_files(lock, shelf.sources(), SILENT)
    shelf.add("numpy", "2.0")
    assert (
        relock(lock, ["numpy"], Target(), shelf.sources(), matrix=load_matrix()).sdists[0].sha256
        == file.sha256
    )
    assert not server.requests
    allowed = replace(shelf.sources(), wheel_urls=(file.url,))
    assert LockedFileFinder(allowed, None).find(file).parent.name == file.sha256


def test_a_submodule_comes_along(shelf, marked, tmp_path):
    commit(tmp_path / "inner", {"header.h": ""})
    commit(tmp_path / "outer", marked("app"))
    git(tmp_path / "outer", "submodule", "--quiet", "add", "../inner", "third")
    short = commit(tmp_path / "outer", {})[:8]
    [file] = shelf.lock(f"app @ git+file://{tmp_path}/outer@{short}").sdists
    assert "third/header.h" in members(file)
    assert file.url is None


def test_an_archive_keeps_its_url_and_brings_the_sources_that_it_names(shelf, marked, server):
    write_sdist(server.folder, "inner", "2.0", marked("inner", "2.0"))
    needs = [f"inner @ {server.url}/inner-2.0.tar.gz"]
    path = write_sdist(server.folder, "app", "1.0", marked("app", install_requires=needs))
    path.rename(server.folder / "main.tgz")
    lock = shelf.lock(f"{server.url}/main.tgz")
    assert [file.url.rpartition("/")[2] for file in lock.sdists] == ["main.tgz", "inner-2.0.tar.gz"]
    assert b"horse" not in lock.dumps()


@pytest.mark.parametrize("form", ["{}/absent.zip?token=hunter22", "git+{}/absent.git"])
def test_a_failed_download_shows_no_secret(shelf, server, form):
    with pytest.raises(UnavailableError, match="Cannot get") as refusal:
        shelf.lock(form.format(server.url))
    assert "hunter22" not in refusal.value.message
    assert "horse" not in refusal.value.message


def test_a_version_that_only_a_build_tells_meets_any_limit(shelf, tmp_path):
    shelf.add("plugin", "1.0", requires=["app>=3"])
    write_folder(tmp_path / "app", {"setup.py": "setup(name='app', version=ask_git())"})
    assert shelf.lock(str(tmp_path / "app"), "plugin", python="3.12").sdists[0].version == "0"


@pytest.mark.parametrize(
    ("text", "kind", "said"),
    [
        ("./absent", BadInputError, "does not exist"),
        ("./absent.tar.gz", BadInputError, "does not exist"),
        ("./empty", BadInputError, "neither a setup.py nor"),
        ("./broken", BadInputError, "pyproject.toml is not valid"),
        ("./text.zip", BadInputError, "not a zip or tar"),
        ("./torch", BadInputError, "torch cannot be built from source"),
        ("git+file://{}/repo@v9", BadInputError, "no branch, tag or commit 'v9'"),
        ("git+file://{}/repo@--upload-pack=x", BadInputError, "not a branch"),
        ("git+file://{}/absent", UnavailableError, "Cannot get"),
    ],
)
def test_what_cannot_be_built_is_named(shelf, text, kind, said):
    write_folder(Path(), {"empty/a": "", "broken/pyproject.toml": "[", "text.zip": "text"})
    write_folder(Path("torch"), package("torch"))
    commit(Path("repo"), package("app"))
    with pytest.raises(kind, match=said):
        shelf.lock(text.format(Path.cwd()))


def test_an_extension_gets_its_framework_nvcc_and_the_targets_gpus(extension):
    lock = extension.lock(
        "fast", gpu="RTX 4090", constraints=["torch<2.8"], build_env=["NVCC_FLAGS=-O1 -g"]
    )
    recipe = lock.recipes["fast"]
    assert lock.stack.frameworks == {"torch": "2.7.1"}
    assert (recipe.architectures, recipe.variables) == ("8.9", {"NVCC_FLAGS": "-O1 -g"})
    assert {p.name: p.version for p in lock.compiler}["cuda-nvcc"] == "12.6"
    everywhere = extension.lock("fast", "torch==2.7.1", python="3.12").recipes["fast"]
    assert everywhere.architectures == "5.0;6.0;7.0;7.5;8.0;8.6;9.0"


def test_only_devel_keeps_nvcc(extension):
    for devel in (False, True):
        context = render(
            extension.lock("fast", "torch==2.7.1", python="3.12", devel=devel), matrix=load_matrix()
        )
        last = context.files["Dockerfile"].decode().rpartition("\nFROM ")[2]
        assert (last.startswith("nvcc"), "CUDA_HOME" in last) == (devel, devel)


def test_where_no_nvcc_can_be_had_the_base_must_bring_it(extension):
    with pytest.raises(BadInputError, match=r"none for CUDA 11\.7") as refusal:
        extension.lock("fast", "torch==2.0.1", python="3.11")
    assert "--base" in refusal.value.hint
    lock = extension.lock("fast", "torch==2.0.1", python="3.11", gpu="RTX 4090", base="mine:devel")
    assert (lock.compiler, lock.recipes["fast"].architectures) == ((), "8.6")
    lock = extension.lock("fast", "torch==2.0.1", python="3.11", build_env=["FORCE_CUDA=0"])
    assert (lock.recipes["fast"].cuda, lock.recipes["fast"].architectures) == ("optional", None)


def test_another_framework_release_brings_its_own_nvcc_for_the_same_gpus(extension):
    lock = extension.lock("fast", "torch==2.7.1", python="3.12", gpu="T4")
    older = relock(lock, ["torch==2.6.0"], Target(), extension.sources(), matrix=load_matrix())
    assert {p.name: p.version for p in older.compiler}["cuda-nvcc"] == "12.4"
    assert older.recipes["fast"].architectures == "7.5"


def test_a_change_may_be_a_folder(shelf, marked, tmp_path):
    shelf.add("app", "1.0")
    folder = write_folder(tmp_path / "fix", marked("app", "1.1"))
    changed = relock(
        shelf.lock("app"), [str(folder)], Target(), shelf.sources(), matrix=load_matrix()
    )
    assert [(file.name, file.version) for file in changed.sdists] == [("app", "1.1")]
    assert "app" not in versions(changed)
    assert changed.recipes["app"].tools


def test_the_network_is_opened_only_to_a_package_that_is_built(extension):
    assert (
        extension.lock("fast", "torch==2.7.1", python="3.12", build_network=["Fast"])
        .recipes["fast"]
        .network
    )
    with pytest.raises(BadInputError, match="torch, which is not built from source"):
        extension.lock("fast", "torch==2.7.1", python="3.12", build_network=["torch"])


@pytest.fixture
def sample(request):
    return request.config.rootpath / "tests/samples/lock-1-sources.json"


def test_a_lock_with_sources_opens_whole(sample):
    assert read_lock(sample).dumps() == sample.read_bytes()


def test_no_step_from_a_script_on_has_the_sources_secret(sample):
    whole = render(read_lock(sample), matrix=load_matrix()).files["Dockerfile"].decode()
    steps = [step for step in whole.split("\nRUN ") if 'build_wheel.py"' in step]
    assert len(steps) == 2
    for text in (*(step.partition("\n\n")[0] for step in steps), whole.partition("AS built\n")[2]):
        assert "id=sources" not in text.rpartition("# Built packages")[2]
    assert (
        b"secret,id"
        not in render_untrusted(read_lock(sample), load_matrix())[1].files["Dockerfile"]
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("requires", ["x @ git+https://g.example/x"]),
        ("requires", ["--index-url=https://g.example"]),
        ("requires", ["x\n./y"]),
        ("subdirectory", "a/../../b"),
        ("mounted", "/etc"),
        ("architectures", "8.9 $(id)"),
        ("variables", {"A B": "c"}),
        ("origin", "git"),
    ],
)
def test_a_strangers_recipe_is_checked(sample, key, value):
    lock = json.loads(sample.read_bytes())
    lock["sdists"][0]["recipe"][key] = value
    with pytest.raises(BadInputError, match="not a valid lock"):
        parse_lock(json.dumps(lock), "it")
