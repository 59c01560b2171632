"""Connect to a container engine, and read facts about it such as its version and storage path."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import docker
import requests
from docker.errors import APIError, DockerException

from envbuild.indexes.download_errors import DISK_FULL, DISK_HINT
from envbuild.model.platform import DEFAULT_PLATFORM, Platform, find_platform
from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, run_captured

API_TIMEOUT_SECONDS = 600


class EngineClient(ABC):
    """A connection to an engine, through both its CLI and the Docker API (which Podman serves)."""

    has_single_id = False
    """Whether root is the only user id in a container, as in a user namespace without subuids."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.name = name
        """``docker``, ``podman`` or ``embedded``."""
        self.command = list(command)
        """The words that start each of the engine's command lines, such as ``["docker"]``."""
        self.env = dict(env)
        """The environment variables with which the engine's commands are run."""
        self.emulator_variables: dict[str, dict[str, str]] = {}
        """For each platform that ``require_platform`` has run, the variables for its emulator."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Close the connection, and stop Podman's API service if envbuild started it."""

    @abstractmethod
    def _api_client(self) -> docker.APIClient:
        """Return a connected client for the Docker API."""

    @contextmanager
    def api(self) -> Iterator[docker.APIClient]:
        """Yield the API client, and turn its errors into ``UnavailableError``."""
        try:
            yield self._api_client()
        except APIError as error:
            reason = str(error.explanation)
            raise UnavailableError(
                f"The engine ({self.name}) says: {reason}", disk_full_hint(reason)
            ) from error
        except (DockerException, requests.RequestException) as error:
            raise UnavailableError(
                f"The engine ({self.name}) stopped answering.", "Start it, and try again."
            ) from error

    def run_cli(self, *arguments: str) -> str:
        """Run a subcommand of the engine and return its output. Raise if it fails."""
        result = run_captured([*self.command, *arguments], self.env)
        if result.returncode != 0:
            reason = last_line(result.stderr)
            raise UnavailableError(
                f"The engine ({self.name}) could not {arguments[0]}: {reason}",
                disk_full_hint(reason),
            )
        return result.stdout

    @cached_property
    def info(self) -> dict[str, Any]:
        """What ``docker info`` reports about the engine and its machine."""
        with self.api() as api:
            return dict(api.info())

    @property
    @abstractmethod
    def is_remote(self) -> bool:
        """Whether the engine runs on another machine."""

    @property
    def description(self) -> str:
        """The engine's name and version, for messages and certificates."""
        return f"{self.name} {self.info.get('ServerVersion', '')}".strip()

    @property
    def platform(self) -> Platform:
        """The platform of the engine's machine, or the default if envbuild does not support it."""
        return find_platform(self.info.get("Architecture") or "") or DEFAULT_PLATFORM

    def emulates(self, platform: Platform) -> bool:
        """Return whether a platform has a different processor than the engine's machine."""
        return not platform.matches_architecture(self.info.get("Architecture"))

    def start_emulator(self, platform: Platform) -> None:  # noqa: B027
        """Set up an emulator for this engine alone, if it needs one and that is possible."""

    def user_namespace_for(self, platform: str | None) -> str | None:
        """Return the ``--userns`` value with which a platform's containers get their emulator."""
        return None

    @property
    def rootless(self) -> bool:
        """Whether the engine runs without root privileges."""
        return any("rootless" in option for option in self.info.get("SecurityOptions") or ())

    @property
    def own_user(self) -> str:
        """The ``--user`` value with which a container can write the current user's files."""
        # A rootless engine maps the container's root to the current user.
        if self.rootless or self.has_single_id:
            return "0:0"
        return f"{os.getuid()}:{os.getgid()}"

    @property
    def shared_memory(self) -> int:
        """The size in bytes for a container's ``/dev/shm``, which PyTorch's data loaders use."""
        # This is only an upper limit, so a generous value reserves no memory.
        return max(int(self.info.get("MemTotal", 0)) // 2, 2**30)

    @property
    def uses_containerd_store(self) -> bool:
        """Whether containerd keeps the images, as it does in a new installation of Docker 29."""
        return "containerd" in str(self.info.get("DriverStatus"))

    @property
    def storage(self) -> Path:
        """The folder, on the engine's machine, in which it stores images."""
        return Path(self.info.get("DockerRootDir") or "/")


def disk_full_hint(engine_message: str) -> str | None:
    """Return advice on freeing disk space, if an engine's message says that the disk is full."""
    return DISK_HINT if re.search(DISK_FULL, engine_message) else None
