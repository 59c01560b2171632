"""Every wheel with GPU code is judged while locking, whether or not the matrix knows it."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.indexes.python_index import PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.locking import create_lock
from envbuild.locking.gpu_packages import vendor_wheels
from envbuild.locking.update.relock import relock
from envbuild.matrix.tables import load_matrix
from envbuild.model.lock import read_lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import Session
from envbuild.util.paths import cache_dir
from tests.support.cuda_wheels import LINUX_TAG, add_cuda_wheel, cuda_library
from tests.support.faults import FaultyIndex
from tests.support.marks import large
from tests.support.offline import add_source, versions
from tests.support.projects import write_sdist
from tests.support.ranged import RangedIndex

OLD, NEW = "sm_70 sm_80", "sm_80 sm_90"


@pytest.fixture
def index(shelf, monkeypatch):
    with RangedIndex() as found:
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", found.url)
        yield found


@pytest.fixture
def lock(shelf, index):
    def run(*requirements, gpu="V100", **options):
        sources = shelf.sources(index_url=index.url, no_index=False)
        return shelf.lock(*requirements, gpu=gpu, sources=sources, python="3.12", **options)

    return run


def add(index, name, version, targets, **details):
    """These wheels have CUDA's runtime linked in, so that they need no other wheel."""
    add_cuda_wheel(index, name, version, targets, **{"needs": ()} | details)


@pytest.mark.parametrize("by_url", [False, True])
def test_a_wheel_for_another_gpu_is_refused_with_under_a_tenth_downloaded(cli, index, by_url):
    add(index, "kernels", "1.0", NEW, padding=8_000_000)
    [path] = index.files
    reply = cli(
        "lock",
        f"kernels @ {index.url}{path}" if by_url else "kernels",
        "--gpu",
        "T4",
        "--python",
        "3.12",
        "--json",
    )
    [problem] = reply.json["problems"]
    assert (reply.code, problem["cause"], reply.json["remedy"]) == (1, "arch-unsupported", None)
    assert "kernels" in problem["message"]
    assert "T4" in problem["message"]
    assert 0 < index.bytes_sent < 800_000
    assert not Path("envbuild.lock").exists()


def test_the_newest_release_that_runs_is_found_without_reading_them_all(index, lock):
    for minor in range(40):
        add(index, "kernels", f"1.{minor}", OLD if minor < 14 else NEW)
    index.listings["kernels"][13]["upload-time"] = "2096-03-01T00:00:00Z"
    found = lock("kernels")
    assert found.stack.packages == {"kernels": "1.13"}
    [note] = found.notes
    assert note.startswith("kernels is 1.13, where uv would choose 1.39: kernels")
    assert "V100" in note
    assert note.endswith("kernels 1.13 is from March 2096, over 2 years older.")
    assert len({path for path in index.requests if path.endswith(".whl")}) < 20


def test_a_dependency_takes_its_user_and_the_framework_back(index, lock, shelf):
    for app, torch, targets in (("1.0", "2.7.1", OLD), ("2.0", "2.8.0", NEW)):
        shelf.add("torch", torch)
        add(index, "kernels", app, targets, requires=[f"torch=={torch}"])
        index.add("app", app, requires=[f"kernels=={app}"])
    found = lock("app")
    assert (versions(found)["app"], found.stack.frameworks) == ("1.0", {"torch": "2.7.1"})
    assert found.notes[0].startswith(
        "app is 1.0, where uv would choose 2.0: that release needs kernels==2.0."
    )


