"""Run commands in temporary containers, and always remove the containers afterwards."""

import io
import math
import subprocess
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import docker
from docker.errors import APIError, NotFound

from envbuild.engines.connection import disk_full_hint
from envbuild.engines.container_job import (
    WORK_DIR,
    ContainerJob,
    ContainerResult,
    LimitedRunResult,
    TailSize,
)
from envbuild.engines.container_owner import (
    CONTAINER_LABEL,
    is_generated_container_name,
    is_owner_running,
    new_container_name,
    owner_labels,
)
from envbuild.engines.gpu.gpu_request import NO_GPUS
from envbuild.engines.images import Image, ImageOperations
from envbuild.engines.resource_limits import COUNTERS_FILE, PRINT_CGROUP, LimitName, ResourceLimits
from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, run_captured
from envbuild.util.progress import SILENT, Progress

_DEFAULT_TAIL = TailSize(lines=200, size=32_000)
_MAX_COUNTERS_SIZE = 2**16
_MAX_POLL_SECONDS = 1
_NOBODY = "65534"
# The exit code of the `timeout` command.
_TIMED_OUT = 124


class ContainerStartError(UnavailableError):
    """The engine refused to create or start a container."""


class ContainerOperations(ImageOperations):
    """The methods of an engine that run temporary containers."""

    unsafe_mount_characters = ""
    """Characters that the engine's API treats as separators, so a mount's path must avoid them."""

    def run(
        self, job: ContainerJob, on_line: Callable[[str], None] = lambda line: None
    ) -> ContainerResult:
        """Run a job until it ends or times out, and call ``on_line`` for each line of stdout."""
        with self._create_container(job) as name, self.api() as api:
            _start_container(api, name, job)
            timer = threading.Timer(job.time_limit, self._remove_container, [name])
            timer.start()
            try:
                stream = api.logs(name, stderr=False, stream=True, follow=True)
                lines_seen = _follow_lines(stream, on_line)
                exit_code = api.wait(name)["StatusCode"]
                # A busy Docker can end the stream before the container's last output is logged.
                stdout = api.logs(name, stderr=False).decode(errors="replace")
                for line in stdout.split("\n")[lines_seen:-1]:
                    on_line(line)
                stderr = api.logs(name, stdout=False).decode(errors="replace")
                return ContainerResult(exit_code, stdout, stderr)
            except APIError:
                if not timer.finished.is_set():
                    raise
                return ContainerResult(_TIMED_OUT, "", f"no end after {job.time_limit:g} s")
            finally:
                timer.cancel()

    def run_for_tail(
        self, job: ContainerJob, tail_size: TailSize = _DEFAULT_TAIL, progress: Progress = SILENT
    ) -> tuple[int | None, str]:
        """Run a job whose output may be huge, and return its exit code and its last output.

        The exit code is None if the job timed out.
        """
        with self._create_container(job) as name:
            exit_code = self._start_and_wait(name, job, progress)
            return exit_code, self._stop_and_read_tail(name, tail_size)

    def run_with_limits(
        self, job: ContainerJob, tail_size: TailSize, progress: Progress
    ) -> LimitedRunResult:
        """Run a job like :meth:`run_for_tail`, and also report the resource limits that it hit.

        The job's command must be a shell script that begins with ``RECORD_ON_EXIT``, the code that
        saves the container's resource counters when the script ends.
        """
        with self._create_container(job) as name:
            started = time.monotonic()
            exit_code = self._start_and_wait(name, job, progress)
            seconds = time.monotonic() - started
            if exit_code is None and job.limits.active:
                # The job is about to be killed, so its exit trap will never write the counters.
                script = f"{PRINT_CGROUP} >{COUNTERS_FILE}"
                run_captured(
                    [*self.command, "exec", name, "sh", "-c", script], self.env, timeout=60
                )
            tail = self._stop_and_read_tail(name, tail_size)
            if not job.limits.active:
                return LimitedRunResult(exit_code, tail, ())
            with self.api() as api:
                oom_killed = bool(api.inspect_container(name)["State"].get("OOMKilled"))
                content = _read_container_file(api, name, COUNTERS_FILE, _MAX_COUNTERS_SIZE)
        counters = (content or b"").decode(errors="replace")
        reached = job.limits.find_reached(counters, seconds, oom_killed=oom_killed)
        if exit_code is None and job.limits.pids_limit and not counters and not reached:
            # The shell that reads the counters could not start, so the process limit was reached.
            reached = ["pids-limit"]
        return LimitedRunResult(exit_code, tail, reached)

    def run_attached(self, job: ContainerJob, *, terminal: bool) -> int:
        """Run a job on this process's stdin and stdout with no time limit. Return its exit code.

        ``terminal`` gives the container a TTY.
        """
        with self._create_container(job, stdin_open=True, tty=terminal) as name:
            with self.api() as api:
                _copy_files_in(api, name, job)
            command = [*self.command, "start", "--attach", "--interactive", name]
            return subprocess.call(command, env=self.env)

    def find_unenforced_limits(self, image: str, limits: ResourceLimits) -> list[LimitName]:
        """Try these limits on a container, and return the limits that are not enforced."""
        trial = ContainerJob(
            image, ["sh", "-c", PRINT_CGROUP], 60, _NOBODY, confined=True, limits=limits
        )
        with self._create_container(trial) as name:
            self._start_and_wait(name, trial, SILENT)
            cgroup = self._stop_and_read_tail(name, _DEFAULT_TAIL)
            with self.api() as api:
                return limits.find_unenforced(api.inspect_container(name)["HostConfig"], cgroup)

    def read_file(self, image: str, path: str) -> bytes | None:
        """Return a file from an image, or None if it is missing. Nothing in the image is run."""
        with self._create_container(ContainerJob(image, ["none"], 0)) as name, self.api() as api:
            return _read_container_file(api, name, path)

    def run_for_file(self, job: ContainerJob, path: str, max_size: int) -> bytes | None:
        """Run a job, and return a file that it wrote. Return None if the job fails."""
        with self._create_container(job) as name:
            if self._start_and_wait(name, job, SILENT) != 0:
                return None
            with self.api() as api:
                return _read_container_file(api, name, path, max_size)

    def link_target(self, image: str, path: str) -> str | None:
        """Return the target of a symbolic link in an image, or None if there is no such link."""
        job = ContainerJob(image, ["none"], 0, user="0:0")
        with self._create_container(job) as name, self.api() as api:
            try:
                chunks, stat = api.get_archive(name, path)
            except NotFound:
                return None
            # The connection can be used again only after the response has been read.
            for _ in chunks:
                pass
            return (stat or {}).get("linkTarget") or None

    def remove_leftover_containers(self, *, stopped: bool) -> int:
        """Remove the containers that killed envbuild processes left behind, and return how many.

        If a container was started from another machine or from inside another container, there is
        no way to check whether its envbuild process is alive. Such a container is removed only if
        it has exited and ``stopped`` is true.
        """
        with self.api() as api:
            labelled = api.containers(all=True, filters={"label": CONTAINER_LABEL})
        removed = 0
        for container in labelled:
            # Containers inherit an image's labels, so a user's own container can have this one.
            if not any(map(is_generated_container_name, container["Names"])):
                continue
            owner_running = is_owner_running(container["Labels"])
            if owner_running is None:
                is_leftover = stopped and container["State"] == "exited"
            else:
                # A running owner may still have to read the output of a container that exited.
                is_leftover = not owner_running
            if is_leftover:
                self._remove_container(container["Id"])
                removed += 1
        return removed

    @contextmanager
    def _create_container(self, job: ContainerJob, **settings: Any) -> Iterator[str]:
        """Create a container without starting it, yield its name, and then remove it."""
        # The name is chosen here, so the container can be removed even if Ctrl-C cuts off the
        # engine's reply.
        name = new_container_name()
        image = self.image(job.image)
        platform = f"linux/{image.architecture}" if image else ""
        variables = self.emulator_variables.get(platform, {}) | _container_variables(job, image)
        # A job skips the image's entry point, except the one that activates a conda environment.
        activate = image.labels.get("io.envbuild.activate") if image else None
        command = [activate, *job.command] if activate else list(job.command)
        user_namespace = self.user_namespace_for(platform)
        with ExitStack() as cleanup:
            host_settings = job.host_config(cleanup, self.unsafe_mount_characters)
            cleanup.callback(self._remove_container, name)
            with self.api() as api:
                host_config = api.create_host_config(**host_settings)
                if user_namespace:
                    # The SDK accepts only Docker's values for this setting.
                    host_config["UsernsMode"] = user_namespace
                try:
                    api.create_container(
                        job.image,
                        name=name,
                        entrypoint=command[:1],
                        command=command[1:],
                        user=self.own_user if self.has_single_id else job.user,
                        environment=variables,
                        working_dir=None if job.folder is None else WORK_DIR,
                        labels=owner_labels(),
                        host_config=host_config,
                        **settings,
                    )
                except APIError as error:
                    message = f"No container was created: {error.explanation}"
                    raise ContainerStartError(message, disk_full_hint(message)) from error
            yield name

    def _start_and_wait(self, name: str, job: ContainerJob, progress: Progress) -> int | None:
        """Start a container, and return its exit code, or None if it outlasts the time limit."""
        with self.api() as api:
            _start_container(api, name, job)
        deadline = time.monotonic() + job.time_limit
        poll_seconds = 0.05
        while True:
            with self.api() as api:
                state = api.inspect_container(name)["State"]
            if state["Status"] in ("exited", "stopped", "dead"):
                return int(state["ExitCode"])
            if time.monotonic() >= deadline:
                return None
            poll_seconds = min(poll_seconds * 1.2, _MAX_POLL_SECONDS)
            time.sleep(poll_seconds)
            # Only a job that has run for a while shows its output as progress.
            if poll_seconds == _MAX_POLL_SECONDS and progress is not SILENT:
                with self.api() as api:
                    latest = api.logs(name, tail=1)[-200:]
                progress.detail(last_line(latest.decode(errors="replace")) if latest else "")

    def _stop_and_read_tail(self, name: str, tail_size: TailSize) -> str:
        with self.api() as api:
            with suppress(APIError):
                api.kill(name)
            tail = api.logs(name, tail=tail_size.lines)[-tail_size.size :]
        return tail.decode(errors="replace")

    def _remove_container(self, name: str) -> None:
        with suppress(UnavailableError), self.api() as api:
            with suppress(APIError):
                api.kill(name)
            api.remove_container(name, v=True, force=True)


