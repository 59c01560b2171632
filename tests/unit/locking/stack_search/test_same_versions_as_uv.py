"""A lock has the versions that uv chooses, and names each one that the target or a cap forces."""

import random
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

from envbuild.locking.solvers.interface import ConflictError
from envbuild.locking.solvers.uv_solver import UvSolver
from envbuild.locking.update.relock import relock
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError, UnavailableError
from tests.support.marks import large
from tests.support.projects import package, write_folder, write_sdist
from tests.support.wheels import Handler, Index

LINUX = "manylinux2014_x86_64"


@pytest.fixture
def index(tmp_path):
    """An index on loopback. No script of its sdists may run: each would leave a mark."""
    with Index(tmp_path / "index") as found:
        for name in ("pip", "numpy", "setuptools", "wheel"):
            found.add(name, "1.0")
        yield found
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def lock(shelf, index):
    def run(*requirements, settings=None, **pins):
        given = {"index_url": index.url, "no_index": False, "find_links": ()} | (settings or {})
        return shelf.lock(*requirements, sources=shelf.sources(**given), **pins)

    return run


def add_sdist(index, name, version, requires=(), *, static=False, files=None):
    """With ``static``, even uv can read its requirements without running its script."""
    mark = f"open({str(index.folder.parent / 'ran')!r}, 'w')"
    members = package(name, version, before=mark, install_requires=list(requires)) | (files or {})
    if static:
        lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
        members["PKG-INFO"] = "\n".join(lines + [f"Requires-Dist: {text}" for text in requires])
    return write_sdist(index.folder / name, name, version, members)


def locked_versions(lock):
    return {file.name: file.version for file in lock.distributions}


def uv_versions(index, requirements, python):
    command = [find_uv_bin(), "pip", "compile", "-", "--format=pylock.toml", "--no-cache"]
    command += [f"--python={sys.executable}", f"--python-version={python}"]
    command += ["--python-platform=x86_64-manylinux_2_36", f"--default-index={index.url}"]
    result = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    if result.returncode != 0:
        assert "No solution found" in result.stderr
        return None
    return {entry["name"]: entry["version"] for entry in tomllib.loads(result.stdout)["packages"]}


def fill_at_random(index, chance):
    """Add packages whose releases are wheels, sdists or both, and return some requirements."""
    names = [f"lib{letter}" for letter in "abcdef"]
    ranges = ["", "", "", ">=2", "<3", "!=2.0", ">=3.0rc1", "<2"]
    for place, name in enumerate(names):
        for release in chance.sample(["1.0", "1.5", "2.0", "2.1b1", "3.0rc1", "3.0", "4.0a1"], 5):
            later = [*names[place + 1 :], "numpy"]
            needs = chance.sample(later, min(len(later), chance.randint(0, 2)))
            needs = [other + chance.choice(ranges) for other in needs]
            form = chance.choice(["wheel", "wheel", "sdist", "sdist", "both", "other Python"])
            if form != "wheel":
                add_sdist(index, name, release, needs, static=True)
            if form != "sdist":
                tag = f"cp311-cp311-{LINUX}" if form == "other Python" else "py3-none-any"
                index.add(name, release, requires=needs, tag=tag)
    return [name + chance.choice(ranges[:5]) for name in chance.sample(names[:4], 2)]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=large) for seed in range(8, 16))]
)
def test_every_version_is_uvs_or_is_named_as_forced(index, lock, seed):
    chance = random.Random(seed)
    for release in ("1.26", "2.0", "3.0"):
        index.add("numpy", release)
    for release in ("2.2.2", "2.7.1", "2.8.0"):
        index.add("torch", release)
    wanted = fill_at_random(index, chance)
    # The last two are forced: by the GPU, and by the matrix's cap on NumPy.
    framework, gpu = [(None, None), ("torch", "T4"), ("torch", "P100"), ("torch<2.3", "T4")][
        seed % 4
    ]
    if framework:
        wanted.insert(chance.randint(0, 2), framework)
    expected = uv_versions(index, wanted, "3.12")
    if expected is None:
        with pytest.raises(ConflictError):
            lock(*wanted, gpu=gpu, python="3.12")
        return
    found = lock(*wanted, gpu=gpu, python="3.12")
    versions = locked_versions(found)
    differing = {name for name in expected.keys() & versions if versions[name] != expected[name]}
    if seed % 4 < 3:
        assert differing == ({"torch"} if gpu == "P100" else set())
        assert expected.keys() <= versions.keys()
    notes = " ".join(found.notes)
    for name in differing:
        assert f"{name} is {versions[name]}," in notes or f"{name} {versions[name]} (not" in notes


