"""NVIDIA's forward compatibility: a newer CUDA on a frozen driver, for data-centre GPUs."""

from collections.abc import Sequence
from functools import cache

from msgspec import structs

from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.target import Machine
from envbuild.nvidia import drivers
from envbuild.nvidia.gpus import known_gpu, sm_name


def serves(machine: Machine, cuda: str) -> bool:
    """Whether the compatibility driver that the machine is given lets it run this CUDA."""
    row = GLOBAL.forward.get(machine.cuda_compat) if machine.cuda_compat else None
    return (
        row is not None
        and version(cuda) <= version(row.cuda)
        # Exactly these branches: the numbers between them are Windows', which has no such driver.
        and str(version(machine.effective_driver).major) in row.branches.split()
        and in_data_centre(machine)
    )


def branch_for(cuda: str | None) -> str | None:
    """The driver branch that the compatibility driver of a CUDA series is taken from."""
    return next((str(row.branch) for row in GLOBAL.drivers if row.max_cuda == cuda), None)


def runs_on_branch(compat_driver: str, host_driver: str) -> bool:
    """Whether NVIDIA lists the host's driver branch for this compatibility driver."""
    own = drivers.branch_of(compat_driver)
    row = GLOBAL.forward.get(own.max_cuda) if own else None
    return row is not None and str(version(host_driver).major) in row.branches.split()


def fails_on_geforce(compat_driver: str, machine: Machine) -> bool:
    """Whether CUDA would fail with error 804 in an image that has this compatibility driver.

    The NVIDIA Container Toolkit puts it ahead of a host driver of an older branch, and does not
    look at the GPU (cmd/nvidia-cdi-hook/cudacompat; libnvidia-container, src/nvc_mount.c).
    """
    host = drivers.branch_of(machine.effective_driver)
    is_older = host is None or host.branch < version(compat_driver).major
    return is_older and _gpu_kinds(machine.gpu, machine.compute_capability) == {"geforce"}


def driver_for(cuda: str, machines: Sequence[Machine]) -> str | None:
    """The compatibility driver to be had that helps the most of these machines, and harms none."""
    behind = [m for m in machines if drivers.support(m.effective_driver, cuda) != "full"]
    helped = {
        row.cuda: sum(serves(machine, cuda) for machine in given(behind, row.cuda))
        for row in GLOBAL.forward.values()
        if row.conda and not _harms_any(row.cuda, machines)
    }
    best = max(helped, key=helped.__getitem__, default=None)
    return best if best and helped[best] else None


def given(machines: Sequence[Machine], compat: str | None) -> list[Machine]:
    """The machines as they are under an image that brings this compatibility driver."""
    return [structs.replace(machine, cuda_compat=compat) for machine in machines]


def in_data_centre(machine: Machine) -> bool:
    """A bare capability will do where no GeForce has it."""
    kinds = _gpu_kinds(machine.gpu, machine.compute_capability)
    return "datacenter" in kinds and "geforce" not in kinds


def _harms_any(cuda: str, machines: Sequence[Machine]) -> bool:
    branch = branch_for(cuda)
    return branch is not None and any(fails_on_geforce(branch, machine) for machine in machines)


@cache
def _gpu_kinds(gpu: str | None, capability: str | None) -> frozenset[str]:
    """The product lines that a GPU may belong to. A bare capability can have several."""
    if capability is None:
        return frozenset()
    if gpu is None or gpu == sm_name(capability):
        return frozenset(row.kind for row in GLOBAL.gpus if row.capability == capability)
    if row := known_gpu(gpu):
        return frozenset([row.kind])
    # A model that is newer than the matrix.
    return frozenset(["geforce"] if "geforce" in gpu.lower() else [])
