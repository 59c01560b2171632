"""One way of giving GPUs to a container, for an engine's API and for its command alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from docker.types import DeviceRequest, Mount

from envbuild.engines.mounts import bind_flag

Method = Literal["device request", "CDI", "direct"]

NO_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""A daemon whose default runtime is NVIDIA's would otherwise add GPUs unasked."""


@dataclass(frozen=True)
class GpuRequest:
    method: Method
    names: Sequence[str] = ("all",)
    """The GPUs, as the NVIDIA Container Toolkit knows them."""
    variables: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[int] = ()
    devices: Mapping[str, Path] = field(default_factory=dict)
    """By their path in the container, as are ``files``."""
    files: Mapping[str, Path] = field(default_factory=dict)
    library_folder: str | None = None
    """Where the driver is. It is searched last, as it is with the toolkit."""
    compat_folder: str | None = None
    """The image's forward-compatibility driver, where that is to be used. It is searched first."""

    def environment(self, image: Mapping[str, str], asked: Mapping[str, str]) -> dict[str, str]:
        """The variables to set in a container: those asked for, and those that the GPUs need."""
        found = {**NO_GPUS, **self.variables, **asked}
        if self.method == "device request":
            found["NVIDIA_VISIBLE_DEVICES"] = ",".join(self.names)
        if self.library_folder:
            own = {**image, **asked}.get("LD_LIBRARY_PATH", "")
            last = None if self.library_folder in own.split(":") else self.library_folder
            found["LD_LIBRARY_PATH"] = ":".join(filter(None, (self.compat_folder, own, last)))
        return found

    def host_config(self) -> dict[str, Any]:
        """Arguments of the SDK's ``create_host_config``."""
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
        """The same as flags of ``run``."""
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
