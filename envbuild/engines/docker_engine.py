"""Docker, with or without buildx."""

import json
import os
import re
import shutil
import socket
from collections.abc import Generator, Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import DockerException

from envbuild.engines import conda_tools
from envbuild.engines.engine import API_TIMEOUT, BuildSpec, Engine
from envbuild.engines.gpu.gpu_access import Method
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import is_loopback
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.process import capture
from envbuild.util.progress import SILENT, Progress

_PATIENCE = 5
# Older clients have BuildKit built in; from this release on it comes from the buildx plugin.
_NEEDS_BUILDX = 23
# The client fills these from its config.json, unless they are given.
_NO_PROXIES = [
    f"--build-arg={spelled(f'{kind}_proxy')}="
    for kind in ("http", "https", "ftp", "all", "no")
    for spelled in (str.lower, str.upper)
]


class Docker(Engine):
    """The daemon that ``DOCKER_HOST`` or the current context names."""

    def __init__(self) -> None:
        program = shutil.which("docker")
        try:
            ssh = shutil.which("ssh") is not None
            self._api = docker.from_env(timeout=_PATIENCE, use_ssh_client=ssh).api
            components = self._api.version().get("Components") or ()
        except (DockerException, requests.RequestException, OSError) as error:
            denied = "Permission denied" in str(error)
            raise UnavailableError(
                "This user may not use Docker." if denied else "Docker does not answer.",
                ("Join the docker group" if denied else "Start it, check DOCKER_HOST")
                + ", or use --engine embedded.",
            ) from error
        if any("Podman" in component.get("Name", "") for component in components):
            raise UnavailableError("Docker's socket is Podman's.", "Use --engine podman.")
        if program is None:
            raise UnavailableError(
                "Docker answers, but the docker command is not on PATH.",
                "Install it, or use --engine embedded.",
            )
        self._api.timeout = API_TIMEOUT
        super().__init__("docker", [program], os.environ)

    def close(self) -> None:
        self._api.close()

    def _client(self) -> docker.APIClient:
        return self._api

    @cached_property
    def has_bridge(self) -> bool:
        with self.api() as api:
            return any(network["Name"] == "bridge" for network in api.networks())

    @property
    def is_remote(self) -> bool:
        url = self._api.base_url
        return url == "http+docker://ssh" or not ("+docker" in url or is_loopback(url))

    @property
    def layer_copies(self) -> int:
        # The containerd store keeps each layer compressed as well as unpacked.
        return int("containerd" in str(self.info.get("DriverStatus")))

    def gpu_methods(self) -> list[Method]:
        return ["device request", "CDI"] if self.info.get("CDISpecDirs") else ["device request"]

    def network_flags(self, ports: Sequence[str]) -> list[str]:
        if self.has_bridge:
            return [f"--publish={port}" for port in ports]
        if moved := next((p for p in ports if not re.fullmatch(r"([0-9-]+):\1(/\w+)?", p)), None):
            raise BadInputError(
                f"This Docker has no bridge network, so it cannot map -p {moved}.",
                "Containers share this machine's network: use the container's own port.",
            )
        return ["--network=host"]

    def builder(self, sources: Sources, progress: Progress) -> tuple[dict[str, str], list[str]]:
        command = ["docker", "build"]
        found = re.search(r"version ([0-9]+)", capture([*self.command, "--version"]).stdout)
        if found and int(found[1]) < _NEEDS_BUILDX:
            return {"DOCKER_BUILDKIT": "1"}, command
        if capture([*self.command, "buildx", "version"], self.env).returncode == 0:
            return {}, command
        return self._with_own_buildx(sources, progress), command

    def _with_own_buildx(self, sources: Sources, progress: Progress) -> dict[str, str]:
        """Variables that give the docker command a plugin without touching the user's settings."""
        prefix = conda_tools.install("buildx", ["docker-buildx"], sources, progress)
        config = home.cache_dir("docker")
        settings = {"cliPluginsExtraDirs": [str(prefix / "bin")]}
        home.write_atomic(config / "config.json", json.dumps(settings).encode())
        variables = {"DOCKER_CONFIG": str(config)}
        context = capture([*self.command, "context", "show"], self.env).stdout.strip()
        if context not in ("", "default"):
            own = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
            with home.exclusive("docker-settings", SILENT):
                link, wanted = config / "contexts", own.absolute() / "contexts"
                if not link.is_symlink() or link.readlink() != wanted:
                    link.unlink(missing_ok=True)
                    link.symlink_to(wanted)
            variables["DOCKER_CONTEXT"] = context
        return variables

    def build(
        self, spec: BuildSpec, sources: Sources, progress: Progress
    ) -> Generator[str, None, None]:
        variables, _ = self.builder(sources, progress)
        env = self.env | variables | {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        # Another builder could not see the base, which is in the daemon's own store.
        env.pop("BUILDX_BUILDER", None)
        command = [*self.command, "build", "--progress=plain", *(_NO_PROXIES * spec.sealed)]
        stream = self._stream_own_buildx if "DOCKER_CONFIG" in variables else self._stream
        with spec.with_plain_secrets() as plain:
            yield from stream([*command, *plain.flags()], env)

    def _stream_own_buildx(
        self, command: Sequence[str], env: Mapping[str, str]
    ) -> Generator[str, None, None]:
        """With fresh state, since one damaged record there would fail every later build."""
        with home.scratch() as state:
            # Under a new name each time, the daemon would keep every build's context.
            (state / ".buildNodeID").write_text(socket.gethostname())
            yield from self._stream(command, {**env, "BUILDX_CONFIG": str(state)})

    def prune_build_cache(self, marker: str) -> None:
        self._prune_steps(_marked_steps(self._cached_steps(), marker))

    def prune_all_builds(self, marker: str) -> None:
        records = self._cached_steps()
        ours = _marked_steps(records, marker)
        # The record below our first step keeps the base's files after its image has gone.
        # Docker spares it while another's step is on top of it.
        below = {
            parent for record in records if record["ID"] in ours for parent in _parents(record)
        }
        bases = {r["ID"] for r in records if r.get("Description", "").startswith("from local")}
        self._prune_steps(ours | (below & bases))

    def idle_steps(self) -> Set[str]:
        return {record["ID"] for record in self._cached_steps() if _is_idle(record)}

    def free_layers(self, marker: str, spared: Set[str] = frozenset()) -> None:
        idle = list(filter(_is_idle, self._cached_steps()))
        ours = {r["ID"] for r in idle if marker in r.get("Description", "")}.difference(spared)
        while above := {r["ID"] for r in idle if ours.intersection(_parents(r))} - ours:
            ours |= above
        self._prune_steps(ours)

    def _cached_steps(self) -> list[dict[str, Any]]:
        with self.api() as api:
            return list(api.df().get("BuildCache") or ())

    def _prune_steps(self, ours: set[str]) -> None:
        with self.api() as api:
            # A step can only go once those on top of it have, so repeat until none does.
            while ours:
                before = len(ours)
                for start in range(0, before, 100):
                    wanted: Any = {"id": "|".join(sorted(ours)[start : start + 100])}
                    api.prune_builds(filters=wanted, all=True)
                ours &= {record["ID"] for record in self._cached_steps()}
                if len(ours) == before:
                    return


def _is_idle(record: dict[str, Any]) -> bool:
    return not record.get("Shared") and not record.get("InUse")


def _parents(record: dict[str, Any]) -> list[str]:
    """The API has spelled this three ways."""
    return record.get("Parents") or record.get(" Parents") or [record.get("Parent", "")]


def _marked_steps(records: list[dict[str, Any]], marker: str) -> set[str]:
    """The cached steps that name the marker, and the COPY steps next to them.

    Older daemons describe every COPY alike, so only its place tells whose it is.
    """
    ours = {record["ID"] for record in records if marker in record.get("Description", "")}
    copies = {record["ID"] for record in records if record.get("Description") == "fileop target"}
    links = [{record["ID"], parent} for record in records for parent in _parents(record)]
    while beside := {step for link in links if link & ours for step in link & copies} - ours:
        ours |= beside
    return ours
