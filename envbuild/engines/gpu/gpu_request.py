"""Turn a request for GPUs into arguments for the Docker SDK or for ``docker run``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from docker.types import DeviceRequest, Mount

from envbuild.engines.mounts import bind_flag

GpuMethod = Literal["device request", "CDI", "direct"]

NO_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""The environment variables that stop NVIDIA's runtime from adding GPUs to a container."""


@dataclass(frozen=True)
class GpuRequest:
    """Which GPUs a container gets, and by which method."""

    method: GpuMethod
    names: Sequence[str] = ("all",)
    """The GPUs' indexes or UUIDs, for the NVIDIA Container Toolkit."""
    variables: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[int] = ()
    devices: Mapping[str, Path] = field(default_factory=dict)
    """The device files to pass in. Each key is a path in the container, each value a host path."""
    files: Mapping[str, Path] = field(default_factory=dict)
    library_folder: str | None = None
    """The folder of the driver's libraries in the container.

    It goes last in ``LD_LIBRARY_PATH``, which matches the NVIDIA Container Toolkit's behaviour.
    """
    compat_folder: str | None = None
    """The folder of the image's forward-compatibility driver, or None to use the host's driver.

    It goes first in ``LD_LIBRARY_PATH``.
    """
    copied_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Files to write into the container before it starts, by absolute path."""
    failed_attempts: Sequence[str] = ()
    """Why each method that was tried before this one gave a container no working GPU.

    A method that the engine does not offer on this machine is not listed.
    """

    def environment(self, image_env: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
        """Return ``env`` plus the environment variables that the container needs for its GPUs.

        ``image_env`` is the image's own environment, whose ``LD_LIBRARY_PATH`` is extended.
        """
        variables = {**NO_GPUS, **self.variables, **env}
        if self.method == "device request":
            variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(self.names)
        if self.library_folder:
            library_path = {**image_env, **env}.get("LD_LIBRARY_PATH", "")
            folders = [self.compat_folder, library_path]
            if self.library_folder not in library_path.split(":"):
                folders.append(self.library_folder)
            variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
            # Triton 2.0 links with -lcuda, and looks for it only in the compiler's own folders.
            linker_path = {**image_env, **env}.get("LIBRARY_PATH", "")
            variables["LIBRARY_PATH"] = ":".join(filter(None, [linker_path, self.library_folder]))
        return variables

    def host_config(self) -> dict[str, Any]:
        """Return the arguments for the Docker SDK's ``create_host_config``."""
        requests = []
        if self.method == "CDI":
            requests.append(DeviceRequest(driver="cdi", device_ids=self._cdi_names()))
        elif self.method == "device request" and "all" in self.names:
            requests.append(DeviceRequest(count=-1, capabilities=[["gpu"]]))
        elif self.method == "device request":
            requests.append(DeviceRequest(device_ids=list(self.names), capabilities=[["gpu"]]))
        return {
            "device_requests": requests,
            "devices": self._device_mappings(),
            "mounts": [
                Mount(inside, str(path), "bind", read_only=True)
                for inside, path in self.files.items()
            ],
            "group_add": list(map(str, self.groups)),
            # SELinux would keep the container from the devices.
            "security_opt": ["label=disable"],
        }

    def flags(self) -> list[str]:
        """Return the flags for ``docker run`` or ``podman run``."""
        flags = []
        if self.method == "CDI":
            flags += [f"--device={name}" for name in self._cdi_names()]
        elif self.method == "device request":
            # The value is read as CSV, so a list of devices needs quotes of its own.
            which = "all" if "all" in self.names else f'"device={",".join(self.names)}"'
            flags.append(f"--gpus={which}")
        flags += [f"--device={mapping}" for mapping in self._device_mappings()]
        flags += [f"{bind_flag(path, inside)},readonly" for inside, path in self.files.items()]
        return [*flags, *(f"--group-add={group}" for group in self.groups)]

    def _cdi_names(self) -> list[str]:
        return [f"nvidia.com/gpu={name}" for name in self.names]

    def _device_mappings(self) -> list[str]:
        return [f"{path}:{inside}:rw" for inside, path in self.devices.items()]
