"""What every engine can do: images and containers through Docker's API, which Podman serves too."""

import io
import math
import os
import re
import subprocess
import tarfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import docker
import requests
from docker.errors import APIError, DockerException, NotFound

from envbuild.engines.build_spec import BuildSpec as BuildSpec
from envbuild.engines.container_job import (
    CONTAINER_LABEL,
    WORK,
    CappedOutcome,
    Tail,
    follow,
    is_owner_running,
    labels,
)
from envbuild.engines.container_job import Job as Job
from envbuild.engines.container_job import Outcome as Outcome
from envbuild.engines.gpu.gpu_access import NO_GPUS, Method
from envbuild.engines.gpu.gpu_access import GpuRequest as GpuRequest
from envbuild.engines.mounts import plain_path
from envbuild.engines.resource_limits import COUNTERS_FILE, PRINT_CGROUP, Cap, Limits
from envbuild.indexes.download_errors import DISK_FULL, DISK_HINT
from envbuild.indexes.settings import Sources
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture, last_line, streamed
from envbuild.util.progress import SILENT, Progress

API_TIMEOUT = 600

_TAIL = Tail(200, 32_000)
_MAX_COUNTERS_SIZE = 2**16
_CONTAINER_NAME = re.compile(r"/?envbuild-[0-9a-f]{12}")
_PULL_BEGAN = re.compile(r"Pulling f|Getting image source|Copying (blob|config)|Digest:")


@dataclass(frozen=True)
class Image:
    """An image in an engine."""

    ref: str
    id: str
    tags: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    size: int = 0
    variables: Mapping[str, str] = field(default_factory=dict)
    """Its own ``ENV``. Only :meth:`Engine.image` fills this and the fields after it."""
    architecture: str = ""
    layers: tuple[str, ...] = ()
    """The digests of their contents, which unlike the id are the same in every engine."""


class StartError(UnavailableError):
    """The engine would not start a container."""


