"""Running the user's own command in an image, on the user's terminal."""

import signal
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from envbuild.engines.engine import Engine
from envbuild.engines.gpu.gpu_access import GpuRequest
from envbuild.engines.mounts import Volume, bind_flag, plain_path, volume_argument
from envbuild.util.process import capture


@dataclass(frozen=True)
class Session:
    image: str
    command: Sequence[str]
    mounts: Sequence[tuple[Path, str]]
    workdir: str
    volumes: Sequence[Volume] = ()
    variables: Sequence[str] = ()
    """As Docker's ``-e`` takes them; ``ports`` are as its ``-p`` takes them."""
    ports: Sequence[str] = ()
    gpus: GpuRequest | None = None


def attach(engine: Engine, session: Session) -> int:
    """Run the session through the engine's own command, and return its exit code."""
    with ExitStack() as links:
        mount_flags = []
        for source, target in session.mounts:
            mount_flags.append(bind_flag(links.enter_context(plain_path(source)), target))
        for volume in session.volumes:
            mount_flags.append(f"--volume={links.enter_context(volume_argument(volume))}")
        return _run(engine, session, mount_flags)


def _run(engine: Engine, session: Session, mount_flags: Sequence[str]) -> int:
    name = f"envbuild-{uuid.uuid4().hex[:12]}"
    command = [*engine.command, "run", "--rm", "--interactive", f"--name={name}"]
    command += ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
    command += [f"--user={engine.own_user}", f"--shm-size={engine.shared_memory}"]
    # SELinux would hide the folders, and relabelling the user's files is not ours to do.
    command += ["--security-opt=label=disable", f"--workdir={session.workdir}"]
    command += mount_flags
    command += [f"--env={variable}" for variable in session.variables]
    command += session.gpus.flags() if session.gpus else []
    command += engine.network_flags(session.ports)
    command += [session.image, *session.command]
    engine.close()
    process = subprocess.Popen(command, env=engine.env)
    try:
        return _exit_code(process.wait())
    except KeyboardInterrupt:
        # The terminal has told the command too. Let it tidy up, unless Ctrl-C comes again.
        try:
            process.wait(10)
        except (KeyboardInterrupt, subprocess.TimeoutExpired):
            capture([*engine.command, "kill", name], engine.env)
            capture([*engine.command, "rm", "--force", name], engine.env)
            process.send_signal(signal.SIGKILL)
        raise


def _exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status