@pytest.mark.parametrize(
    ("requested", "options"),
    [(["torch"], {}), (["torch"], {"cuda": "12"}), (["trainer"], {})],
    ids=["named", "major", "dependency"],
)
def test_torch_gives_way_to_a_pin_that_needs_another_cuda(index, lock, shelf, requested, options):
    for torch in ("2.4.1", "2.7.1", "2.8.0"):
        shelf.add("torch", torch)
    shelf.add("trainer", "1.0", requires=["torch"])
    add(index, "bitsandbytes", "0.39.9", NEW, file="libbitsandbytes_cuda121.so")
    found = lock("bitsandbytes==0.39.9", *requested, gpu="A100", **options)
    assert (found.stack.frameworks, found.stack.cuda) == ({"torch": "2.4.1"}, "12.1")
    assert "because bitsandbytes 0.39.9 has no build for CUDA 12.8" in found.notes[0]


def test_a_series_on_an_unreachable_vendors_index_is_passed_over(index, shelf, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    for torch in ("2.0.1", "2.8.0"):
        shelf.add("torch", torch)
    libraries = {f"bitsandbytes/libbitsandbytes_cuda{cuda}.so": NEW for cuda in (117, 118)}
    members = {path: cuda_library(targets, needs=()) for path, targets in libraries.items()}
    index.add("bitsandbytes", "0.39.9", tags=[LINUX_TAG], members=members)
    with FaultyIndex(shelf.folder / "vendor") as vendor, vendor.failing("503"):
        sources = shelf.sources(index_url=index.url, no_index=False, torch_index=vendor.url)
        request = ("torch", "bitsandbytes==0.39.9")
        found = shelf.lock(*request, gpu="A100", sources=sources, python="3.11")
    assert (found.stack.frameworks, found.stack.cuda) == ({"torch": "2.0.1"}, "11.7")


@pytest.mark.parametrize(("torch", "options"), [("torch>=2.7", {}), ("torch", {"cuda": "12.8"})])
def test_the_users_own_choice_of_cuda_does_not_give_way(index, lock, shelf, torch, options):
    for version in ("2.4.1", "2.8.0"):
        shelf.add("torch", version)
    add(index, "bitsandbytes", "0.39.9", NEW, file="libbitsandbytes_cuda121.so")
    with pytest.raises(IncompatibleError, match=r"lacks libbitsandbytes_cuda128\.so"):
        lock("bitsandbytes==0.39.9", torch, gpu="A100", **options)


@large
def test_a_release_that_depends_on_too_new_a_cuda_gives_way(index, lock):
    index.add("nvidia-cuda-runtime", "13.0.96")
    index.add("nvidia-cuda-runtime-cu12", "12.2.140")
    index.add("cuda-toolkit", "12.2.2")
    index.add("app", "1.0", requires=["nvidia-cuda-runtime-cu12"])
    index.add("app", "2.0", requires=["nvidia-cuda-runtime"])
    found = lock("app", gpu="T4", driver="535")
    assert (versions(found)["app"], found.stack.cuda) == ("1.0", "12.2")
    assert "app 2.0 needs CUDA 13. Driver 535 is too old" in found.notes[0]


@large
def test_a_dependency_that_a_package_does_without_does_not_hold_it_back(index, lock):
    add(index, "xformers", "90.0", NEW)
    add(index, "vllm", "90.0", OLD, requires=["xformers"])
    assert lock("vllm", gpu="T4").stack.packages == {"vllm": "90.0", "xformers": "90.0"}
    with pytest.raises(IncompatibleError, match="xformers"):
        lock("vllm", "xformers", gpu="T4")


@large
def test_a_dependencys_cap_holds_unless_it_is_overridden(index, lock):
    for version in ("2.4", "2.5"):
        index.add("numpy", version)
    libraries = [row.wheel for row in load_matrix().cuda_wheels if row.cuda == 13]
    for name in (*libraries, "cuda-toolkit"):
        index.add(name, "13.0.1")
    index.add("numba-cuda", "0.30.4", requires=["numpy", *libraries])
    index.add("app", "1.0", requires=["numba-cuda"])
    note = "numpy is 2.4, where uv would choose 2.5: numba-cuda 0.30.4 needs numpy<2.5."
    assert note in lock("app", gpu=None).notes
    assert versions(lock("app", gpu=None, overrides=["numpy==2.5"]))["numpy"] == "2.5"


@large
def test_an_old_sdist_is_no_substitute_for_wheels_that_need_another_torch(index, lock, shelf):
    for version in ("2.7.1", "2.8.0"):
        shelf.add("torch", version)
    add(index, "xformers", "90.0", "sm_60", requires=["torch==2.8.0"])
    add_source(shelf, "xformers", "0.0.13", requires="torch")
    with pytest.raises(IncompatibleError, match=r"need torch 2\.8\.0"):
        lock("xformers", gpu="P100")


def test_a_release_from_before_the_kernels_is_no_substitute(index, lock):
    index.add("kernels", "0.0.1")
    add(index, "kernels", "1.0", NEW)
    with pytest.raises(IncompatibleError, match="V100"):
        lock("kernels")
    assert lock("kernels", gpu=None).stack.packages == {"kernels": "1.0"}


@pytest.mark.parametrize(
    ("pin", "gpu", "nearest"),
    [
        pytest.param("app==2.0", "V100", "app==1.0", marks=large),
        ("kernels==1.0", "H100", "kernels==2.0"),
    ],
)
def test_a_pin_is_refused_with_a_command_that_locks(cli, index, pin, gpu, nearest):
    for version, targets in (("1.0", OLD), ("2.0", NEW), ("3.0", NEW)):
        add(index, "kernels", version, targets)
        index.add("app", version, requires=[f"kernels=={version}"])
    reply = cli("lock", pin, "--gpu", gpu, "--python", "3.12", "--json")
    remedy = reply.json["remedy"]
    assert (reply.code, remedy["overrides"], remedy["locks"]) == (1, [nearest], True)
    assert cli(*shlex.split(remedy["command"])[1:]).code == 0
    assert read_lock(Path("envbuild.lock")).stack.packages == {"kernels": nearest[-3:]}


def test_the_matrix_names_the_nearest_release_and_the_others_are_not_read(cli, index, shelf):
    shelf.add("torch", "2.8.0")
    for version in ("0.36.0", "0.39.0", "0.43.0", "0.45.3", "0.45.5"):
        add(index, "bitsandbytes", version, "sm_120", file="libbitsandbytes_cuda128.so")
    request = ("torch", "bitsandbytes==0.39.0", "--python", "3.12")
    remedy = cli("lock", *request, "--gpu", "RTX 5090", "--json").json["remedy"]
    assert (remedy["overrides"], remedy["locks"]) == (["bitsandbytes==0.45.3"], True)
    assert {path.split("-")[1] for path in index.requests if path.endswith(".whl")} == {"0.45.3"}


def test_the_search_for_a_remedy_reads_no_page_again(cli, index, monkeypatch):
    pages = []
    read_page = PackageIndexes._read_page
    monkeypatch.setattr(
        PackageIndexes, "_read_page", lambda self, url: pages.append(url) or read_page(self, url)
    )
    add(index, "kernels", "1.0", OLD)
    add(index, "kernels", "2.0", NEW)
    reply = cli("lock", "kernels==2.0", "--gpu", "V100", "--python", "3.12", "--json")
    assert reply.json["remedy"]["locks"]
    assert len([url for url in pages if url.endswith("/kernels/")]) == 1


def test_a_lock_is_judged_for_another_gpu_on_another_machine(cli, index, monkeypatch, tmp_path):
    add(index, "kernels", "1.0", OLD)
    add(index, "kernels", "2.0", NEW)
    Path("envbuild.toml").write_text('requires = ["kernels"]\npython = "3.12"\n')
    assert "kernels 2.0" in cli("lock", "--gpu", "A100").out
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path / "colleague"))

    given = cli("render", "--lock", "envbuild.lock", "--gpu", "V100", "-o", "given")
    assert (given.code, "[arch-unsupported]" in given.out) == (1, True)
    nearest = cli("render", "--gpu", "V100", "-o", "nearest", "--json")
    assert nearest.json["stack"]["packages"] == {"kernels": "1.0"}
    assert read_lock(Path("envbuild.lock")).stack.packages == {"kernels": "2.0"}


