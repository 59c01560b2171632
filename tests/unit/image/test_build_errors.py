"""A failed build shows its real cause, whatever the engine says while it cleans up."""

from pathlib import Path

import pytest

from envbuild.image.build_log import BuildLog
from envbuild.image.render_context import render
from envbuild.util.progress import SILENT

MOUNTS = "--mount=type=bind,from=installers,source=/opt/envbuild-installers,target=/opt/i " * 3
STEP = f"RUN {MOUNTS}--mount=type=bind,source=layers/framework,target=/opt/layer sh wheels.sh"
MERGED = f"/home/me/data/engine/storage/overlay/{'5' * 64}/merged"
LOGGED = f'time="2026-01-01T00:00:00Z" level=error msg="Unmounting {MERGED}: invalid argument"'
# As Buildah joins them: the failure of its cleanup comes first.
JOINED = f'Error: unmounting "{MERGED}": device or resource busy: building at STEP "{STEP}": '


def failure(lock, *lines):
    log = BuildLog(render(lock), [], SILENT)
    for line in lines:
        log.read_line(line + "\n")
    return log.explain_failure(Path("build.log"))


@pytest.mark.parametrize(
    ("lines", "cause", "code"),
    [
        (["Hash mismatch for torch", *[LOGGED] * 20, JOINED + "exit status 1"], "Hash mismatch", 1),
        (["Installed 1 package", JOINED + "write: input/output error"], "input/output error", 1),
        ([f'Error: building at STEP "{STEP}": runc: not found', LOGGED], "runc: not found", 1),
        (
            [
                "Installed 1 package",
                f"Error: committing container for step {{Env:[] Original:{STEP}}}: "
                "writing blob: no space left on device",
                f"Error: unmounting {MERGED}: invalid argument",
            ],
            "no space left on device",
            3,
        ),
    ],
)
def test_podmans_cleanup_does_not_hide_the_cause(sample_lock, lines, cause, code):
    error = failure(sample_lock, f"[3/3] STEP 5/9: {STEP}", *lines)
    assert (cause in error.message, error.exit_code) == (True, code)
    assert "nmounting" not in error.message


def test_a_failed_cleanup_is_shown_when_nothing_else_failed(sample_lock):
    lines = (f"[3/3] STEP 5/9: {STEP}", "Installed 1 package", f"Error: unmounting {MERGED}: busy")
    assert failure(sample_lock, *lines).message.endswith("merged: busy")


def test_buildkits_own_error_follows_a_steps_output(sample_lock):
    lines = (f"#8 [stage-2 5/9] {STEP}", "#8 1.2 Installed 1 package")
    lines += ("#8 ERROR: failed to commit: input/output error", "#9 ERROR: failed to unmount")
    assert failure(sample_lock, *lines).message.endswith("failed to commit: input/output error")
