"""Decide when NVIDIA's forward compatibility can run a newer CUDA on an older driver.

The image carries a newer user-space driver, the "compat driver". This works on data-centre GPUs.
"""

from collections.abc import Sequence
from functools import cache

from msgspec import structs

from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, sm_name
from envbuild.model.target import Machine
from envbuild.nvidia.drivers import cuda_support_level, find_branch_for_cuda, find_driver_branch
from envbuild.nvidia.gpus import find_known_gpu


def runs_with_compat_driver(machine: Machine, cuda: str, matrix: Matrix) -> bool:
    """Return whether the image's forward-compatibility driver lets a machine run this CUDA.

    ``machine.cuda_compat`` says which such driver the image has, if any.
    """
    if not machine.cuda_compat:
        return False
    row = matrix.compat_drivers.get(machine.cuda_compat)
    if row is None or parse_version(cuda) > parse_version(row.cuda):
        return False
    # The branch must match exactly. The numbers in between are Windows drivers, and Windows has
    # no forward compatibility.
    host_branch = parse_version(machine.driver_or_newest(matrix)).major
    return str(host_branch) in row.branches.split() and is_data_centre_gpu(machine, matrix)


def supports_host_branch(compat_driver: str, host_driver: str, matrix: Matrix) -> bool:
    """Return whether NVIDIA supports using a forward-compatibility driver with the host's driver.

    ``compat_driver`` and ``host_driver`` are driver versions, such as ``570`` and ``535.104.05``.
    """
    compat_branch = find_driver_branch(compat_driver, matrix)
    if compat_branch is None:
        return False
    row = matrix.compat_drivers.get(compat_branch.max_cuda)
    return row is not None and str(parse_version(host_driver).major) in row.branches.split()


def fails_on_geforce(compat_driver: str, machine: Machine, matrix: Matrix) -> bool:
    """Return whether this forward-compatibility driver would break CUDA on the machine.

    That happens, with error 804, if the GPU is a GeForce and the host's driver is of an older
    branch. The NVIDIA Container Toolkit then loads the image's driver without checking the GPU
    (cmd/nvidia-cdi-hook/cudacompat; libnvidia-container, src/nvc_mount.c).
    """
    host = find_driver_branch(machine.driver_or_newest(matrix), matrix)
    if host is not None and host.branch >= parse_version(compat_driver).major:
        return False
    return _find_gpu_kinds(machine.gpu, machine.compute_capability, matrix) == {"geforce"}


def choose_compat_driver(cuda: str, machines: Sequence[Machine], matrix: Matrix) -> str | None:
    """Choose a forward-compatibility driver for the machines whose driver is too old for ``cuda``.

    The best choice lets the most of these machines run ``cuda``, and breaks CUDA on no machine.
    Return the CUDA series that identifies the chosen driver, or None if no driver helps.
    """
    outdated = [
        machine
        for machine in machines
        if cuda_support_level(machine.driver_or_newest(matrix), cuda, matrix) != "full"
    ]
    best = None
    most_helped = 0
    for row in matrix.compat_drivers.values():
        if not row.conda:
            continue
        branch = find_branch_for_cuda(row.cuda, matrix)
        if branch and any(fails_on_geforce(branch, machine, matrix) for machine in machines):
            continue
        helped = sum(
            runs_with_compat_driver(machine, cuda, matrix)
            for machine in with_compat_driver(outdated, row.cuda)
        )
        if helped > most_helped:
            best, most_helped = row.cuda, helped
    return best


def with_compat_driver(machines: Sequence[Machine], cuda_compat: str | None) -> list[Machine]:
    """Return copies of the machines with their ``cuda_compat`` field set to this CUDA series."""
    return [structs.replace(machine, cuda_compat=cuda_compat) for machine in machines]


def is_data_centre_gpu(machine: Machine, matrix: Matrix) -> bool:
    """Return whether the machine's GPU is a data-centre model.

    If only the compute capability is known, return True if some data-centre GPU has that capability
    and no GeForce has it. That is the case for 8.0, for example.
    """
    kinds = _find_gpu_kinds(machine.gpu, machine.compute_capability, matrix)
    return "datacenter" in kinds and "geforce" not in kinds


@cache
def _find_gpu_kinds(gpu: str | None, capability: str | None, matrix: Matrix) -> frozenset[str]:
    """Return the kinds, such as "geforce" or "datacenter", that a GPU may be.

    There can be several if only the compute capability is known.
    """
    if capability is None:
        return frozenset()
    if gpu is None or gpu == sm_name(capability):
        return frozenset(model.kind for model in matrix.gpus if model.capability == capability)
    model = find_known_gpu(gpu, matrix)
    if model:
        return frozenset([model.kind])
    # The model is newer than the matrix.
    return frozenset(["geforce"] if "geforce" in gpu.lower() else [])