@large
def test_a_remembered_lock_from_before_packages_were_judged_is_not_reused(index):
    add(index, "kernels", "1.0", OLD)
    add(index, "kernels", "2.0", NEW)
    session = Session(load_matrix(), Sources.discover())
    request, target = Request.parse(["kernels"], python="3.12"), Target.parse(["V100"])
    path = session.lock(request, target).path
    unjudged = session.lock(request, Target()).lock
    stack = structs.replace(unjudged.stack, packages={})
    path.write_bytes(structs.replace(unjudged, stack=stack).dumps())
    shutil.rmtree(cache_dir("metadata"))
    assert session.lock(request, target).lock.stack.packages == {"kernels": "1.0"}


@large
def test_a_bundles_lock_can_be_changed_to_a_release_that_does_not_run(index, lock, shelf):
    add(index, "kernels", "1.0", OLD)
    add(index, "kernels", "2.0", NEW)
    sources = shelf.sources(index_url=index.url, no_index=False)
    changed = relock(
        lock("kernels==1.0"),
        ["kernels==2.0"],
        Target.parse(["V100"]),
        sources,
        matrix=load_matrix(),
    )
    assert changed.stack.packages == {"kernels": "2.0"}


@pytest.mark.parametrize(
    ("name", "driver", "real"), [("cudf", "580", "cudf-cu13"), ("app", "535", "cudf-cu12")]
)
def test_a_plain_name_is_the_build_for_the_targets_cuda(index, lock, name, driver, real):
    index.add("cudf", "0.6.1")
    index.add("app", "1.0", requires=["cudf>=25"])
    for build in ("cudf-cu12", "cudf-cu13"):
        index.add(build, "25.10.0")
    found = lock(name, gpu="T4", driver=driver)
    assert [each for each in versions(found) if "cudf" in each] == [real]
    assert found.stack.packages == {"cudf": "25.10.0"}
    assert f"cudf is installed as {real}, its build for CUDA {real[-2:]}." in found.notes


