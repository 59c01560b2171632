"""envbuild as a user runs it: a process, with an environment and a working folder."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from envbuild.engines.discovery import find_engine


@dataclass(frozen=True)
class User:
    env: dict
    folder: Path
    engine_command: tuple = ()
    """The engine's own program, to see what envbuild did behind its back."""
    program: tuple = (sys.executable, "-m", "envbuild")

    def with_env(self, **variables):
        return replace(self, env=self.env | variables)

    def run(self, *command, code=0):
        result = subprocess.run(
            [str(word) for word in command],
            env=self.env,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert code in (None, result.returncode), f"{result.stdout}\n{result.stderr}"
        return result

    def __call__(self, *arguments, code=0):
        result = self.run(*self.program, *arguments, code=code)
        assert "envbuild/cli/app.py" not in result.stderr, "a traceback"
        return result

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def python(self, image, source):
        return self("run", image, "--", "python", "-c", source).stdout.strip()

    def engine(self, *arguments, code=0):
        return self.run(*self.engine_command, *arguments, code=code).stdout

    def start(self, *arguments):
        return subprocess.Popen(
            [*self.program, *map(str, arguments)],
            env=self.env,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


def new_user(folder, engine, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("ENVBUILD_", "DOCKER_"))}
    env |= {"ENVBUILD_MIRRORS_ONLY": "1", "ENVBUILD_HOME": str(folder / "home")}
    (folder / "work").mkdir(parents=True)
    return User(env | {"ENVBUILD_ENGINE": engine} | variables, folder / "work")


def with_podman(user):
    """The user, with the command of their embedded engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVBUILD_HOME", user.env["ENVBUILD_HOME"])
        with find_engine("embedded") as engine:
            settings = {k: v for k, v in engine.env.items() if os.environ.get(k) != v}
            command = ("env", *(f"{k}={v}" for k, v in settings.items()), *engine.command)
    return replace(user, engine_command=command)


def statuses(certificate):
    return {check["name"]: check["status"] for check in certificate["checks"]}


def causes(certificate):
    return [check["cause"] for check in certificate["checks"] if check["status"] == "failed"]


def failures(certificate):
    """The cause of each failed check, by its name."""
    return {c["name"]: c["cause"] for c in certificate["checks"] if c["status"] == "failed"}


def check(certificate, name):
    [found] = (check for check in certificate["checks"] if check["name"] == name)
    return found
