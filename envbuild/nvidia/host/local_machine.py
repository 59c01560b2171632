"""This machine's GPUs, or why it shows none."""

import shutil
from collections.abc import Sequence

from msgspec import structs

from envbuild.matrix.causes import Cause
from envbuild.model.target import Machine
from envbuild.nvidia.host import kernel_module, libcuda, smi_errors, smi_query
from envbuild.nvidia.host.description import Description, Finding
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.visible_gpus import Gpu
from envbuild.util.process import capture, last_line

_WSL = "/usr/lib/wsl/lib/nvidia-smi"
_PATIENCE = 30
_TIMED_OUT = 124

NO_GPU = Finding(
    Cause.DRIVER_UNAVAILABLE,
    "This machine has no NVIDIA GPU.",
    "Images are still built, and checked on the CPU. Say where they must run with --gpu and "
    "--driver, or with --host.",
    "warning",
)


class _NvidiaSmi:
    """Runs the program if there is one, and keeps what it said when it failed."""

    def __init__(self) -> None:
        self.program = shutil.which("nvidia-smi") or shutil.which(_WSL)
        self.complaint = ""
        self._hangs = False

    def __call__(self, arguments: Sequence[str]) -> str | None:
        if self.program is None or self._hangs:
            return None
        result = capture([self.program, *arguments], timeout=_PATIENCE)
        self._hangs = result.returncode == _TIMED_OUT
        said = f"{result.stdout}\n{result.stderr}".strip()
        self.complaint = said or f"no output, and exit status {result.returncode}"
        return result.stdout if result.returncode == 0 else None


def local_machines(selection: Selection | None = None) -> list[Machine]:
    """This machine's GPUs, or the selected ones; none where there is no working driver."""
    return smi_query.query_machines(_NvidiaSmi(), selection, libcuda.fastest_first)


def preferred_machines(selection: Selection | None = None) -> list[Machine]:
    """The GPUs to choose a stack for: the selected ones, or all where all are hidden."""
    return local_machines(selection or Selection.parse(None)) or local_machines()


def local_gpus(selection: Selection) -> list[Gpu] | None:
    """The selected GPUs with what identifies them. None where there is no working driver."""
    return smi_query.query_gpus(_NvidiaSmi(), selection, libcuda.fastest_first)


def local_warning() -> str | None:
    """Why :func:`local_machines` is empty, unless this machine simply has no NVIDIA GPU."""
    problem = next((p for p in describe_local().problems if p != NO_GPU), None)
    if problem is None:
        return None
    return (
        f"{problem.message} So the stack is not fitted to this machine: give --gpu and --driver, "
        "or see `envbuild doctor` for the fix."
    )


def describe_local() -> Description:
    ask = _NvidiaSmi()
    found = smi_query.query(ask)
    if found.gpus:
        return found
    module, cards = kernel_module.module_version(), kernel_module.pci_cards()
    problem = _held_by_another(cards) or (
        _failure(ask.complaint, module, cards) if ask.program else _no_program(module, cards)
    )
    return Description(module, problems=(problem,))


def _held_by_another(cards: list[kernel_module.PciCard]) -> Finding | None:
    if not cards or any(card.module in (None, "nvidia") for card in cards):
        return None
    address, module = cards[0]
    fix = (
        f"Install NVIDIA's driver, blacklist {module}, rebuild the initramfs, and reboot."
        if module in ("nouveau", "nova", "NovaCore")
        else "It is set aside, as for a virtual machine. Run there, or bind it to NVIDIA's driver."
    )
    message = f"The NVIDIA card at {address} is held by {module}, which does not run CUDA."
    return Finding(Cause.DRIVER_UNAVAILABLE, message, fix)


def _failure(complaint: str, module: str | None, cards: list[kernel_module.PciCard]) -> Finding:
    problem = next(iter(smi_errors.findings(complaint)), None) or Finding(
        Cause.DRIVER_UNAVAILABLE,
        f"nvidia-smi fails: {last_line(complaint)[:200].rstrip('.')}.",
        smi_errors.ASK_THE_KERNEL,
    )
    if module:
        seen = f"The loaded kernel module is {module}."
    elif cards:
        seen = f"There is an NVIDIA card at {cards[0].address}."
    else:
        # Not proof that there is none: WSL shows its GPU on no PCI bus as NVIDIA's.
        seen = "No NVIDIA card shows on the PCI bus."
    return structs.replace(problem, message=f"{problem.message} {seen}")


def _no_program(module: str | None, cards: list[kernel_module.PciCard]) -> Finding:
    if module:
        message = f"NVIDIA's kernel module {module} is loaded, but nvidia-smi is not on PATH."
        fix = "Install the driver's utilities. If this is a container, start it with --gpus all."
        return Finding(Cause.DRIVER_UNAVAILABLE, message, fix)
    if cards:
        message = f"There is an NVIDIA card at {cards[0].address}, but no driver for it."
        return Finding(Cause.DRIVER_UNAVAILABLE, message, smi_errors.INSTALL_DRIVER)
    return NO_GPU
