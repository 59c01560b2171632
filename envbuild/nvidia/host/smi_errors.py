"""Recognise the errors that ``nvidia-smi`` and similar tools print instead of a list of GPUs."""

import re

from envbuild.matrix.causes import Cause
from envbuild.nvidia.host.description import HostProblem

INSTALL_DRIVER = (
    "Install NVIDIA's driver from your distribution, and reboot. Under WSL, install it in Windows."
)
READ_KERNEL_LOG = "`sudo dmesg | grep -i nvrm` usually says why. Reboot, or reinstall the driver."

# Each row is a pattern, a cause, a message and a fix.
# The patterns are matched against lower-case text with single spaces.
_KNOWN_ERRORS = (
    (
        r"driver/library version mismatch|nvrm: api mismatch|unsupported display driver / cuda"
        r"|cuinit failed with cuda error 803",
        Cause.DRIVER_MISMATCH,
        "The driver's kernel module and its libraries are of different versions.",
        "Reboot: the driver was updated while the old module was loaded. If that does not help, "
        "two drivers are installed: remove one.",
    ),
    (
        r"couldn.?t communicate with (?:the )?nvidia driver|driver not loaded",
        Cause.DRIVER_UNAVAILABLE,
        "nvidia-smi is installed, but the driver's kernel module is not loaded.",
        "Run `sudo modprobe nvidia`. After a kernel update, install the kernel's headers and run "
        "`sudo dkms autoinstall`. With Secure Boot, the module must be signed.",
    ),
    (
        r"unable to (?:determine|detect) the device handle|gpu is lost|fallen off the bus",
        Cause.DRIVER_UNAVAILABLE,
        "The driver has lost contact with a GPU.",
        "Reboot. If it happens again, check the card's power, cooling and seating; "
        "`sudo dmesg | grep Xid` names the fault.",
    ),
    (
        r"no devices were found|no cuda.capable device is detected",
        Cause.DRIVER_UNAVAILABLE,
        "The driver is there, but finds no GPU that it can use.",
        "`sudo dmesg | grep -i nvrm` usually says why: Blackwell and newer need the open kernel "
        "module, and old GPUs a legacy branch. In a cluster's job, ask for a GPU.",
    ),
    (
        r"cuinit failed with cuda error 802",
        Cause.DRIVER_UNAVAILABLE,
        "CUDA does not start, because the GPUs' NVSwitch fabric is not ready.",
        "Install nvidia-fabricmanager in the driver's exact version, and start that service.",
    ),
    (
        r"'direct': a container starts, but cuinit failed with cuda error 999",
        Cause.DRIVER_UNAVAILABLE,
        "CUDA does not start in a container that has the driver's files and devices.",
        "Run `sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm`, or reboot.",
    ),
    (
        r"gpu access blocked by the operating system",
        Cause.DRIVER_UNAVAILABLE,
        "The operating system blocks access to the GPU.",
        "On Windows, use WSL 2 and run `wsl --update`. In a container, start it with --gpus all.",
    ),
    (
        r"nvml: insufficient permissions",
        Cause.DRIVER_UNAVAILABLE,
        "This user may not open the GPU's device files.",
        "Join the group that owns /dev/nvidia0, often video. In a container, check SELinux.",
    ),
    (
        r"nvml: unknown error",
        Cause.CONTAINER_NO_GPU,
        "nvidia-smi cannot open the GPU, as when a running container loses its devices.",
        "Restart the container. If it happens again, pass the GPU with CDI "
        "(--device nvidia.com/gpu=all). Outside a container, reboot.",
    ),
    (
        r"couldn.?t find (?:libnvidia-ml|nvml\.dll)|libnvidia-ml\.so[.0-9]{0,9}: cannot open",
        Cause.DRIVER_UNAVAILABLE,
        "The driver's management library is missing.",
        "Reinstall the driver. In a container, start it with --gpus all and install none inside.",
    ),
    (
        r"nvidia-smi[:'\"]{0,2} (?:command )?not found|command not found: nvidia-smi"
        r"|nvidia-smi[:'\"]{0,2} (?:is not recognized|no such file|executable file not found)",
        Cause.DRIVER_UNAVAILABLE,
        "nvidia-smi is not installed, so there is probably no driver.",
        f"{INSTALL_DRIVER} In a container, start it with --gpus all.",
    ),
    (
        r"unsatisfied condition: cuda>=",
        Cause.DRIVER_TOO_OLD,
        "The NVIDIA Container Toolkit refuses the image, which asks for a newer driver.",
        "Update the driver, or use an image with an older CUDA.",
    ),
    (
        r"could not select device driver|unresolvable cdi devices",
        Cause.CONTAINER_NO_GPU,
        "The container engine cannot pass a GPU through.",
        "Install the NVIDIA Container Toolkit, and restart the engine.",
    ),
    (
        r"driver version is insufficient for cuda runtime",
        Cause.DRIVER_TOO_OLD,
        "The driver is missing, or older than the CUDA that the program was built with.",
        "`nvidia-smi` shows which. Update the driver, or use an older CUDA.",
    ),
    (
        r"nvidia driver version ?: (?:no cuda|could not collect)",
        Cause.DRIVER_UNAVAILABLE,
        "collect_env found no working NVIDIA driver.",
        "Run `nvidia-smi` there: if the machine has an NVIDIA GPU, its message says why.",
    ),
)


def find_driver_problems(output: str) -> list[HostProblem]:
    """Return the driver problems that a tool's output reports."""
    text = " ".join(output.lower().split())
    problems = []
    for pattern, cause, message, fix in _KNOWN_ERRORS:
        if re.search(pattern, text):
            problems.append(HostProblem(cause, message, fix))
    if not problems and re.search(r"failed to initiali[sz]e nvml|nvidia-smi has failed", text):
        return [
            HostProblem(Cause.DRIVER_UNAVAILABLE, "nvidia-smi fails to start.", READ_KERNEL_LOG)
        ]
    return problems
