"""The arguments of one ``docker build`` or ``podman build``."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from envbuild.engines.mounts import CSV_CHARACTERS, quote_csv_field, safe_path

BUILD_TIMESTAMP = 1686355200
"""The fixed modification time of every file that a build makes, so that builds are reproducible.

It is the release date of Debian 12. Zero would not work: zip files reject dates before 1980.
``installers/sources.sh`` has a copy of this value.
"""


@dataclass(frozen=True)
class BuildSpec:
    """A build context on disk, and the options to build it with."""

    folder: Path
    tag: str
    arguments: Mapping[str, str]
    """The values for ``--build-arg``."""
    secrets: Mapping[str, Path]
    """The files for ``--secret``, by id."""
    platform: str | None = None
    host_network: bool = False
    no_cache: bool = False
    target: str | None = None
    """The stage to stop at."""
    offline: bool = False
    """Whether to build without a network, and without the proxy variables that engines add."""

    @contextmanager
    def with_safe_secret_paths(self) -> Iterator["BuildSpec"]:
        """Yield a copy of this spec whose secret paths are safe to pass to ``--secret``.

        The engine parses that flag as CSV, so a path with a character such as a comma is replaced
        by a temporary symbolic link.
        """
        with ExitStack() as links:
            secrets = {
                name: links.enter_context(safe_path(path, CSV_CHARACTERS))
                for name, path in self.secrets.items()
            }
            yield replace(self, secrets=secrets)

    def cli_arguments(self) -> list[str]:
        """Return the arguments that follow ``docker build`` or ``podman build``."""
        arguments = self._option_flags()
        for name, path in self.secrets.items():
            arguments += ["--secret", f"id={name},src={path}"]
        return [*arguments, "-t", self.tag, str(self.folder)]

    def shell_arguments(self, program: str) -> str:
        """Return the build's arguments as shell text that a user can paste after ``docker build``.

        ``program`` is ``docker`` or ``podman``, which need different quoting for the paths of
        secrets.
        """
        arguments = self._option_flags()
        redirections = []
        for descriptor, (name, path) in enumerate(self.secrets.items(), start=3):
            source = f"src={path}"
            if program == "docker" and set(CSV_CHARACTERS) & set(source):
                source = quote_csv_field(source)
            elif "," in source:
                # Podman splits the value at every comma, even in quotes, so the shell opens it.
                source = f"src=/dev/fd/{descriptor}"
                redirections.append(f"{descriptor}<{shlex.quote(str(path))}")
            arguments += ["--secret", f"id={name},{source}"]
        arguments += ["-t", self.tag, str(self.folder)]
        return " ".join([shlex.join(arguments), *redirections])

    def _option_flags(self) -> list[str]:
        flags = []
        if self.platform:
            flags += ["--platform", self.platform]
        if self.offline:
            flags += ["--network", "none"]
        elif self.host_network:
            flags += ["--network", "host"]
        if self.target:
            flags += ["--target", self.target]
        if self.no_cache:
            flags.append("--no-cache")
        for name, value in self.arguments.items():
            flags += ["--build-arg", f"{name}={value}"]
        return flags
