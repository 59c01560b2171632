"""Where the checks run: in an image, a ``.sif`` file, or a Python environment of this machine."""

import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from envbuild.engines.apptainer import complaint
from envbuild.engines.engine import Engine, GpuRequest, Image, Job, Outcome, StartError
from envbuild.engines.gpu.pass_through import PassThrough, pass_through, smi_in
from envbuild.engines.sif_container import Sif
from envbuild.image.render_context import LOCK_IN_IMAGE, workload_files
from envbuild.image.run_sif import gpu_request, lock_in
from envbuild.model.lock import Lock, parse_lock
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import local_machines
from envbuild.nvidia.host.smi_query import query_machines
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.process import stop

OnLine = Callable[[str], None]

# This envbuild's own copy is brought along, so that an image cannot vouch for itself.
FOLDER = "/tmp/envbuild_workloads"
# An id with no name and no files, which is what an image meets on a cluster.
_STRANGER = "54321:54321"
# Each job has a limit of its own. This one is for a runner that has stopped keeping them.
_TIME_LIMIT = 6 * 3600


class Runtime(Protocol):
    is_image: ClassVar[bool]
    uses_toolkit: ClassVar[bool]
    """Whether the NVIDIA Container Toolkit is how it usually gets its GPUs."""

    @property
    def python(self) -> str: ...

    @property
    def ref(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def emulated(self) -> bool: ...

    @property
    def variables(self) -> Mapping[str, str]:
        """Those that a container runtime reads from the image."""

    @property
    def library_path(self) -> str:
        """The LD_LIBRARY_PATH that the user's programs start with."""

    def list_gpus(self, selection: Selection) -> list[Machine]:
        """The selected GPUs of the machine that the checks run on."""

    def request_gpus(self, selection: Selection, machines: Sequence[Machine]) -> PassThrough | None:
        """The way to those GPUs, or None where it is plain that there is no GPU."""

    def run(self, arguments: Sequence[str], gpus: GpuRequest | None, on_line: OnLine) -> Outcome:
        """Run the workloads' folder with these arguments."""


@dataclass(frozen=True)
class ImageRuntime:
    """A throwaway container with no network."""

    is_image: ClassVar[bool] = True
    uses_toolkit: ClassVar[bool] = True

    engine: Engine
    image: Image
    python: str = "python"
    as_stranger: bool = False
    """envbuild's images promise to work under any user id. Others run as their own user."""

    @property
    def ref(self) -> str:
        return self.image.ref

    @property
    def description(self) -> str:
        return self.engine.description

    @property
    def emulated(self) -> bool:
        return self.engine.emulates_amd64

    @property
    def variables(self) -> Mapping[str, str]:
        return self.image.variables

    @property
    def library_path(self) -> str:
        return self.image.variables.get("LD_LIBRARY_PATH", "")

    def lock(self) -> Lock | None:
        content = self.engine.read_file(self.image.id, LOCK_IN_IMAGE)
        return None if content is None else parse_lock(content, f"The lock in {self.ref}")

    def list_gpus(self, selection: Selection) -> list[Machine]:
        if not self.engine.is_remote:
            return local_machines(selection)
        # A far machine shows its GPUs only to a container.
        request = pass_through(self.engine, self.image.id, selection).request
        return query_machines(smi_in(self.engine, self.image.id, request)) if request else []

    def request_gpus(self, selection: Selection, machines: Sequence[Machine]) -> PassThrough | None:
        may_have = machines or self.engine.is_remote
        return pass_through(self.engine, self.image.id, selection) if may_have else None

    machines = list_gpus  # ALIAS
    access = request_gpus  # ALIAS

    def run(self, arguments: Sequence[str], gpus: GpuRequest | None, on_line: OnLine) -> Outcome:
        return self.start([self.python, FOLDER, *arguments], gpus, on_line)

    def start(self, command: Sequence[str], gpus: GpuRequest | None, on_line: OnLine) -> Outcome:
        """Run a command with the workloads in ``FOLDER``. A program that is absent exits 127."""
        # Some machines open their GPUs to one group only.
        user = _STRANGER if self.as_stranger and not gpus else None
        files = workload_files(FOLDER)
        try:
            return self.engine.run(
                Job(self.image.id, command, _TIME_LIMIT, user, gpus, files), on_line
            )
        except StartError as error:
            sign = re.escape(command[0]) + r".*(not found|no such file|denied|is a directory)"
            if not re.search(sign, error.message):
                raise
            return Outcome(127, "", f"the image has no {command[0]}")


@dataclass(frozen=True)
class SifRuntime:
    """An Apptainer container with no network, which runs as the user."""

    is_image: ClassVar[bool] = True
    uses_toolkit: ClassVar[bool] = False

    sif: Sif
    python: str = "python"
    emulated: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    """None, since ``--nv`` does without NVIDIA's runtime."""

    @property
    def ref(self) -> str:
        return self.sif.ref

    @property
    def description(self) -> str:
        return self.sif.apptainer.description

    @property
    def library_path(self) -> str:
        return self.sif.variables.get("LD_LIBRARY_PATH", "")

    def lock(self) -> Lock | None:
        return lock_in(self.sif)

    def list_gpus(self, selection: Selection) -> list[Machine]:
        return local_machines(selection)

    def request_gpus(self, selection: Selection, machines: Sequence[Machine]) -> PassThrough | None:
        return PassThrough(gpu_request(self.sif, selection)) if machines else None

    def run(self, arguments: Sequence[str], gpus: GpuRequest | None, on_line: OnLine) -> Outcome:
        return self.start([self.python, FOLDER, *arguments], gpus, on_line)

    def start(self, command: Sequence[str], gpus: GpuRequest | None, on_line: OnLine) -> Outcome:
        """Run a command with the workloads in ``FOLDER``."""
        variables = gpus.variables if gpus else {}
        with self.sif.launch(command, variables, gpus=gpus is not None) as launch:
            _copy_workloads(launch.tmp / Path(FOLDER).name)
            errors = launch.tmp.parent / "errors"
            status = _followed(launch.command, launch.env, errors, on_line)
            return Outcome(status, "", complaint(errors.read_text(errors="replace")))


@dataclass(frozen=True)
class LocalRuntime:
    """A process of the user's, with the user's variables."""

    is_image: ClassVar[bool] = False
    uses_toolkit: ClassVar[bool] = False

    python: str
    description: str = "none"
    emulated: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None) -> "LocalRuntime":
        """An interpreter or an environment's folder; by default, the environment that is active."""
        if sys.platform != "linux" or platform.machine() != "x86_64":
            raise UnavailableError("Only environments on x86-64 Linux can be verified.")
        active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
        named = active if given is None else os.path.expanduser(given)
        names = ["python", "python3"] if named is None else [f"{named}/bin/python", named]
        # Not resolved: a virtual environment's python is a link to another's.
        if found := next(filter(None, map(shutil.which, names)), None):
            return cls(os.path.abspath(found))
        raise BadInputError(
            f"{quoted(named)} is neither a Python nor an environment's folder."
            if named is not None
            else "There is no Python on PATH.",
            "Name one with --python-path, like .venv or .venv/bin/python",
        )

    @property
    def ref(self) -> str:
        return os.fsencode(self.python).decode(errors="replace")

    @property
    def library_path(self) -> str:
        return os.environ.get("LD_LIBRARY_PATH", "")

    def list_gpus(self, selection: Selection) -> list[Machine]:
        return local_machines(selection)

    def request_gpus(self, selection: Selection, machines: Sequence[Machine]) -> PassThrough | None:
        # Even where nvidia-smi shows nothing, since some containers get libcuda without it.
        return PassThrough(GpuRequest("direct", variables=selection.variables))

    def run(self, arguments: Sequence[str], gpus: GpuRequest | None, on_line: OnLine) -> Outcome:
        env = os.environ | dict(gpus.variables if gpus else {"CUDA_VISIBLE_DEVICES": ""})
        with tempfile.TemporaryDirectory(prefix="envbuild-", ignore_cleanup_errors=True) as folder:
            # A copy, since another Python would leave its bytecode among envbuild's files.
            _copy_workloads(Path(folder) / "workloads")
            command = [self.python, f"{folder}/workloads", *arguments]
            errors = Path(folder) / "errors"
            try:
                status = _followed(command, env | {"TMPDIR": folder}, errors, on_line)
            except OSError as error:
                return Outcome(127, "", f"{self.python} does not start: {error.strerror}")
            return Outcome(status, "", errors.read_text(errors="replace"))


def _copy_workloads(folder: Path) -> None:
    for path, content in workload_files(str(folder)).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)


def _followed(command: Sequence[str], env: Mapping[str, str], errors: Path, on_line: OnLine) -> int:
    with (
        errors.open("wb") as sink,
        subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=sink,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process,
    ):
        threading.Thread(target=_end_with, args=[process], daemon=True).start()
        try:
            for line in process.stdout or ():
                on_line(line)
            return process.wait()
        finally:
            stop(process)


def _end_with(process: subprocess.Popen[str]) -> None:
    """Whatever the environment starts would keep the pipe open."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TIME_LIMIT)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)


InImage = ImageRuntime  # ALIAS