def _container_variables(job: ContainerJob, image: Image | None) -> dict[str, str]:
    if job.gpus is None:
        return {**NO_GPUS, **job.variables}
    return job.gpus.environment(image.variables if image else {}, job.variables)


def _copy_files_in(api: docker.APIClient, name: str, job: ContainerJob) -> None:
    for archive in job.input_archives():
        api.put_archive(name, "/", archive)


def _start_container(api: docker.APIClient, name: str, job: ContainerJob) -> None:
    try:
        _copy_files_in(api, name, job)
        api.start(name)
    except APIError as error:
        message = f"The container did not start: {error.explanation}"
        raise ContainerStartError(message, disk_full_hint(message)) from error


def _read_container_file(
    api: docker.APIClient, name: str, path: str, max_size: float = math.inf
) -> bytes | None:
    """Return a regular file from a container, or None if it is missing or too large."""
    try:
        chunks, stat = api.get_archive(name, path)
    except NotFound:
        return None
    if (stat or {}).get("size", 0) > max_size:
        return None
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        member = archive.next()
        if member is None or not member.isfile():
            return None
        file = archive.extractfile(member)
        return file.read() if file else None


def _follow_lines(chunks: Iterator[bytes], on_line: Callable[[str], None]) -> int:
    """Pass each complete line of a stream to ``on_line`` as it arrives. Return their number."""
    count = 0
    unfinished = b""
    for chunk in chunks:
        *complete, unfinished = (unfinished + chunk).split(b"\n")
        for line in complete:
            on_line(line.decode(errors="replace"))
        count += len(complete)
    return count
