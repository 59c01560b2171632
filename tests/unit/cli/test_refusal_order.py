"""A refusal gives its reason before it searches for a remedy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SEARCHING = "Looking for the smallest change"


@pytest.mark.parametrize(
    ("pins", "reason", "code", "as_json"),
    [
        ("torch==1.4.0", "GeForce RTX 4090 (sm_89)", 1, False),
        ("torch==1.4.0", "GeForce RTX 4090 (sm_89)", 1, True),
        ("numpy==2.0", "cannot be met", 2, True),
    ],
    ids=["target", "target as JSON", "conflict as JSON"],
)
def test_the_reason_reaches_a_pipe_before_the_search_starts(shelf, pins, reason, code, as_json):
    shelf.add("torch", "1.13.0")
    Path("r.txt").write_text(pins)
    command = [sys.executable, "-m", "envbuild", "render", "-r", "r.txt", "-o", "out"]
    command += ["--python", "3.8", "--gpu", "RTX 4090", *(["--json"] if as_json else [])]
    # Both streams in one pipe, as in a CI log. With --json the reason must be on standard error.
    errors = subprocess.PIPE if as_json else subprocess.STDOUT
    env = os.environ | {"PYTHONUNBUFFERED": ""}
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=env)
    log = result.stderr if as_json else result.stdout
    assert (result.returncode, log.count(reason)) == (code, 1)
    assert log.index(reason) < log.index(SEARCHING)
    assert "--override" in result.stdout
    if as_json:
        assert json.loads(result.stdout)["remedy"]["locks"]
