"""Ending what a Podman that was stopped in mid-build leaves: the step, its mounts, its files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from envbuild.util.process import capture


def end_steps(folder: Path, podman: Sequence[str], runtime: str, env: Mapping[str, str]) -> None:
    """``folder`` is the TMPDIR of Podman's builds, of which none may be running."""
    # Without root, all of it is in Podman's own namespaces.
    inside = [*podman, "unshare"] if os.geteuid() else []

    def mounts(step: Path) -> list[str]:
        table = capture([*inside, "cat", "/proc/self/mounts"], env).stdout
        escaped = re.findall(r"(?m)^[^ ]* ([^ ]+)", table)
        places = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), e) for e in escaped)
        return [place for place in places if f"/{step.name}/" in place]

    # Steps, contexts and secrets; and copies of layers, which can be gigabytes.
    for step in [*folder.glob("buildah*[0-9]"), *folder.glob("container_images_*")]:
        if step.name.startswith("buildah-cache"):
            continue
        if re.fullmatch("buildah[0-9]+", step.name):
            capture([*inside, runtime, "delete", "--force", f"buildah-{step.name}"], env)
        if found := mounts(step):
            capture([*inside, "umount", "--lazy", *reversed(found)], env)
        # Through a mount, this would remove the files of an image or of the context.
        if not mounts(step):
            capture([*inside, "rm", "-rf", "--", step], env)