class Engine(ABC):
    """A container engine. Use it in a ``with`` block."""

    special_in_mounts = ""
    """The characters at which its API would split the path of a mount."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.name = name
        self.command = list(command)
        self.env = dict(env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Release what the connection holds."""

    @abstractmethod
    def _client(self) -> docker.APIClient: ...

    @property
    @abstractmethod
    def has_bridge(self) -> bool:
        """Whether a container can have a network of its own."""

    @property
    @abstractmethod
    def is_remote(self) -> bool: ...

    @property
    @abstractmethod
    def layer_copies(self) -> int:
        """How many spare copies of a layer are on disk while the engine stores it."""

    @abstractmethod
    def gpu_methods(self) -> list[Method]:
        """The ways to ask this engine for the NVIDIA Container Toolkit's GPUs, best first."""

    @abstractmethod
    def network_flags(self, ports: Sequence[str]) -> list[str]:
        """Flags of ``run`` that give a network and publish these ports."""

    @abstractmethod
    def builder(self, sources: Sources, progress: Progress) -> tuple[dict[str, str], list[str]]:
        """The variables and the command that build a context on this engine."""

    @abstractmethod
    def build(
        self, spec: BuildSpec, sources: Sources, progress: Progress
    ) -> Generator[str, None, None]:
        """Build, yielding the output. Raises CalledProcessError if the build fails."""

    def tidying_aside(self) -> AbstractContextManager[None]:
        """Within this, a build may end once its image is there. Leaving waits for the rest."""
        return nullcontext()

    @abstractmethod
    def prune_build_cache(self, marker: str) -> None:
        """Remove the cached build steps whose instruction holds ``marker``, and no others."""

    def prune_all_builds(self, marker: str) -> None:
        """As :meth:`prune_build_cache`, and what killed builds left. None may be running."""
        self.prune_build_cache(marker)

    def idle_steps(self) -> Set[str]:
        """The cached steps that no image has and no build is using, where images leave any."""
        return set()

    @abstractmethod
    def free_layers(self, marker: str, spared: Set[str] = frozenset()) -> None:
        """As :meth:`prune_build_cache`, for idle steps. A spared one goes only with its parent."""

    @contextmanager
    def api(self) -> Iterator[docker.APIClient]:
        try:
            yield self._client()
        except APIError as error:
            said = str(error.explanation)
            raise UnavailableError(f"The engine ({self.name}) says: {said}", _hint(said)) from error
        except (DockerException, requests.RequestException) as error:
            raise UnavailableError(
                f"The engine ({self.name}) stopped answering.", "Start it, and try again."
            ) from error

    @cached_property
    def info(self) -> dict[str, Any]:
        with self.api() as api:
            return dict(api.info())

    @property
    def description(self) -> str:
        return f"{self.name} {self.info.get('ServerVersion', '')}".strip()

    @property
    def emulates_amd64(self) -> bool:
        return self.info.get("Architecture") not in ("x86_64", "amd64")

    @property
    def rootless(self) -> bool:
        return any("rootless" in option for option in self.info.get("SecurityOptions") or ())

    @property
    def own_user(self) -> str:
        """A rootless engine's root is the user; any other id is a stranger to the user's files."""
        return "0:0" if self.rootless else f"{os.getuid()}:{os.getgid()}"

    @property
    def shared_memory(self) -> int:
        """Data loaders pass tensors through /dev/shm. The size is a limit, and reserves nothing."""
        return max(int(self.info.get("MemTotal", 0)) // 2, 2**30)

    @property
    def storage(self) -> Path:
        return Path(self.info.get("DockerRootDir") or "/")

    def image(self, ref: str) -> Image | None:
        with self.api() as api, suppress(NotFound):
            found = api.inspect_image(ref)
            config = found.get("Config") or {}
            return Image(
                ref,
                found["Id"],
                _tags(found),
                config.get("Labels") or {},
                found.get("Size", 0),
                dict(entry.partition("=")[::2] for entry in config.get("Env") or ()),
                found.get("Architecture") or "",
                tuple((found.get("RootFS") or {}).get("Layers") or ()),
            )
        return None

    def images(self) -> list[Image]:
        with self.api() as api:
            return [
                Image(
                    found["Id"], found["Id"], _tags(found), found.get("Labels") or {}, found["Size"]
                )
                for found in api.images()
            ]

    def call(self, *arguments: str) -> str:
        """Run the engine's own command."""
        result = capture([*self.command, *arguments], self.env)
        if result.returncode != 0:
            reason = last_line(result.stderr)
            raise UnavailableError(
                f"The engine ({self.name}) could not {arguments[0]}: {reason}", _hint(reason)
            )
        return result.stdout

    def tag(self, image: str, name: str) -> None:
        self.call("tag", image, name)

    def remove_image(self, name: str) -> bool:
        """Remove a name, and the image with its last one. False if something still uses it."""
        return capture([*self.command, "rmi", name], self.env).returncode == 0

    def import_filesystem(self, archive: Path, name: str) -> None:
        self.call("import", *self._import_flags(), str(archive), name)

    def _import_flags(self) -> list[str]:
        return ["--platform", "linux/amd64"] if self.emulates_amd64 else []

    def save(self, ref: str, archive: Path) -> None:
        """Write an image as ``docker load`` reads it. Given by its id, it goes with no name."""
        # Podman takes a colon in an archive's path for the start of an image's name.
        with plain_path(archive.parent, ":") as folder, self._copying_layers():
            self.call("save", *self._policy_flags(), f"--output={folder / archive.name}", ref)

    def load(self, archive: Path) -> None:
        """The archive's names replace any that the engine has, so it must be a trusted one."""
        with plain_path(Path(archive), ":") as plain, self._copying_layers():
            self.call("load", *self._policy_flags(), f"--input={plain}")

    def _copying_layers(self) -> AbstractContextManager[None]:
        """Within this the engine may keep temporary files, which no cleanup must remove."""
        return nullcontext()

    def registry_flags(self, ref: str) -> list[str]:
        """Flags of ``pull`` and ``push`` for the registry that ``ref`` names."""
        return self._policy_flags()

    def _policy_flags(self) -> list[str]:
        return []

    def pull(self, ref: str, patience: float) -> None:
        """Pull an image, giving up if its registry has not answered in ``patience`` seconds."""
        lines = []
        flags = ["--platform", "linux/amd64"] if self.emulates_amd64 else []
        command = [*self.command, "pull", *flags, *self.registry_flags(ref), ref]
        with self._copying_layers(), streamed(command, self.env) as process:
            deadline = threading.Timer(patience, process.kill)
            deadline.start()
            try:
                for line in process.stdout or ():
                    lines.append(line)
                    if _PULL_BEGAN.search(line):
                        deadline.cancel()
                status = process.wait()
            finally:
                deadline.cancel()
        if status != 0:
            reason = f"no answer in {patience:g} s" if status < 0 else last_line("".join(lines))
            raise UnavailableError(f"Cannot pull {ref}: {reason}")

    def read_file(self, image: str, path: str) -> bytes | None:
        """A file from an image, without running anything in it."""
        with self._container(Job(image, ["none"], 0)) as name, self.api() as api:
            return _read_file(api, name, path)

    def link_target(self, image: str, path: str) -> str | None:
        """Where a symbolic link in an image leads."""
        with self._container(Job(image, ["none"], 0, user="0:0")) as name, self.api() as api:
            try:
                chunks, facts = api.get_archive(name, path)
            except NotFound:
                return None
            for _ in chunks:
                pass
            return (facts or {}).get("linkTarget") or None

    def run(self, job: Job, on_line: Callable[[str], None] = lambda line: None) -> Outcome:
        """Run a job to its end or its time limit. No container is left, whatever happens."""
        with self._container(job) as name, self.api() as api:
            _start(api, name, job)
            deadline = threading.Timer(job.time_limit, self._remove_container, [name])
            deadline.start()
            try:
                stdout = follow(api.logs(name, stderr=False, stream=True, follow=True), on_line)
                status = api.wait(name)["StatusCode"]
                return Outcome(
                    status, stdout, api.logs(name, stdout=False).decode(errors="replace")
                )
            except APIError:
                if not deadline.finished.is_set():
                    raise
                return Outcome(124, "", f"no end after {job.time_limit:g} s")
            finally:
                deadline.cancel()

    def run_for_tail(
        self, job: Job, kept: Tail = _TAIL, progress: Progress = SILENT
    ) -> tuple[int | None, str]:
        """Run a job that may print without end. Gives no exit code if its time runs out."""
        with self._container(job) as name:
            status = self._start_and_wait(name, job, progress)
            return status, self._stop_for_tail(name, kept)

    def run_capped(self, job: Job, kept: Tail, progress: Progress) -> CappedOutcome:
        """As :meth:`run_for_tail`, for a shell command that begins with ``RECORD_ON_EXIT``."""
        with self._container(job) as name:
            started = time.monotonic()
            status = self._start_and_wait(name, job, progress)
            seconds = time.monotonic() - started
            if status is None and job.limits.caps:
                self._record_counters(name)
            tail = self._stop_for_tail(name, kept)
            if not job.limits.caps:
                return CappedOutcome(status, tail, ())
            with self.api() as api:
                oom_killed = bool(api.inspect_container(name)["State"].get("OOMKilled"))
                counters = _read_file(api, name, COUNTERS_FILE, _MAX_COUNTERS_SIZE) or b""
        hit = job.limits.hit(counters.decode(errors="replace"), seconds, oom_killed=oom_killed)
        if status is None and job.limits.pids_limit and not (counters or hit):
            # Not even the shell that reads the counters could be started.
            hit = ["pids-limit"]
        return CappedOutcome(status, tail, hit)

    def unenforced_caps(self, image: str, limits: Limits) -> list[Cap]:
        """The caps that would not hold on this engine, found with a container that has them."""
        probe = Job(image, ["sh", "-c", PRINT_CGROUP], 60, "65534", confined=True, limits=limits)
        with self._container(probe) as name:
            self._start_and_wait(name, probe, SILENT)
            cgroup = self._stop_for_tail(name, _TAIL)
            with self.api() as api:
                return limits.not_enforced(api.inspect_container(name)["HostConfig"], cgroup)

    def _start_and_wait(self, name: str, job: Job, progress: Progress) -> int | None:
        """The exit code, or None if the container is still running at the job's time limit."""
        with self.api() as api:
            _start(api, name, job)
        deadline, pause = time.monotonic() + job.time_limit, 0.05
        while (status := self._exit_code(name)) is None and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.2, 1))
            if pause == 1 and progress is not SILENT:
                with self.api() as api:
                    latest = api.logs(name, tail=1)[-200:]
                progress.detail(last_line(latest.decode(errors="replace")) if latest else "")
        return status

    def _record_counters(self, name: str) -> None:
        """Write the file that a running container's first process would write when it exits."""
        script = f"{PRINT_CGROUP} >{COUNTERS_FILE}"
        capture([*self.command, "exec", name, "sh", "-c", script], self.env, timeout=60)

    def _stop_for_tail(self, name: str, kept: Tail) -> str:
        with self.api() as api:
            with suppress(APIError):
                api.kill(name)
            tail = api.logs(name, tail=kept.lines)[-kept.size :]
        return tail.decode(errors="replace")

    def run_attached(self, job: Job, *, terminal: bool) -> int:
        """Run a job on this process's own input and output, with no time limit."""
        with self._container(job, stdin_open=True, tty=terminal) as name:
            with self.api() as api:
                _fill(api, name, job)
            command = [*self.command, "start", "--attach", "--interactive", name]
            return subprocess.call(command, env=self.env)

    def _exit_code(self, name: str) -> int | None:
        with self.api() as api:
            state = api.inspect_container(name)["State"]
        return int(state["ExitCode"]) if state["Status"] in ("exited", "stopped", "dead") else None

    def remove_left_containers(self, *, stopped: bool) -> int:
        """Remove those whose envbuild was killed, and with ``stopped`` any of ours that ended."""
        with self.api() as api:
            ours = api.containers(all=True, filters={"label": CONTAINER_LABEL})
        # An image passes its labels on, so a user's container can have ours. Its name tells.
        ours = [c for c in ours if any(map(_CONTAINER_NAME.fullmatch, c["Names"]))]
        left = []
        for container in ours:
            running = is_owner_running(container["Labels"])
            # An envbuild that still runs has yet to read the output of a container that ended.
            if running is False or (running is None and stopped and container["State"] == "exited"):
                left.append(container)
                self._remove_container(container["Id"])
        return len(left)

    @contextmanager
    def _container(self, job: Job, **settings: Any) -> Iterator[str]:
        # Named beforehand, so that it can be removed even if Ctrl-C cuts the answer off.
        name = f"envbuild-{uuid.uuid4().hex[:12]}"
        variables = self._variables(job)
        with ExitStack() as links:
            host_config = job.host_config(links, self.special_in_mounts)
            links.callback(self._remove_container, name)
            with self.api() as api:
                host = api.create_host_config(**host_config)
                try:
                    api.create_container(
                        job.image,
                        name=name,
                        entrypoint=list(job.command[:1]),
                        command=list(job.command[1:]),
                        user=job.user,
                        environment=variables,
                        working_dir=None if job.folder is None else WORK,
                        labels=labels(),
                        host_config=host,
                        **settings,
                    )
                except APIError as error:
                    said = f"No container was created: {error.explanation}"
                    raise StartError(said, _hint(said)) from error
            yield name

    def _variables(self, job: Job) -> dict[str, str]:
        if job.gpus is None:
            return {**NO_GPUS, **job.variables}
        image = self.image(job.image)
        return job.gpus.environment(image.variables if image else {}, job.variables)

    def _remove_container(self, name: str) -> None:
        with suppress(UnavailableError), self.api() as api:
            with suppress(APIError):
                api.kill(name)
            api.remove_container(name, v=True, force=True)

    def _stream(self, command: Sequence[str], env: Mapping[str, str]) -> Generator[str, None, None]:
        with streamed(command, env) as process:
            yield from process.stdout or ()
            if (status := process.wait()) < 0:
                raise UnavailableError(
                    f"The engine ({self.name}) stopped: signal {-status} ended its build.",
                    "It may have run out of memory. Run the same command: finished steps are kept.",
                )
            if status:
                raise subprocess.CalledProcessError(status, command[0])


def _read_file(
    api: docker.APIClient, name: str, path: str, limit: float = math.inf
) -> bytes | None:
    """A file from a container, unless it is missing or larger than the limit."""
    try:
        chunks, facts = api.get_archive(name, path)
    except NotFound:
        return None
    if (facts or {}).get("size", 0) > limit:
        return None
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        member = archive.next()
        file = archive.extractfile(member) if member and member.isfile() else None
        return file.read() if file else None


def _fill(api: docker.APIClient, name: str, job: Job) -> None:
    for archive in job.archives():
        api.put_archive(name, "/", archive)


def _start(api: docker.APIClient, name: str, job: Job) -> None:
    try:
        _fill(api, name, job)
        api.start(name)
    except APIError as error:
        said = f"The container did not start: {error.explanation}"
        raise StartError(said, _hint(said)) from error


def _hint(complaint: str) -> str | None:
    return DISK_HINT if re.search(DISK_FULL, complaint) else None


def _tags(found: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(tag for tag in found.get("RepoTags") or () if not tag.startswith("<none>"))
