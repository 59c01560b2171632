"""Running the user's own command in a container that is attached to their terminal."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from envbuild.engines.container_job import archive_files
from envbuild.engines.container_owner import new_container_name
from envbuild.engines.engine import Engine
from envbuild.engines.gpu.gpu_request import GpuRequest
from envbuild.engines.mounts import Volume, bind_flag, safe_path, volume_argument
from envbuild.util.process import run_captured

INTERRUPT_GRACE_SECONDS = 10
"""How long a command may take to exit after Ctrl-C, before it is killed."""


@dataclass(frozen=True)
class InteractiveJob:
    """The settings of one ``docker run`` on the user's terminal."""

    image: str
    command: Sequence[str]
    mounts: Sequence[tuple[Path, str]]
    """Pairs of a folder on this machine and its path in the container."""
    workdir: str
    volumes: Sequence[Volume] = ()
    variables: Sequence[str] = ()
    """Values for Docker's ``-e``."""
    ports: Sequence[str] = ()
    """Values for Docker's ``-p``."""
    gpus: GpuRequest | None = None
    entrypoint: str | None = None
    """A program that replaces the image's entry point."""
    user: str | None = None
    """The user to run as, instead of the one that stands for this process's user."""
    platform: str | None = None
    """The image's platform, if the engine has to emulate it."""


def run_interactively(engine: Engine, job: InteractiveJob) -> int:
    """Run a job with the engine's own ``run`` command, and return its exit code."""
    name = new_container_name()
    with ExitStack() as links:
        arguments = _run_arguments(engine, job, name, links)
        command = [*engine.command, "run", *arguments]
        if job.gpus and job.gpus.copied_files:
            # `run` cannot copy files in, so its two steps are taken one at a time.
            links.callback(run_captured, [*engine.command, "rm", name], engine.env)
            created = subprocess.run(
                [*engine.command, "create", *arguments], env=engine.env, stdout=subprocess.DEVNULL
            )
            if created.returncode != 0:
                return shell_exit_code(created.returncode)
            with engine.api() as api:
                api.put_archive(name, "/", archive_files(job.gpus.copied_files))
            command = [*engine.command, "start", "--attach", "--interactive", name]
        # The job may run for days, and needs no API connection.
        engine.close()
        process = subprocess.Popen(command, env=engine.env)
        try:
            return shell_exit_code(process.wait())
        except KeyboardInterrupt:
            # The command got the Ctrl-C too. Let it clean up, unless a second one comes.
            try:
                process.wait(INTERRUPT_GRACE_SECONDS)
            except (KeyboardInterrupt, subprocess.TimeoutExpired):
                run_captured([*engine.command, "kill", name], engine.env)
                run_captured([*engine.command, "rm", "--force", name], engine.env)
                process.send_signal(signal.SIGKILL)
            raise


def shell_exit_code(returncode: int) -> int:
    """Convert a subprocess's return code to a shell's, in which signal N gives 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode


def _run_arguments(engine: Engine, job: InteractiveJob, name: str, links: ExitStack) -> list[str]:
    command = ["--rm", "--interactive", f"--name={name}"]
    if sys.stdin.isatty() and sys.stdout.isatty():
        command.append("--tty")
    user = job.user if job.user and not engine.has_single_id else engine.own_user
    command += [f"--user={user}", f"--shm-size={engine.shared_memory}"]
    if job.entrypoint:
        command.append(f"--entrypoint={job.entrypoint}")
    # SELinux would hide the folders, and envbuild must not relabel the user's files.
    command += ["--security-opt=label=disable", f"--workdir={job.workdir}"]
    command += engine.security_flags()
    if job.platform:
        command.append(f"--platform={job.platform}")
    user_namespace = engine.user_namespace_for(job.platform)
    if user_namespace:
        command.append(f"--userns={user_namespace}")
    for source, target in job.mounts:
        command.append(bind_flag(links.enter_context(safe_path(source)), target))
    for volume in job.volumes:
        command.append(f"--volume={links.enter_context(volume_argument(volume))}")
    emulator_variables = engine.emulator_variables.get(job.platform or "", {})
    command += [f"--env={key}={value}" for key, value in emulator_variables.items()]
    command += [f"--env={variable}" for variable in job.variables]
    if job.gpus:
        command += job.gpus.flags()
    command += engine.network_flags(job.ports)
    return [*command, job.image, *job.command]
