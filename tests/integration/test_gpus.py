"""Each way of passing GPUs, on real engines, with a driver that only lists its devices."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from dataclasses import replace

import pytest

from envbuild.diagnosis.doctor.engine_check import check_pass_through
from envbuild.engines.container_job import ContainerJob
from envbuild.engines.discovery import find_existing_engine
from envbuild.engines.docker_engine import DockerEngine
from envbuild.engines.gpu.pass_through import blames_driver, find_pass_through
from envbuild.image.base_image import ensure_base
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.nvidia.host import kernel_module
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.nvidia.host.local_machine import describe_local_host
from tests.support import daemons, gpu
from tests.support.gpu import A100, L4, T4
from tests.support.user import User

pytestmark = pytest.mark.usefixtures("no_gpu")

IMAGE = "localhost/envbuild-base:bare"
# The folder that a CDI spec's hook would add to the loader's cache.
LIBRARIES = "/opt/own:/usr/lib64"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return gpu.fake_machine(tmp_path_factory.mktemp("machine"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The files of an image with glibc and one program: no shell, and no users."""
    root = tmp_path_factory.mktemp("bare")
    look = gpu.compile_look(root / "usr/bin/look")
    needs = subprocess.run(["ldd", look], capture_output=True, text=True, check=True).stdout
    for library in (word for word in needs.split() if word.startswith("/")):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    (root / "usr/lib64").mkdir(exist_ok=True)
    (root / "etc").mkdir()
    shutil.copy("/etc/ld.so.cache", root / "etc")
    return root


@pytest.fixture
def connect(machine, bare, monkeypatch, tmp_path):
    """Gives a user on the stand-in machine, and that user's engine with the bare image in it."""
    with ExitStack() as stack:

        def connect(user, *changes, root=machine, files=bare):
            setup = f"import envbuild.nvidia.host.kernel_module as k; k.ROOT /= {str(root)!r}"
            program = (sys.executable, "-c", f"{setup}; import envbuild.__main__")
            path = f"{root / 'usr/bin'}{os.pathsep}{user.env['PATH']}"
            user = replace(user, program=program).with_env(PATH=path)
            for name, value in user.env.items():
                monkeypatch.setenv(name, value)
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            monkeypatch.setattr(kernel_module, "ROOT", root)
            with tarfile.open(tmp_path / "image.tar", "w") as archive:
                for part in files.iterdir():
                    archive.add(part, part.name)
            engine = stack.enter_context(find_existing_engine())
            flags = [f"--change=ENV {c}" for c in (f"LD_LIBRARY_PATH={LIBRARIES}", *changes)]
            engine.run_cli(
                "import", *engine._import_flags(), *flags, f"{tmp_path}/image.tar", IMAGE
            )
            stack.callback(engine.remove_image, IMAGE)
            return user, engine

        yield connect


@pytest.fixture
def with_spec(embedded, tmp_path):
    """The embedded engine's user, with a folder of CDI specs that holds this one."""

    def with_spec(spec):
        (tmp_path / "cdi").mkdir()
        (tmp_path / "cdi/nvidia.json").write_text(json.dumps(spec))
        (tmp_path / "cdi.conf").write_text(f"[engine]\ncdi_spec_dirs = ['{tmp_path}/cdi']\n")
        return embedded.with_env(CONTAINERS_CONF_OVERRIDE=str(tmp_path / "cdi.conf"))

    return with_spec


@pytest.fixture(scope="module")
def toolkit(machine, tmp_path_factory):
    """The user of a Docker that takes device requests."""
    folder = tmp_path_factory.mktemp("toolkit")
    with daemons.docker_daemon(gpu.fake_toolkit(folder, machine)) as host:
        env = {k: v for k, v in os.environ.items() if not k.startswith("DOCKER_")}
        env |= {"DOCKER_HOST": host, "DOCKER_CONFIG": str(folder), "ENVBUILD_ENGINE": "docker"}
        yield User(env | {"ENVBUILD_HOME": str(folder / "home")}, folder)


def seen(engine, request, *arguments, **more):
    job = ContainerJob(IMAGE, ["look", *arguments], 60, gpus=request, **more)
    return engine.run(job).stdout.splitlines()