@large
def test_a_plain_name_that_is_added_to_a_lock_is_the_real_build(index, lock, shelf):
    index.add("cudf", "0.6.1")
    index.add("cudf-cu12", "25.10.0")
    sources = shelf.sources(index_url=index.url, no_index=False)
    target = Target.parse(["T4"], "535")
    changed = relock(lock("numpy"), ["cudf"], target, sources, matrix=load_matrix())
    assert changed.stack.packages == {"cudf": "25.10.0"}


def test_a_placeholder_is_never_locked(index, lock):
    index.add("cudf-cu12", "0.0.0a0")
    with pytest.raises(IncompatibleError, match="only a placeholder"):
        lock("cudf-cu12", gpu=None)


def test_a_projects_plain_name_leaves_its_lock_up_to_date(cli, index):
    index.add("cudf-cu12", "25.10.0")
    Path("requirements.txt").write_text("cudf\n")
    assert cli("lock", "--gpu", "T4", "--driver", "535", "--python", "3.12").code == 0
    assert cli("lock", "--check").code == 0


@large
def test_a_stub_gives_way_to_the_wheel_on_the_vendors_index(cli, index, monkeypatch, tmp_path):
    with RangedIndex() as vendor:
        add(vendor, "big-libs", "1.0", OLD)
        pyproject = '[build-system]\nrequires = ["wheel-stub"]\n'
        pyproject += f'[tool.wheel_stub]\nindex_url = "{vendor.url}"\n'
        members = {"pyproject.toml": pyproject, "PKG-INFO": "Name: big-libs\nVersion: 1.0\n"}
        stub = write_sdist(tmp_path, "big_libs", "1.0", members)
        url = index.put(stub.name, stub.read_bytes())
        index.listings["big-libs"] = [{"filename": stub.name, "url": url, "hashes": {}}]
        command = ("lock", "big-libs", "--gpu", "V100", "--python", "3.12")

        unknown_index = cli(*command)
        monkeypatch.setattr(vendor_wheels, "is_vendor_url", lambda url: url == vendor.url)
        mirrors_only = cli(*command)
        assert (unknown_index.code, mirrors_only.code, vendor.requests) == (2, 3, [])
        assert "--extra-index-url" in mirrors_only.err

        sources = replace(Sources.discover(), mirrors_only=False)
        # With a custom base, Debian's mirror is not needed.
        request = Request.parse(["big-libs"], python="3.12", base="own-base")
        found = create_lock.lock(request, Target(), sources)
    [wheel] = [entry for entry in found.distributions if entry.name == "big-libs"]
    assert wheel.url == f"{vendor.url}/files/{wheel.file}"
    assert found.stack.packages == {"big-libs": "1.0"}


