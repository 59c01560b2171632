"""Podman, whether it is the user's or the embedded one."""

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import docker

from envbuild.engines.build_spec import EPOCH, BuildSpec
from envbuild.engines.engine import API_TIMEOUT, Engine
from envbuild.engines.gpu.gpu_access import Method
from envbuild.engines.mounts import CSV_CHARACTERS, plain_path
from envbuild.engines.podman_cleanup import end_steps
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import is_loopback
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture, last_line, stop
from envbuild.util.progress import Progress

# The API service ends itself when idle this long, so that a killed envbuild leaves none behind.
_IDLE_SECONDS = 120
_START_SECONDS = 60
# After this line a build only deletes its working containers, which hold gigabytes.
_TAGGED = r"Successfully tagged (localhost/)?"
# Our instructions name this path, and our base and stages have these names.
_OUR_PATH = "/opt/envbuild"
_OUR_NAMES = ("localhost/envbuild-base:", "localhost/envbuild-stage:")


class Podman(Engine):
    has_bridge = True
    layer_copies = 2
    is_remote = False
    # Its Docker API joins the fields of a mount with commas, unquoted, and reads them as CSV.
    special_in_mounts = CSV_CHARACTERS

    def __init__(self, name: str, program: str, env: Mapping[str, str]) -> None:
        super().__init__(name, [program], env)
        self._service: subprocess.Popen[str] | None = None
        self._api: docker.APIClient | None = None
        self._folder: Path | None = None
        self._last_used = 0.0
        self._later: ExitStack | None = None

    def close(self) -> None:
        if self._api:
            self._api.close()
        if self._service:
            stop(self._service)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._api = self._service = self._folder = None

    def _client(self) -> docker.APIClient:
        now = time.monotonic()
        if self._api is None or now - self._last_used > _IDLE_SECONDS / 2:
            self.close()
            self._api = docker.APIClient(f"unix://{self._socket()}", "1.41", API_TIMEOUT)
        self._last_used = now
        return self._api

    def _socket(self) -> str:
        if sys.platform != "linux":
            layout = "--format={{.ConnectionInfo.PodmanSocket.Path}}"
            return self.call("machine", "inspect", layout).strip()
        # Not in envbuild's own folders: a socket's path must be short.
        self._folder = Path(tempfile.mkdtemp(prefix="envbuild-", dir="/tmp"))
        path, log = self._folder / "podman.sock", self._folder / "log"
        with log.open("w") as output:
            self._service = subprocess.Popen(
                [*self.command, "system", "service", f"--time={_IDLE_SECONDS}", f"unix://{path}"],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not listens(path):
            if self._service.poll() is not None or time.monotonic() > deadline:
                reason = last_line(log.read_text(errors="replace"))
                self.close()
                raise UnavailableError(
                    f"Podman does not start: {reason}",
                    "It needs root, or user namespaces with newuidmap (Debian's uidmap package) "
                    "and a range in /etc/subuid. A running Docker would do instead.",
                )
            time.sleep(0.01)
        return str(path)

    def gpu_methods(self) -> list[Method]:
        # Podman accepts Docker's own kind of request, and starts the container with no GPU.
        # Before 5.4 its API did the same with a CDI request.
        release = re.findall(r"[0-9]+", self.info.get("ServerVersion", ""))
        return ["CDI"] if tuple(map(int, release)) >= (5, 4) else []

    def network_flags(self, ports: Sequence[str]) -> list[str]:
        return [f"--publish={port}" for port in ports]

    def import_filesystem(self, archive: Path, name: str) -> None:
        # The image's time is written in the local zone, and goes into its id.
        with plain_path(Path(archive), ":") as plain, self._copying_layers():
            command = [*self.command, "import", *self._import_flags(), str(plain), name]
            result = capture(command, self.env | {"TZ": "UTC"})
        if result.returncode != 0:
            reason = last_line(result.stderr)
            raise UnavailableError(f"The engine ({self.name}) could not import: {reason}")

    def _import_flags(self) -> list[str]:
        return ["--arch=amd64", *self._policy_flags()]

    def registry_flags(self, ref: str) -> list[str]:
        # Docker trusts a registry on loopback without TLS, and so do we.
        local = "/" in ref and is_loopback(f"//{ref}")
        flags = super().registry_flags(ref)
        return [*flags, "--tls-verify=false"] if local else flags

    def builder(self, sources: Sources, progress: Progress) -> tuple[dict[str, str], list[str]]:
        # Podman refuses a second source of the time.
        variables = {"SOURCE_DATE_EPOCH": ""} if self.env.get("SOURCE_DATE_EPOCH") else {}
        return variables, ["podman", "build", f"--timestamp={EPOCH}"]

    @contextmanager
    def tidying_aside(self) -> Iterator[None]:
        with ExitStack() as self._later:
            try:
                yield
            finally:
                self._later = None

    def build(
        self, spec: BuildSpec, sources: Sources, progress: Progress
    ) -> Generator[str, None, None]:
        with ExitStack() as stack:
            lines = stack.enter_context(closing(self._build(spec, sources, progress)))
            for line in lines:
                yield line
                if self._later and re.fullmatch(_TAGGED + re.escape(spec.tag), line.rstrip()):
                    self._later.enter_context(stack.pop_all())
                    self._later.callback(_finish, lines)
                    return

    def _build_variables(self) -> dict[str, str]:
        return {}

    def _build(
        self, spec: BuildSpec, sources: Sources, progress: Progress
    ) -> Generator[str, None, None]:
        variables, (_, *words) = self.builder(sources, progress)
        command = [*self.command, *words, "--layers", "--force-rm", *self._policy_flags()]
        command += ["--http-proxy=false"] if spec.sealed else []
        env = self._build_variables() | self.env | variables
        if self._build_tmp:
            env["TMPDIR"] = str(self._build_tmp)
        others = self._others_containers()
        is_cut_short = False

        def tidy() -> None:
            # On a full disk this fails too, which must not hide why the build did.
            with suppress(UnavailableError):
                self._end_steps()
                if is_cut_short or others is None:
                    self._remove_build_containers(others)

        with home.shared(self._builds, tidy), spec.with_plain_secrets() as plain:
            try:
                yield from self._stream([*command, *plain.flags()], env)
            except (KeyboardInterrupt, GeneratorExit):
                is_cut_short = True
                raise

    @property
    def _builds(self) -> str:
        return f"builds-{self.name}"

    @cached_property
    def _own_info(self) -> dict[str, Any]:
        """What ``podman info`` says, which is more than Docker's API has room for."""
        return dict(json.loads(self.call("info", "--format=json")))

    @cached_property
    def _build_tmp(self) -> Path | None:
        """A temporary folder for envbuild's builds alone, so what they leave can be removed."""
        if sys.platform != "linux":
            return None
        parent = self._own_info["store"].get("imageCopyTmpDir") or "/var/tmp"
        # Only the builds of one ENVBUILD_HOME know when none of them is running.
        key = hashlib.sha256(os.fsencode(home.cache_dir())).hexdigest()[:12]
        folder = Path(parent, f"envbuild-{os.geteuid()}-{key}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
            raise UnavailableError(f"{folder} belongs to another user.", "Set TMPDIR elsewhere.")
        return folder

    @property
    def _runtime(self) -> str:
        return str(self._own_info["host"]["ociRuntime"]["path"])

    def _end_steps(self) -> None:
        if self._build_tmp and any(self._build_tmp.iterdir()):
            end_steps(self._build_tmp, self.command, self._runtime, self.env)

    def remove_left_containers(self, *, stopped: bool) -> int:
        home.if_alone(self._builds, self._remove_leftovers)
        return super().remove_left_containers(stopped=stopped)

    def _remove_leftovers(self) -> None:
        """What a killed build left. None of ours may be running."""
        self._end_steps()

    def _remove_build_containers(self, spared: set[str] | None) -> None:
        """An interrupted Podman leaves its working containers, whatever --force-rm says.

        ``spared`` are those from before the build, or None where only envbuild builds.
        """
        left = []
        for container, image in self._build_containers().items():
            # The user may have started a build of their own meanwhile.
            if spared is None or (container not in spared and self._has_our_steps(image)):
                left.append(container)
        self._remove_external(left)

    def _remove_external(self, containers: Sequence[str]) -> None:
        if containers:
            capture([*self.command, "rm", "--force", "--ignore", *containers], self.env)

    def _others_containers(self) -> set[str] | None:
        """The working containers that may be the user's own. None where only envbuild builds."""
        return set(self._build_containers())

    def _build_containers(self) -> dict[str, str]:
        """The id of each working container, with that of its image."""
        listed = json.loads(self.call("ps", "--all", "--external", "--format=json"))
        return {c["Id"]: c.get("ImageID", "") for c in listed if c.get("State") == "storage"}

    def _has_our_steps(self, image_id: str, newest: int | None = None) -> bool:
        """Whether an image is our base, or any of its ``newest`` steps (or of all) is ours."""
        image = self.image(image_id) if image_id else None
        if image is None:
            return False
        if any(tag.startswith(_OUR_NAMES) for tag in image.tags):
            return True
        with self.api() as api:
            steps = api.history(image.id)[:newest]
        return any(_OUR_PATH in step.get("CreatedBy", "") for step in steps)

    def free_layers(self, marker: str, spared: Set[str] = frozenset()) -> None:
        """Removing an image has taken them along."""

    def prune_all_builds(self, marker: str) -> None:
        # A killed build's working containers would keep every image below them.
        containers = self._build_containers().items()
        self._remove_external([c for c, image in containers if self._has_our_steps(image, 1)])
        self.prune_build_cache(marker)

    def prune_build_cache(self, marker: str) -> None:
        # Podman's cache is its nameless images. Removing one takes its nameless parents along.
        for image in self.images():
            if not image.tags:
                with self.api() as api:
                    steps = api.history(image.id)
                if steps and marker in steps[0].get("CreatedBy", ""):
                    self.remove_image(image.id)


def _finish(lines: Iterator[str]) -> None:
    """The image is there, whatever becomes of the rest of its build."""
    with suppress(subprocess.CalledProcessError, UnavailableError):
        list(lines)


def listens(path: Path) -> bool:
    """A socket's file is there a moment before it takes connections."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