@pytest.mark.parametrize("python", [None, "3.9", "3.12"])
def test_a_release_is_not_passed_over_for_an_sdist_below_it(index, lock, python):
    index.add("hydra", "0.11")
    index.add("hydra", "1.3", requires=["antlr==4.9.*", "jit"])
    index.add("antlr", "4.13")
    add_sdist(index, "antlr", "4.9.3", ["helper"])
    index.add("helper", "1.0")
    index.add("jit", "0.9b1")
    add_sdist(index, "jit", "0.8")
    found = lock("hydra", python=python)
    expected = {"hydra": "1.3", "antlr": "4.9.3", "jit": "0.8", "helper": "1.0"}
    assert expected.items() <= locked_versions(found).items()
    assert found.notes == ()


def test_python_is_one_on_which_the_dependencies_have_wheels(index, lock):
    index.add("app", "1.0", requires=["jit"])
    index.add("jit", "0.61rc1", tag=f"cp315-cp315-{LINUX}")
    index.add("jit", "0.60", tag=f"cp313-cp313-{LINUX}")
    add_sdist(index, "jit", "0.60")
    found = lock("app")
    assert (found.stack.python, locked_versions(found)["jit"], found.sdists) == ("3.13", "0.60", ())


def test_an_old_python_is_taken_where_only_it_has_the_latest_release(index, lock):
    index.add("app", "0.1")
    index.add("app", "2.0", tag=f"cp39-cp39-{LINUX}")
    found = lock("app")
    assert (found.stack.python, locked_versions(found)["app"]) == ("3.9", "2.0")


def test_an_old_python_is_not_taken_just_because_an_old_release_builds_nothing(index, lock):
    index.add("app", "0.1")
    index.add("app", "2.0", requires=["fast"], python=">=3.10")
    index.add("fast", "1.0", tag=f"cp38-cp38-{LINUX}")
    add_sdist(index, "fast", "1.0")
    assert locked_versions(lock("app"))["app"] == "2.0"


def test_what_an_older_python_costs_is_said(index, lock):
    index.add("numpy", "2.0", python=">=3.13")
    index.add("fast", "1.0", tag=f"cp312-cp312-{LINUX}")
    add_sdist(index, "fast", "1.0")
    [note] = lock("numpy", "fast").notes
    assert note.startswith("Python 3.12 was chosen")
    assert "numpy 1.0 (not 2.0)" in note


def test_an_sdist_for_a_later_python_is_passed_over(index, lock):
    index.add("app", "1.0")
    index.add("app", "2.0", tag=f"cp313-cp313-{LINUX}", python=">=3.13")
    add_sdist(index, "app", "2.0")
    assert locked_versions(lock("app", python="3.12"))["app"] == "1.0"


def test_an_sdists_old_style_requirements_are_kept(index, lock):
    for name in ("dep", "pytz"):
        index.add(name, "1.8")
    add_sdist(index, "app", "1.0", files={"app.egg-info/requires.txt": "dep>=1.7.*\npytz>dev\n"})
    assert {"dep", "pytz"} <= locked_versions(lock("app", python="3.12")).keys()


def test_compiled_code_from_before_this_python_is_refused_and_not_replaced(index, lock):
    index.add("fast", "0.1")
    index.add("fast", "1.0", tag=f"cp38-cp38-{LINUX}")
    add_sdist(index, "fast", "1.0", files={"fast.c": ""})
    index.add("fast", "2.0", tag=f"cp312-cp312-{LINUX}")
    with pytest.raises(ConflictError, match=r"fast 1\.0 has wheels up to Python 3\.8"):
        lock("fast<2", python="3.12")


def test_an_sdist_that_cannot_be_read_is_named_and_not_replaced(index, lock):
    index.add("app", "1.0")
    add_sdist(index, "app", "2.0").write_text("damaged")
    with pytest.raises(BadInputError, match=r"app-2\.0\.tar\.gz .*cannot be built"):
        lock("app", python="3.12")


