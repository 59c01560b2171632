"""Step 3: an image made of this machine's files gets the GPU, as root and as an ordinary user."""

import os
import sys
from pathlib import Path

import pytest

from envbuild.engines.embedded_engine import PODMAN_TOOL
from tests.gpu.commands import PROGRAMS, assert_passed
from tests.gpu.container_users import create_user
from tests.gpu.own_image import write_image
from tests.gpu.programs.use_driver import THREADS

pytestmark = pytest.mark.gpu

USE_DRIVER = str(PROGRAMS / "use_driver.py")
INSTALL_ENGINE = "from envbuild.engines.discovery import find_engine; find_engine().close()"


@pytest.fixture(scope="module")
def engine(shell):
    """The folder of Podman's programs. Outside the kit, they come from conda-forge."""
    if "ENVBUILD_TESTS_ENGINE" in os.environ:
        return Path(os.environ["ENVBUILD_TESTS_ENGINE"])
    shell.run(sys.executable, "-c", INSTALL_ENGINE)
    return Path(shell.env["ENVBUILD_HOME"], "data/tools", PODMAN_TOOL)


@pytest.fixture(scope="module")
def python_image(shell, installed, python):
    """Only Python. It is quick to make, and no fault of a framework can fail it."""
    return write_image("python", [*installed["python"], USE_DRIVER], python, shell.folder)


@pytest.fixture(scope="module")
def framework_image(shell, installed, python):
    """Python and the smallest framework whose CUDA libraries are wheels."""
    portable = [
        framework
        for framework in installed["frameworks"].values()
        if any(name.startswith("nvidia-cuda-runtime") for name in framework["packages"])
    ]
    if not portable:
        pytest.skip(f"no framework of {python} has its CUDA libraries in wheels")
    smallest = min(portable, key=lambda framework: framework["size"])
    files = [*installed["python"], *smallest["files"]]
    return write_image("framework", files, python, shell.folder)


@pytest.fixture(scope="module", params=["root", "not-root"])
def user(request, shell, engine, python_image, python):
    """A user whose engine has started a container of the small image."""
    user = create_user(shell, engine, as_root=request.param == "root")
    try:
        with user.skip_if_forbidden():
            user.import_image(python_image)
            user.shell.envbuild("run", "--gpus", "none", python_image.name, "--", python, "-V")
        yield user
    finally:
        user.remove_images()


@pytest.fixture(scope="module")
def use_driver(user, python_image, python):
    def use_driver(gpus, action):
        command = ("run", "--gpus", gpus, python_image.name, "--", python, USE_DRIVER, action)
        return user.shell.envbuild(*command).json()

    return use_driver


@pytest.fixture(scope="module")
def verify_framework_image(user, framework_image, python):
    with user.skip_if_forbidden():
        user.import_image(framework_image)
    return lambda *more: user.shell.verify(framework_image.name, "--python-path", python, *more)


def test_a_container_writes_files_as_its_user(user, python_image, python):
    command = (python, "-c", "open('written', 'w')")
    user.shell.envbuild("run", "--gpus", "none", python_image.name, "--", *command)
    assert (user.shell.folder / "written").stat().st_uid == user.id


def test_the_image_has_no_driver_of_its_own(use_driver):
    assert "libcuda.so.1: cannot open" in use_driver("none", "list").get("error", "")


def test_a_container_sees_the_gpu_that_was_chosen(gpus, user, use_driver):
    user.require_devices()
    assert use_driver(f"device={gpus[-1]['uuid']}", "list") == {"gpus": gpus[-1:]}


def test_a_kernel_runs_in_a_container(gpus, user, use_driver):
    user.require_devices()
    # A batch system's CUDA_VISIBLE_DEVICES leaves the other GPUs to other people.
    is_limited = "CUDA_VISIBLE_DEVICES" in os.environ
    chosen = "device=" + ",".join(gpu["uuid"] for gpu in gpus) if is_limited else "all"
    squares = [index**2 for index in range(THREADS)]
    answer = use_driver(chosen, "compute")
    assert answer == {"gpus": gpus, "squares": [squares] * len(gpus)}, answer


def test_a_framework_reaches_the_gpu_in_a_container(gpus, user, verify_framework_image):
    user.require_devices()
    certificate = verify_framework_image("--require", "gpu", "--gpus", f"device={gpus[0]['uuid']}")
    assert_passed(certificate)
    assert certificate["level"] == "gpu"
    assert certificate["host"]["gpu_access"]


def test_the_framework_image_is_whole(verify_framework_image):
    """If this fails too, the fault is in the image and not in the pass-through."""
    certificate = verify_framework_image("--require", "audited", "--gpus", "none")
    assert_passed(certificate)
