"""The locks that a build matrix keeps in the repository. Only the builds are left out."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec import structs

from envbuild.certification.certify_project import Certification
from envbuild.certification.fleet import protocol
from envbuild.certification.fleet.project_archive import unpack_fleet_archive, write_fleet_archive
from envbuild.certification.run.build_job import ResultEvent
from envbuild.indexes.local_folders import find_local_conda_package, sha256_of
from envbuild.model.lock import read_lock
from envbuild.util.errors import BadInputError
from tests.support.offline import Shelf
from tests.support.projects import package, write_folder
from tests.support.wheels import Index, write_wheel

FOLDER = Path("envbuild.locks")
T4 = '[[targets]]\ngpu = "T4"\n'


def write_project(matrix="lib = [1, 2]", keys='requires = ["tool"]', targets=T4, name="envbuild"):
    table = f"[matrix]\n{matrix}\n" if matrix else ""
    Path(f"{name}.toml").write_text(f'python = "3.12"\n{keys}\n{targets}{table}')


def versions(lock):
    added = ("pip", "numpy", "setuptools")
    return {entry.name: entry.version for entry in lock.distributions if entry.name not in added}


def read_files():
    return {
        path.name: path.read_bytes() for path in Path().rglob("*.lock") if "out" not in path.parts
    }


@pytest.fixture
def certify(cli, monkeypatch):
    """Run ``certify`` with an executor that passes every cell. Give the reply and the jobs."""

    class Executor:
        engine = None

        def list_gpus(self):
            return ()

        def run_jobs(self, jobs):
            for job in jobs:
                seen.update(dict.fromkeys(job.cell_ids, job))
                yield from (ResultEvent(structs.replace(c, status="passed")) for c in job.cells)

    seen = {}
    start = contextmanager(lambda *_: iter([Executor()]))
    monkeypatch.setattr(Certification, "start_local_executor", start)

    def certify(*arguments, code=0):
        seen.clear()
        reply = cli("certify", "--no-cache", "-o", "out", "--json", *arguments)
        assert reply.code == code, reply.err
        return reply, dict(seen)

    return certify


@pytest.fixture
def built(certify):
    """The versions that ``certify`` builds for each cell."""
    return lambda *flags: {id: versions(job.lock) for id, job in certify(*flags)[1].items()}


@pytest.fixture
def lock(cli):
    def lock(*arguments, code=0):
        reply = cli("lock", "--json", *arguments)
        assert reply.code == code, reply.err
        return reply.json

    return lock


@pytest.fixture
def locked(shelf, lock, monkeypatch, tmp_path):
    """A fresh clone of a locked project. Every package has had a newer release since."""
    for name, version in (("lib", "1.0"), ("lib", "2.0"), ("tool", "1.0"), ("extra", "1.0")):
        shelf.add(name, version)
    write_project()
    lock()
    for name, version in (("lib", "1.1"), ("lib", "2.1"), ("tool", "1.1")):
        shelf.add(name, version)
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "clone"))
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path / "empty"))
    return read_files()


OLD = {"lib1-t4": {"lib": "1.0", "tool": "1.0"}, "lib2-t4": {"lib": "2.0", "tool": "1.0"}}
NEW = {"lib1-t4": {"lib": "1.1", "tool": "1.1"}, "lib2-t4": {"lib": "2.1", "tool": "1.1"}}


def test_a_fresh_clone_and_its_shards_build_what_was_locked(locked, built, lock, tmp_path):
    assert sorted(locked) == ["envbuild.lock", "lib1.lock", "lib2.lock"]
    assert not any(str(tmp_path.parent).encode() in content for content in locked.values())
    assert built() == built("--locked") == OLD
    assert built("--locked", "--shard", "1/2") | built("--locked", "--shard", "2/2") == OLD
    assert built("--upgrade") == NEW
    report = lock()
    assert [(i["lock"], i["cells"], i["written"]) for i in report["images"]] == [
        ("envbuild.locks/lib1.lock", ["lib1-t4"], False),
        ("envbuild.locks/lib2.lock", ["lib2-t4"], False),
    ]
    assert lock("--check") == report
    assert read_files() == locked


def test_a_changed_project_keeps_its_pins_and_only_lock_writes(locked, certify, built, lock):
    write_project(keys='requires = ["tool", "extra"]')
    assert built() == {cell: found | {"extra": "1.0"} for cell, found in OLD.items()}
    for flags in ((), ("--dry-run",)):
        reply, jobs = certify("--locked", *flags, code=1)
        assert "lib1.lock is out of date: requirements: added extra" in reply.err
        assert jobs == {}
    lock("--check", code=1)
    assert read_files() == locked
    assert [[c["name"] for c in image["changes"]] for image in lock()["images"]] == [["extra"]] * 2
    assert built("--locked")["lib1-t4"] == OLD["lib1-t4"] | {"extra": "1.0"}


def test_upgrades_move_every_lock_that_has_the_package(locked, built, lock):
    assert "has no package" in lock("--upgrade-package", "lob", code=2)["error"]["message"]
    lock("--upgrade-package", "LIB")
    assert built("--locked") == {cell: found | {"tool": "1.0"} for cell, found in NEW.items()}
    assert read_files()["envbuild.lock"] == locked["envbuild.lock"]
    lock("--upgrade")
    assert built("--locked") == NEW
    assert versions(read_lock(Path("envbuild.lock"))) == {"tool": "1.1"}


def test_a_new_value_starts_from_the_projects_lock(locked, certify, built, lock):
    write_project('lib = [1, "latest"]')
    assert "lib.latest.lock does not exist" in certify("--locked", code=1)[0].err
    expected = {"lib1-t4": OLD["lib1-t4"], "lib.latest-t4": {"lib": "2.1", "tool": "1.0"}}
    assert built() == expected
    (FOLDER / "notes.txt").write_text("mine")
    assert lock()["removed"] == ["envbuild.locks/lib2.lock"]
    assert built("--locked") == expected
    assert read_files()["lib1.lock"] == locked["lib1.lock"]
    assert (FOLDER / "notes.txt").exists()


def test_locks_that_no_cell_uses_fail_the_check_and_are_removed(locked, lock):
    write_project(matrix="")
    assert "No cell uses" in lock("--check", code=1)["error"]["message"]
    assert len(lock()["removed"]) == 2
    assert not FOLDER.exists()
    lock("--check")


def test_two_project_files_keep_their_locks_apart(locked, built, lock):
    write_project("lib = 1", 'requires = ["extra"]', name="nightly")
    assert lock("--project", "nightly.toml")["removed"] == []
    assert read_files().items() > locked.items()
    assert lock()["removed"] == []
    assert sorted(read_files().keys() - locked.keys()) == ["nightly_lib1.lock"]
    assert built("nightly.toml", "--locked")["lib1-t4"]["lib"] == "1.1"
    assert built("--locked") == OLD


def test_without_a_matrix_the_projects_lock_is_used(locked, built, certify):
    write_project(matrix="")
    assert built() == built("--locked", "--gpu", "T4") == {"t4": {"tool": "1.0"}}
    Path("envbuild.lock").unlink()
    assert "envbuild.lock does not exist" in certify("--locked", code=1)[0].err


def test_a_combination_that_conflicts_changes_no_lock(locked, lock, shelf):
    shelf.add("lib", "3.0", requires=["tool<1"])
    write_project("lib = [1, 3]")
    error = lock("--upgrade", code=1)["error"]
    assert "lib 3: " in error["message"]
    assert "exclude" in error["hint"]
    assert read_files() == locked


def test_a_badly_merged_lock_is_named_before_anything_runs(locked, certify, lock):
    (FOLDER / "lib2.lock").write_bytes(b"<<<<<<< HEAD\n" + locked["lib2.lock"])
    assert "envbuild.locks/lib2.lock" in certify(code=2)[0].err
    assert "envbuild.locks/lib2.lock" in lock(code=2)["error"]["message"]


@pytest.mark.parametrize("other", [["--upgrade"], ["--image", "app"]])
def test_locked_contradicts(certify, other):
    assert "contradict" in certify("--locked", *other, code=2)[0].err


def test_editing_the_projects_code_keeps_the_locks_and_builds_the_new_code(shelf, certify, lock):
    shelf.add("lib", "1.0")
    shelf.add("wheel", "1.0")
    write_folder(Path(), package("mine") | {"mine.py": "a = 1"})
    write_project("lib = 1", 'requires = ["."]')
    lock()
    [before] = certify("--locked")[1]["lib1-t4"].lock.sdists
    Path("mine.py").write_text("a = 2")
    [after] = certify("--locked")[1]["lib1-t4"].lock.sdists
    assert before.sha256 != after.sha256


def test_a_framework_stays_at_its_locked_release_until_it_is_upgraded(shelf, built, lock):
    for release in ("2.7.0", "2.7.1"):
        shelf.add("torch", release, tag="cp312-cp312-manylinux_2_28_x86_64")
    write_project('torch = "2.7.0"', keys="")
    assert lock()["lock"] is None
    # As if it had been locked before 2.7.1 came out.
    (FOLDER / "torch2.7.0.lock").rename(FOLDER / "torch2.7.lock")
    write_project('torch = "2.7"', keys="")
    assert built() == {"torch2.7-t4": {"torch": "2.7.0"}}
    lock()
    assert built("--locked") == {"torch2.7-t4": {"torch": "2.7.0"}}
    lock("--upgrade-package", "torch")
    assert built("--locked") == {"torch2.7-t4": {"torch": "2.7.1"}}


def test_targets_that_share_no_stack_get_a_lock_each(shelf, certify, lock):
    for name in ("cupy-cuda11x", "cupy-cuda13x"):
        shelf.add(name, "13.6.0", tag="cp312-cp312-manylinux_2_28_x86_64")
    shelf.add("cuda-toolkit", "13.0.1")
    shelf.add_conda("cudatoolkit", "11.3.1")
    targets = f'{T4}driver = "470"\n[[targets]]\ngpu = "RTX 5090"\n'
    write_project("cupy = 13", 'requires = ["cupy==13.6.0"]', f'{T4}driver = "470"\n')
    lock()
    write_project("cupy = 13", 'requires = ["cupy==13.6.0"]', targets)
    assert "envbuild.lock is left as it is: no one stack fits all targets." in lock()["warnings"]
    lock("--check")
    assert sorted(read_files()) == ["cupy13+rtx5090.lock", "cupy13.lock", "envbuild.lock"]
    [job] = certify("--locked", "--gpu", "RTX 5090")[1].values()
    assert job.lock.stack.cuda == "13.0"


def test_an_axis_sets_aside_only_its_own_version_in_another_tools_lock(locked, shelf, built):
    shutil.rmtree(FOLDER)
    Path("envbuild.lock").unlink()
    entries = "".join(
        f'[[packages]]\nname = "{name}"\nversion = "1.0"\n[[packages.wheels]]\n'
        f'url = "{path.as_uri()}"\nhashes = {{sha256 = "{sha256_of(path)}"}}\n'
        for name in ("lib", "tool")
        for path in shelf.wheels.glob(f"{name}-1.0-*")
    )
    Path("pylock.toml").write_text(f'lock-version = "1.0"\ncreated-by = "test"\n{entries}')
    write_project("lib = 2", 'requires = ["-r pylock.toml"]')
    assert built() == {"lib2-t4": {"lib": "2.1", "tool": "1.0"}}


def test_a_requirements_file_reaches_the_cells_and_their_results(locked, certify, built):
    write_project(keys='requires = ["-r needs.txt"]')
    Path("needs.txt").write_text("tool==1.1\nlib==1.0\n")
    assert built() == {cell: found | {"tool": "1.1"} for cell, found in OLD.items()}
    before = certify("--dry-run")[0].json["cells"][0]["question"]
    Path("needs.txt").write_text("tool==1.0\n")
    assert certify("--dry-run")[0].json["cells"][0]["question"] != before


def on_a_worker(job, folder):
    write_fleet_archive([job], folder / "files.tar")
    return unpack_fleet_archive(folder / "files.tar", job, folder / "worker").indexes


def test_the_projects_indexes_reach_a_worker_and_the_machines_do_not(shelf, certify, tmp_path):
    write_wheel(Path("wheels"), "lib", "1.0")
    with Index(tmp_path / "index") as index:
        index.add("tool", "1.0")
        keys = f'requires = ["tool"]\nfind-links = ["wheels", "{index.url}/tool/"]'
        write_project("lib = 1", keys)
        job = certify()[1]["lib1-t4"]
    indexes = on_a_worker(job, tmp_path)
    assert indexes.list_urls() == [f"{index.url}/tool/", (tmp_path / "worker/wheels").as_uri()]
    assert [path.name[:7] for path in (tmp_path / "worker/wheels").iterdir()] == ["lib-1.0"]


@pytest.mark.parametrize(
    "key",
    [
        'extra-index-url = ["http://me:hunter22@127.0.0.1:9/simple"]',
        'channels = ["http://127.0.0.1:9/t/hunter22/team"]',
    ],
)
def test_a_login_in_the_project_counts_among_those_sent_to_workers(
    shelf, certify, monkeypatch, key
):
    def refuse(address, tls, progress, urls):
        raise BadInputError(f"{sum('hunter22' in url for url in urls)} login")

    monkeypatch.setattr(protocol, "parse_scheduler_link", refuse)
    write_project('python = "3.12"', key)
    assert "1 login" in certify("--scheduler", "127.0.0.1", code=2)[0].err


def test_an_axis_of_a_conda_package_stays_in_conda_and_reaches_a_worker(shelf, certify, tmp_path):
    private = Shelf(tmp_path / "private")
    private.add_conda_file("solver", {"bin/solver": b""})
    channel = private.channel.rename(tmp_path / "team")
    shelf.add("solver", "1.0")
    write_project("solver = 1", f'conda = ["solver>=2"]\nchannels = ["{channel}"]')
    job = certify()[1]["solver1-t4"]
    assert versions(job.lock) == {}
    [solver] = [found for found in job.lock.conda if found.name == "solver"]
    sources = on_a_worker(job, tmp_path).with_machine_settings()
    path = find_local_conda_package(sources, solver.subdir, solver.file, solver.channel)
    assert path.is_relative_to(tmp_path / "worker")