def names(*cards):
    return [card.name for card in cards]


def test_a_driver_is_all_that_a_machine_needs(user, connect):
    user, engine = connect(user)
    request = find_pass_through(
        engine, IMAGE, GpuSelection.parse("device=0,1"), matrix=load_matrix()
    ).request
    assert request.method == "direct"
    assert seen(engine, request, user="54321:54321", files={"/tmp/note": b""}) == names(T4, L4)
    # The third GPU's device is not there, so the variable cannot bring it back.
    assert seen(engine, request, variables={"CUDA_VISIBLE_DEVICES": "0,1,2"}) == names(L4, T4)
    assert seen(engine, request, "LD_LIBRARY_PATH") == [f"{LIBRARIES}:/usr/local/nvidia/lib64"]
    user = user.with_env(CUDA_VISIBLE_DEVICES=f"{L4.uuid},{A100.uuid}")
    result = user("run", "-e", "LD_LIBRARY_PATH=/mine", IMAGE, "--", "look")
    assert result.stdout.splitlines() == names(L4, A100)


def test_the_doctor_names_the_way_and_none_means_none(docker, connect):
    user, engine = connect(docker)
    access, _ = check_pass_through(
        engine, describe_local_host(matrix=load_matrix()), matrix=load_matrix()
    )
    assert (access.status, access.detail) == ("works", "a container sees 3 GPUs (direct)")
    hidden = user.with_env(CUDA_VISIBLE_DEVICES="-1")
    assert hidden("run", IMAGE, "--", "look").stdout == "no libcuda\n"
    assert "no GPU 7" in user("run", "--gpus", "device=7", IMAGE, "--", "look", code=2).stderr


def test_wsl_has_one_device_for_all_its_gpus(docker, connect, machine, tmp_path):
    root = tmp_path / "wsl"
    shutil.copytree(machine / "usr/lib64", root / "usr/lib/wsl/lib")
    shutil.copytree(machine / "usr/bin", root / "usr/bin")
    shutil.copy(machine / "usr/bin/nvidia-smi", root / "usr/lib/wsl/lib")
    (root / "usr/lib/wsl/drivers").mkdir()
    (root / "dev").mkdir()
    (root / "dev/dxg").symlink_to(os.devnull)
    _, engine = connect(docker, root=root)
    request, refusal = find_pass_through(
        engine, IMAGE, GpuSelection.parse("device=1"), matrix=load_matrix()
    )
    assert seen(engine, request) == names(L4), refusal
    assert "/usr/lib/wsl/drivers" in request.files


def test_an_images_newer_driver_is_used_on_a_data_centre_gpu(user, connect, bare, tmp_path):
    files = shutil.copytree(bare, tmp_path / "files")
    compat = files / "usr/local/cuda-13.0/compat"
    link = gpu.fake_driver(compat, [("seen by the image's driver", "7.5")]) / "libcuda.so.1"
    link.symlink_to(link.rename(compat / "libcuda.so.580.65.06").name)
    (files / "usr/local/cuda").symlink_to("cuda-13.0")
    _, engine = connect(user, files=files)
    request = find_pass_through(
        engine, IMAGE, GpuSelection.parse("1"), matrix=load_matrix()
    ).request
    assert seen(engine, request) == ["seen by the image's driver"]


def test_podman_is_asked_through_cdi(with_spec, connect, machine):
    user, engine = connect(with_spec(gpu.cdi_spec(machine)))
    request = find_pass_through(
        engine, IMAGE, GpuSelection.parse("device=0"), matrix=load_matrix()
    ).request
    assert request.method == "CDI"
    assert seen(engine, request, variables={"CUDA_VISIBLE_DEVICES": "0,1,2"}) == names(T4)
    result = user("run", "--gpus", "device=1,2", IMAGE, "--", "look")
    assert result.stdout.splitlines() == names(L4, A100)


