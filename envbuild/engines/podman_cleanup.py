"""Cleaning up after an interrupted Podman build: its running steps, mounts and temporary files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from envbuild.util.process import run_captured


def clean_build_tmp(
    build_tmp: Path, podman: Sequence[str], oci_runtime: str, env: Mapping[str, str]
) -> None:
    """Stop the processes and remove the files that interrupted builds left in ``build_tmp``.

    ``build_tmp`` is the builds' TMPDIR. Call this only while no build is using it. ``podman`` is
    the command that runs Podman, and ``oci_runtime`` is the path of its runc or crun.
    """
    # Without root, the processes and mounts are visible only in Podman's own namespaces.
    unshare = [*podman, "unshare"] if os.geteuid() != 0 else []
    # buildah* folders hold steps, contexts and secrets. container_images_* folders hold copies of
    # whole layers.
    leftovers = [*build_tmp.glob("buildah*[0-9]"), *build_tmp.glob("container_images_*")]
    for folder in leftovers:
        if folder.name.startswith("buildah-cache"):
            continue
        if re.fullmatch("buildah[0-9]+", folder.name):
            run_captured(
                [*unshare, oci_runtime, "delete", "--force", f"buildah-{folder.name}"], env
            )
        mount_points = _list_mount_points(folder, unshare, env)
        if mount_points:
            run_captured([*unshare, "umount", "--lazy", *reversed(mount_points)], env)
        # Through a remaining mount, rm would delete the files of an image or of the context.
        if not _list_mount_points(folder, unshare, env):
            run_captured([*unshare, "rm", "-rf", "--", folder], env)


def _list_mount_points(folder: Path, unshare: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Return the mount points inside a folder, in the order in which they were mounted.

    ``unshare`` is the command prefix that enters a rootless Podman's namespaces, or empty for root.
    """
    mount_table = run_captured([*unshare, "cat", "/proc/self/mounts"], env).stdout
    mount_points = []
    for escaped in re.findall(r"(?m)^[^ ]* ([^ ]+)", mount_table):
        # The kernel writes spaces and other special characters as octal escapes.
        path = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), escaped)
        if f"/{folder.name}/" in path:
            mount_points.append(path)
    return mount_points