def test_a_context_holds_only_the_wheels_that_no_index_serves(cli, index, shelf):
    index.add("public", "1.0", requires=["private"])
    [(path, content)] = index.files.items()
    (shelf.wheels / Path(path).name).write_bytes(content)
    shelf.add("private", "1.0")
    files = cli("render", "public", "--python", "3.12", "-o", "context", "--json").json["files"]
    wheels = {Path(name).name.partition("-")[0] for name in files if name.endswith(".whl")}
    assert wheels == {"pip", "private"}


def test_a_frozen_torch_project_runs_on_a_gpu_that_triton_does_not_support(cli, index, lock, shelf):
    shelf.add("torch", "2.5.1", requires=["triton==3.1.0"])
    index.add("triton", "3.1.0")
    frozen = ("torch==2.5.1", "triton==3.1.0")
    assert cli("resolve", *frozen, "--gpu", "P100").code == 0
    assert lock(*frozen, gpu="P100").stack.packages == {}
    with pytest.raises(IncompatibleError, match=r"triton 3\.1\.0 does not support"):
        lock("triton==3.1.0", gpu="P100")


def test_the_users_own_build_is_judged_by_its_own_kernels(index, lock):
    add(index, "faiss-gpu", "1.7.2", NEW)
    [path] = index.files
    with pytest.raises(IncompatibleError, match="A100"):
        lock("faiss-gpu==1.7.2", gpu="A100")
    request = Request.parse([f"faiss-gpu @ {index.url}{path}"], python="3.12")
    session = Session(load_matrix(), Sources.discover())
    found = session.create_lock(request, Target.parse(["A100"]))
    assert found.stack.packages == {"faiss-gpu": "1.7.2"}


def test_a_url_that_only_a_lock_names_is_not_contacted(index, lock):
    add(index, "kernels", "1.0", OLD)
    found = lock("kernels")
    shutil.rmtree(cache_dir("metadata"))
    with RangedIndex() as stranger:
        wheel = structs.replace(found.wheels[0], url=f"{stranger.url}/{found.wheels[0].file}")
        session = Session(load_matrix(), Sources.discover())
        session.check_compatible(structs.replace(found, wheels=(wheel,)), Target.parse(["V100"]))
        assert not stranger.requests


@pytest.mark.parametrize("name", ["cudf", "app"])
def test_a_private_package_with_a_plain_name_is_not_replaced(index, shelf, name):
    index.add("cudf-cu12", "25.6.0")
    with RangedIndex() as private:
        private.add("cudf", "24.10.0")
        private.add("app", "1.0", requires=["cudf"])
        sources = shelf.sources(
            index_url=index.url, extra_index_urls=(private.url,), no_index=False, first_index=True
        )
        found = versions(shelf.lock(name, sources=sources, python="3.12", gpu="T4", driver="535"))
    assert (found["cudf"], "cudf-cu12" in found) == ("24.10.0", False)