def test_a_spec_that_knows_only_all_still_gives_the_selected(with_spec, connect, machine):
    _, engine = connect(with_spec(gpu.cdi_spec(machine, lambda index, card: [])))
    request = find_pass_through(
        engine, IMAGE, GpuSelection.parse("device=0"), matrix=load_matrix()
    ).request
    assert (request.method, seen(engine, request)) == ("CDI", names(T4))


def test_a_spec_that_brings_no_driver_is_passed_over(with_spec, connect, machine):
    spec = gpu.cdi_spec(machine)
    del spec["containerEdits"]["mounts"]
    _, engine = connect(with_spec(spec))
    assert find_pass_through(engine, IMAGE, matrix=load_matrix()).request.method == "direct"


def test_a_way_on_which_cuda_does_not_start_is_passed_over(with_spec, connect, machine):
    # A spec that was generated before /dev/nvidia-uvm existed still mounts libcuda.
    spec = gpu.cdi_spec(machine)
    del spec["containerEdits"]["deviceNodes"][1]
    _, engine = connect(with_spec(spec))
    request = find_pass_through(engine, IMAGE, matrix=load_matrix()).request
    assert (request.method, seen(engine, request)) == ("direct", names(A100, L4, T4))
    assert request.failed_attempts == [
        "Method 'CDI': A container starts, but cuInit failed with CUDA error 999."
    ]


def test_the_driver_is_in_the_loaders_cache(user, connect):
    user, engine = connect(user)
    base = ensure_base(engine, Sources.discover()).id
    # Triton 2.1 needs a libcuda.so beside a libcuda that `ldconfig -p` lists.
    as_triton = "ls $(dirname $(ldconfig -p | awk '/libcuda.so.1/ {print $NF}'))/libcuda.so"
    found = "/usr/local/nvidia/lib64/libcuda.so\n"
    request = find_pass_through(engine, base, matrix=load_matrix()).request
    job = ContainerJob(base, ["sh", "-c", as_triton], 60, "54321:54321", request)
    assert engine.run(job).stdout == found
    # As root, ldconfig can still replace the cache, and the driver stays in it.
    job = ContainerJob(base, ["sh", "-c", f"ldconfig && {as_triton}"], 60, "0:0", request)
    assert engine.run(job).stdout == found
    assert user("run", base, "--", "sh", "-c", f"{as_triton}; exit 7", code=7).stdout == found
    assert engine.run_cli("ps", "--all", "--quiet").strip() == ""


def test_docker_is_asked_with_a_device_request(toolkit, connect):
    user, engine = connect(toolkit)
    request = find_pass_through(engine, IMAGE, matrix=load_matrix()).request
    assert (request.method, seen(engine, request)) == ("device request", names(A100, L4, T4))
    assert user("run", "--gpus", "2", IMAGE, "--", "look").stdout.splitlines() == names(T4, L4)


def test_the_toolkits_refusal_of_an_old_driver_stands(toolkit, connect):
    _, engine = connect(toolkit, "NVIDIA_REQUIRE_CUDA=cuda>=13.0")
    request, refusal = find_pass_through(engine, IMAGE, matrix=load_matrix())
    assert (request, blames_driver(refusal)) == (None, True)
    _, found = check_pass_through(
        engine, describe_local_host(matrix=load_matrix()), matrix=load_matrix()
    )
    assert [problem.cause for problem in found.problems] == ["driver-too-old"]


def test_a_remote_engines_gpus_are_learnt_from_a_container(toolkit, connect, monkeypatch, tmp_path):
    _, engine = connect(toolkit, root=tmp_path)
    monkeypatch.setattr(DockerEngine, "is_remote", True)
    request = find_pass_through(
        engine, IMAGE, GpuSelection.parse(L4.uuid[:8]), matrix=load_matrix()
    ).request
    assert seen(engine, request, variables={"CUDA_VISIBLE_DEVICES": "0,1,2"}) == names(L4)


def test_a_remote_engine_is_not_given_this_machines_driver(docker, connect, monkeypatch):
    _, engine = connect(docker)
    monkeypatch.setattr(DockerEngine, "is_remote", True)
    request, refusal = find_pass_through(engine, IMAGE, matrix=load_matrix())
    assert request is None
    assert "could not select device driver" in refusal
    assert "on another machine" in refusal