def test_an_sdists_url_requirement_is_not_taken_from_the_index(index, lock):
    index.add("clip", "1.0")
    add_sdist(index, "app", "1.0", [f"clip @ {index.url}/elsewhere/clip-2.0.tar.gz"])
    with pytest.raises(BadInputError, match="clip @ http"):
        lock("app", python="3.12")
    assert not any("elsewhere" in path for path in index.requests)
    write_folder(Path("clip"), package("clip", "2.0"))
    assert lock("app", "./clip", python="3.12").recipes["clip"].origin == "local"


def test_a_frameworks_dependency_keeps_to_its_wheels_and_says_so(index, lock):
    index.add("torch", "2.8.0", requires=["fast"])
    index.add("fast", "1.0", tag=f"cp39-cp39-{LINUX}")
    index.add("fast", "2.0", tag=f"cp312-cp312-{LINUX}")
    add_sdist(index, "fast", "2.0", files={"fast.c": ""})
    [note] = lock("torch==2.8.0", python="3.9").notes
    assert note.startswith("fast is 1.0, where uv would choose 2.0: that has no wheel for Python")


def test_each_forced_change_is_printed_with_its_reason(cli, shelf):
    for torch, triton in (("2.7.1", "3.3"), ("2.8.0", "3.4")):
        shelf.add("torch", torch, requires=[f"triton=={triton}"])
        shelf.add("triton", triton)
    said = " ".join(cli("render", "torch", "--gpu", "P100", "-o", "context").out.split())
    assert "torch is 2.7.1, where uv would choose 2.8.0: torch 2.8.0" in said
    assert "no kernels for the P100" in said
    assert "triton 3.3 (not 3.4)" in said


def test_a_cap_is_named_as_the_reason(index, lock):
    index.add("torch", "2.2.2")
    index.add("numpy", "2.0")
    assert lock("torch==2.2.2", "numpy").notes[:1] == (
        "numpy is 1.0, where uv would choose 2.0: torch 2.2.2 needs numpy<2.",
    )


def test_a_framework_that_nobody_named_does_not_push_its_user_back(index, lock):
    for release in ("2.7.1", "2.8.0"):
        index.add("torch", release)
    index.add("app", "1.0", requires=["kernels"])
    index.add("kernels", "0.1", requires=["torch"])
    index.add("kernels", "2.0", requires=["torch==2.7.1"])
    versions = locked_versions(lock("app", gpu="T4", python="3.12"))
    assert (versions["kernels"], versions["torch"]) == ("2.0", "2.7.1")


@pytest.mark.parametrize("named", [(), ("tensorflow",)])
def test_a_pin_on_a_frameworks_other_name_holds(index, lock, shelf, named):
    for release in ("2.10.1", "2.11.1"):
        index.add("tensorflow", release)
        index.add("tensorflow-gpu", release)
    index.add("nvidia-cuda-nvcc-cu11", "11.8.89")
    shelf.add_conda("cudatoolkit", "11.2.2")
    shelf.add_conda("cudnn", "8.1.0.77")
    index.add("app", "1.0", requires=["tensorflow-gpu<2.11"])
    versions = locked_versions(lock("app", *named, python="3.10", cuda="11.2"))
    assert (versions["tensorflow"], "tensorflow-gpu" in versions) == ("2.10.1", False)
    if named:
        index.add("app", "2.0", requires=["tensorflow-gpu>=2.11"])
        found = lock("app", "tensorflow==2.10.1", python="3.10")
        assert locked_versions(found)["app"] == "1.0"
        assert "app 2.0 needs tensorflow-gpu>=2.11" in " ".join(found.notes)


@pytest.mark.parametrize(("stated", "python"), [(">=3.9,<3.12", "3.11"), ("==3.10.*", "3.10")])
def test_a_folders_requires_python_holds(index, lock, stated, python):
    write_folder(Path("app"), package("app", python_requires=stated))
    assert lock("./app").stack.python == python


def test_python_2_takes_the_newest_release_even_as_an_sdist(index, lock):
    for name in ("pip", "setuptools", "wheel", "app"):
        index.add(name, "1.1", tag="py2-none-any")
    add_sdist(index, "app", "2.0")
    assert locked_versions(lock("app", python="2.7"))["app"] == "2.0"


