"""What an engine is asked to build."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from envbuild.engines.mounts import CSV_CHARACTERS, csv_field, plain_path

EPOCH = 1686355200
"""The time of every file that a build makes, as in ``installers/sources.sh``. Debian 12 came out
on this day. Zero would not do: a zip file takes nothing from before 1980."""


@dataclass(frozen=True)
class BuildSpec:
    folder: Path
    tag: str
    arguments: Mapping[str, str]
    secrets: Mapping[str, Path]
    platform: str | None = None
    host_network: bool = False
    no_cache: bool = False
    target: str | None = None
    """The stage to stop at."""
    sealed: bool = False
    """No step gets a network, nor the proxies that an engine passes on unasked."""

    @contextmanager
    def with_plain_secrets(self) -> Iterator["BuildSpec"]:
        """The same build, with secrets whose paths no engine can misread."""
        with ExitStack() as links:
            secrets = {
                name: links.enter_context(plain_path(path, CSV_CHARACTERS))
                for name, path in self.secrets.items()
            }
            yield replace(self, secrets=secrets)

    def shell_arguments(self, program: str) -> str:
        """The arguments for a user to paste after ``docker build`` or ``podman build``."""
        words, redirections = [], []
        for descriptor, (name, path) in enumerate(self.secrets.items(), start=3):
            source = f"src={path}"
            if program == "docker" and set(CSV_CHARACTERS) & set(source):
                source = csv_field(source)
            elif "," in source:
                # Podman splits the value at every comma and knows no quotes.
                source = f"src=/dev/fd/{descriptor}"
                redirections.append(f"{descriptor}<{shlex.quote(str(path))}")
            words += ["--secret", f"id={name},{source}"]
        *flags, tag_flag, tag, folder = replace(self, secrets={}).flags()
        return " ".join([shlex.join([*flags, *words, tag_flag, tag, folder]), *redirections])

    def flags(self) -> list[str]:
        """The arguments of ``docker build`` and of ``podman build``."""
        flags = ["--platform", self.platform] if self.platform else []
        if self.sealed or self.host_network:
            flags += ["--network", "none" if self.sealed else "host"]
        flags += ["--target", self.target] if self.target else []
        flags += ["--no-cache"] if self.no_cache else []
        for name, value in self.arguments.items():
            flags += ["--build-arg", f"{name}={value}"]
        for name, path in self.secrets.items():
            flags += ["--secret", f"id={name},src={path}"]
        return [*flags, "-t", self.tag, str(self.folder)]
