"""Running commands so that the kit's report has each of them, with its output."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
_GRACE_SECONDS = 5
_SHOWN_CHARACTERS = 3000


def record(kind, **fields):
    """Add an entry to the file from which the kit writes its report, if the kit runs the tests."""
    path = os.environ.get("ENVBUILD_TESTS_RECORDS")
    if path:
        with open(path, "a") as records:
            print(json.dumps({"kind": kind, **fields}), file=records)


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    def __str__(self):
        output = f"{self.stdout[-_SHOWN_CHARACTERS:]}\n{self.stderr[-_SHOWN_CHARACTERS:]}"
        return f"exit code {self.code}: {output.strip()}"

    def json(self):
        try:
            return json.loads(self.stdout)
        except ValueError:
            pytest.fail(f"The command printed no JSON, and ended with {self}", pytrace=False)


@dataclass(frozen=True)
class Shell:
    """A user's environment variables and working folder."""

    env: dict
    folder: Path
    prefix: tuple = ()
    """The command that changes to this user."""

    def with_env(self, **variables):
        return replace(self, env=self.env | variables)

    def run(self, *command, code=0):
        """Run a command until the kit's deadline at most. ``code=None`` accepts any exit code."""
        deadline = os.environ.get("ENVBUILD_TESTS_DEADLINE")
        seconds_left = float(deadline) - time.time() if deadline else None
        if seconds_left is not None and seconds_left <= 0:
            pytest.fail("The time was up before this could start.", pytrace=False)
        words = [str(word) for word in (*self.prefix, *command)]
        started = time.monotonic()
        # Files, because a process that the engine leaves running would hold a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                words,
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds_left)
            finally:
                was_stopped = process.poll() is None
                if was_stopped:
                    _stop(process)
                result = Result(process.returncode, _read(stdout), _read(stderr))
                seconds = round(time.monotonic() - started, 1)
                record("command", command=shlex.join(words), seconds=seconds, **vars(result))
        if was_stopped:
            pytest.fail(f"The time was up, and the command ended with {result}", pytrace=False)
        if code not in (None, result.code):
            pytest.fail(f"The command ended with {result}", pytrace=False)
        return result

    def envbuild(self, *arguments, code=0):
        return self.run(sys.executable, "-m", "envbuild", *arguments, code=code)

    def verify(self, *arguments):
        """Return the certificate, whether it passed or not."""
        result = self.envbuild("verify", *arguments, "--json", code=None)
        certificate = result.json()
        assert "checks" in certificate, str(result)
        assert result.code == (0 if certificate["status"] == "passed" else 1), str(result)
        return certificate


def failed_checks(certificate):
    """The detail of each failed check, by its name."""
    checks = certificate["checks"]
    return {check["name"]: check["detail"] for check in checks if check["status"] == "failed"}


def assert_passed(certificate):
    failures = [f"{name}: {detail}" for name, detail in failed_checks(certificate).items()]
    if certificate["status"] != "passed":
        pytest.fail("\n".join(failures), pytrace=False)


def _stop(process):
    # First as Ctrl-C does, so that envbuild removes its containers.
    for stop_signal in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)


def _read(file):
    file.seek(0)
    return file.read().decode(errors="replace")
