"""Choosing an engine: Docker if it answers, else Podman on PATH, else the embedded one."""

import os
import shutil

from envbuild.engines import conda_tools, embedded_engine
from envbuild.engines.docker_engine import Docker
from envbuild.engines.engine import Engine
from envbuild.engines.podman_engine import Podman
from envbuild.indexes.settings import Sources
from envbuild.util.errors import BadInputError, UnavailableError, did_you_mean, quoted
from envbuild.util.progress import SILENT, Progress

CHOICES = ("auto", "docker", "podman", "embedded")


def find_engine(
    choice: str | None = None, sources: Sources | None = None, progress: Progress = SILENT
) -> Engine:
    """The engine to use, installing the embedded one if it comes to that.

    ``choice`` defaults to ``ENVBUILD_ENGINE``, and then to ``auto``.
    """
    return existing_engine(choice, progress) or embedded_engine.Embedded(
        sources or Sources.discover(), progress
    )


def existing_engine(choice: str | None = None, progress: Progress = SILENT) -> Engine | None:
    """As :func:`find_engine`, but None where the embedded one would have to be installed."""
    choice = engine_choice(choice)
    for name, connect in (("docker", Docker), ("podman", _podman)):
        if choice in (name, "auto"):
            try:
                return connect()
            except UnavailableError as error:
                if choice == name:
                    raise
                if name == "docker" and os.environ.get("DOCKER_HOST"):
                    progress.note(f"{error} Going on without it, although DOCKER_HOST is set.")
    return (
        embedded_engine.Embedded(Sources(), progress)
        if conda_tools.installed(embedded_engine.TOOL)
        else None
    )


def engine_choice(choice: str | None) -> str:
    name = (choice or os.environ.get("ENVBUILD_ENGINE") or "auto").strip().lower()
    if name not in CHOICES:
        raise BadInputError(f"Unknown engine {quoted(name)}.", did_you_mean(name, CHOICES))
    return name


def _podman() -> Podman:
    program = shutil.which("podman")
    if program is None:
        raise UnavailableError("Podman is not on PATH.", "Install it, or use --engine embedded.")
    engine = Podman("podman", program, os.environ)
    _ = engine.info
    return engine