def test_a_package_added_to_a_lock_is_not_passed_over_either(shelf):
    shelf.add("wheel", "1.0")
    shelf.add("hydra", "0.11")
    shelf.add("hydra", "1.3", requires=["antlr"])
    write_sdist(shelf.wheels, "antlr", "4.9", package("antlr", "4.9"))
    changed = relock(
        shelf.lock("numpy", python="3.12"),
        ["hydra"],
        Target(),
        shelf.sources(),
        matrix=load_matrix(),
    )
    assert (locked_versions(changed)["hydra"], list(changed.recipes)) == ("1.3", ["antlr"])


def test_an_sdist_that_the_locks_stack_rules_out_gives_way_to_a_wheel(shelf):
    for name, release in (("wheel", "1.0"), ("torch", "2.2.2"), ("numpy", "2.0"), ("app", "1.0")):
        shelf.add(name, release)
    write_sdist(shelf.wheels, "app", "2.0", package("app", "2.0", install_requires=["numpy>=2"]))
    changed = relock(
        shelf.lock("torch==2.2.2", python="3.12"),
        ["app"],
        Target(),
        shelf.sources(),
        matrix=load_matrix(),
    )
    assert locked_versions(changed)["app"] == "1.0"


def test_under_first_index_an_sdist_counts_and_a_later_index_does_not(index, lock, tmp_path):
    index.add("app", "9.0")
    index.add("lib", "9.0")
    with Index(tmp_path / "private", password="open-sesame") as private:
        private.add("app", "1.0")
        add_sdist(private, "app", "2.0", ["lib"])
        private.add("lib", "1.0")
        add_sdist(private, "lib", "0.5")
        settings = {"extra_index_urls": (private.url,), "first_index": True}
        versions = locked_versions(lock("app", python="3.12", settings=settings))
    assert (versions["app"], versions["lib"]) == ("2.0", "1.0")


def test_a_compiled_wheel_on_a_later_index_beats_a_pure_one_as_with_pip(index, lock, tmp_path):
    compiled = index.add("fast", "1.0", tag=f"cp312-cp312-{LINUX}")
    with Index(tmp_path / "extra") as extra:
        extra.add("fast", "1.0")
        found = lock("fast", python="3.12", settings={"extra_index_urls": (extra.url,)})
    assert compiled.name in [wheel.file for wheel in found.wheels]


def test_older_pythons_are_not_solved_for_if_the_newest_has_everything(index, lock, monkeypatch):
    index.add("torch", "2.8.0")
    index.add("app", "1.0", requires=["torch"])
    solved = []
    solve = UvSolver.solve
    monkeypatch.setattr(UvSolver, "solve", lambda *args: solved.append(args[1]) or solve(*args))
    assert lock("app", gpu="T4").stack.frameworks == {"torch": "2.8.0"}
    assert len(solved) <= 6


@large
def test_an_index_that_allows_no_caching_is_not_read_again_for_each_solve(lock, tmp_path):
    with Index(tmp_path / "mirror", password="open-sesame") as mirror:
        libraries = [f"lib{number}" for number in range(30)]
        for name in ("pip", *libraries):
            mirror.add(name, "1.0")
        mirror.add("app", "1.0", requires=libraries)
        assert len(lock("app", settings={"index_url": mirror.url}).wheels) == 32
        # Once by envbuild, and twice by uv, which solves three times.
        assert mirror.requests.count("/lib0/") == 3
        mirror.add("lib0", "2.0")
        later = lock("app", python="3.12", settings={"index_url": mirror.url})
    assert locked_versions(later)["lib0"] == "2.0"


class Forbidding(Handler):
    def send_head(self):
        self.send_error(403)


@pytest.mark.parametrize("status", ["401", "403"])
def test_a_refused_login_does_not_give_the_public_package_of_that_name(
    index, lock, tmp_path, status
):
    index.add("internal", "1.0")
    (Path.home() / ".netrc").write_text("machine 127.0.0.1 login user password expired")
    with Index(tmp_path / "private", password="open-sesame") as private:
        if status == "403":
            private.RequestHandlerClass = Forbidding
        settings = {"extra_index_urls": (f"http://127.0.0.1:{private.server_port}",)}
        with pytest.raises(UnavailableError, match=status):
            lock("internal", python="3.12", settings=settings)
