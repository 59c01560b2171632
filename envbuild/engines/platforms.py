"""Find out whether an engine can run a platform's images, natively or under emulation."""

import io
import tarfile
import uuid

from envbuild.engines.container_job import ContainerJob
from envbuild.engines.containers import ContainerStartError
from envbuild.engines.engine import Engine
from envbuild.engines.trial_program import generate_trial_program
from envbuild.model.platform import LINUX_ARM64, Platform
from envbuild.util.errors import UnavailableError
from envbuild.util.scratch_folders import scratch_folder

# `envbuild prune --all` removes these, in case a killed process has left one.
_TRIAL_NAME = "localhost/envbuild-base:trial"
_TRIAL_SECONDS = 60

QEMU_ARM_CPU = "max,sme=off,sve128=on"
"""The processor that QEMU emulates for Arm: like NVIDIA's Grace, with 128-bit SVE and no SME.

On QEMU's default processor, which has SME, NumPy 2.6 gives wrong float64 matrix products.
``templates/application/steps/run_step.py`` has the same value.
"""


class NoEmulatorError(UnavailableError):
    """The engine's machine has another processor than the image needs, and no emulator for it."""

    def __init__(self, engine_name: str, platform: Platform, reason: str = "") -> None:
        message = (
            f"The engine ({engine_name}) cannot run {platform.docker_name} images: its machine has "
            f"another processor, and no emulator for {platform.label}. {reason}"
        )
        super().__init__(message.strip(), _describe_emulator_setup(engine_name, platform))


def can_run_platform(engine: Engine, platform: Platform) -> bool:
    """Return whether an engine runs a platform's images. ``engine.emulates`` then tells how.

    This downloads nothing.
    """
    try:
        require_platform(engine, platform)
    except NoEmulatorError:
        return False
    return True


def require_platform(engine: Engine, platform: Platform) -> None:
    """Raise ``NoEmulatorError``, which says how to set one up, unless the engine runs a platform.

    The engine may be remote or in a virtual machine, so this runs a tiny program in a container.
    """
    if not engine.emulates(platform) or platform.docker_name in engine.emulator_variables:
        return
    try:
        engine.start_emulator(platform)
    except UnavailableError as error:
        raise NoEmulatorError(engine.name, platform, error.message) from error
    # A QEMU before 7.1 has no SME, and refuses the setting that turns it off.
    choices = [{"QEMU_CPU": QEMU_ARM_CPU}, {}] if platform == LINUX_ARM64 else [{}]
    for variables in choices:
        if _run_trial(engine, platform, variables):
            engine.emulator_variables[platform.docker_name] = variables
            return
    raise NoEmulatorError(engine.name, platform)


def _run_trial(engine: Engine, platform: Platform, variables: dict[str, str]) -> bool:
    # The image is unique, so that one process never removes the image of another.
    key = uuid.uuid4().hex[:12]
    name = f"{_TRIAL_NAME}-{key}"
    program = generate_trial_program(platform)
    member = tarfile.TarInfo(key)
    member.size = len(program)
    member.mode = 0o755
    with scratch_folder() as scratch:
        with tarfile.open(scratch / "trial.tar", "w") as archive:
            archive.addfile(member, io.BytesIO(program))
        engine.import_filesystem(scratch / "trial.tar", name, platform)
    try:
        job = ContainerJob(name, [f"/{key}"], _TRIAL_SECONDS, variables=variables)
        return engine.run(job).exit_code == 0
    except ContainerStartError as error:
        if "exec format error" in error.message.lower():
            return False
        raise
    finally:
        engine.remove_image(name)


def _describe_emulator_setup(engine_name: str, platform: Platform) -> str:
    lines = [
        "Set up QEMU on the engine's machine, in one of these ways:",
        "  Debian, Ubuntu: sudo apt install qemu-user-static",
        "  Fedora: sudo dnf install qemu-user-static",
    ]
    if engine_name == "docker":
        lines.append(
            "  Any Docker: docker run --privileged --rm tonistiigi/binfmt "
            f"--install {platform.architecture}"
        )
    option = "" if engine_name == "embedded" else ", and add --engine embedded"
    lines.append(f"  Without root: put a static qemu-{platform.machine} on PATH{option}")
    lines.append(f"Or use a machine with an {platform.label} processor.")
    return "\n".join(lines)
