"""The rules that decide whether a stack runs on a machine.

The resolver applies them to the matrix's facts, and the audit to what it reads from an image.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.schema import Cudnn, Fault
from envbuild.matrix.tables import GLOBAL, until_reload
from envbuild.matrix.versions import in_series, satisfies, version
from envbuild.model.stack import Part
from envbuild.model.target import Machine
from envbuild.nvidia import drivers, forward_compatibility
from envbuild.nvidia.kernels import coverage, why_not


class Verdict(NamedTuple):
    """What the rules found. A stack fits when there is no problem."""

    problems: tuple[Problem, ...] = ()
    ptx_warnings: tuple[str, ...] = ()
    driver_warnings: tuple[str, ...] = ()
    fault_warnings: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.ptx_warnings + self.driver_warnings + self.fault_warnings


FITS = Verdict()


def combined(verdicts: Iterable[Verdict]) -> Verdict:
    found = [verdict for verdict in verdicts if verdict != FITS]
    return Verdict(
        tuple(dict.fromkeys(item for verdict in found for item in verdict.problems)),
        tuple(dict.fromkeys(item for verdict in found for item in verdict.ptx_warnings)),
        tuple(dict.fromkeys(item for verdict in found for item in verdict.driver_warnings)),
        tuple(dict.fromkeys(item for verdict in found for item in verdict.fault_warnings)),
    )


def _no(cause: Cause, message: str) -> Verdict:
    return Verdict((Problem(cause, message),))


def judge(
    parts: Sequence[Part], cuda: str, cudnn: str | None, machines: Iterable[Machine]
) -> Verdict:
    """Every rule, for a whole stack on every machine."""
    verdicts = []
    for machine in machines:
        code = combined(judge_part(part, cuda, machine) for part in parts)
        # A GPU that the framework has left is reason enough; cuDNN would only say it again.
        library = FITS if code.problems else judge_cudnn(cudnn, cuda, machine)
        verdicts += [judge_machine(machine), code, library]
        # A driver that the user did not name is not worth a second complaint either.
        if machine.driver or not code.problems:
            verdicts.append(judge_driver(cuda, machine))
        if compat_driver := forward_compatibility.branch_for(machine.cuda_compat):
            verdicts.append(judge_compat_driver(compat_driver, machine))
    return combined(verdicts)


def judge_machine(machine: Machine) -> Verdict:
    """Whether the driver knows the GPU at all."""
    row = GLOBAL.architectures.get(machine.compute_capability or "")
    if row is None or machine.driver is None:
        return FITS
    known = drivers.branch_of(machine.driver)
    branch = known.branch if known else 0
    if row.first_driver and branch < row.first_driver:
        return _no(
            Cause.DRIVER_TOO_OLD,
            f"Driver {machine.driver} does not know the {machine.gpu_label}: "
            f"it needs {row.first_driver} or newer.",
        )
    if row.last_driver and branch > row.last_driver:
        return _no(
            Cause.DRIVER_UNAVAILABLE,
            f"Driver {machine.driver} no longer supports the {machine.gpu_label}: "
            f"the last branch for {row.name} is {row.last_driver}.",
        )
    return FITS


def judge_driver(cuda: str, machine: Machine) -> Verdict:
    """Whether the driver runs this CUDA."""
    driver = machine.effective_driver
    level = drivers.support(driver, cuda)
    if level != "full" and forward_compatibility.serves(machine, cuda):
        warning = (
            f"Driver {driver} runs CUDA {cuda} through NVIDIA's forward compatibility, which "
            "needs a data-centre GPU, and the NVIDIA Container Toolkit or `envbuild run`."
        )
        return Verdict(driver_warnings=(warning,))
    if level == "none":
        return _no(
            Cause.DRIVER_TOO_OLD,
            f"Driver {driver} is too old for CUDA {cuda}, "
            f"which needs {drivers.oldest_driver(cuda)} or newer.",
        )
    if level == "minor":
        warning = (
            f"Driver {driver} runs CUDA {cuda} by minor-version compatibility: compiled kernels "
            f"work, PTX and the newest calls need driver {GLOBAL.toolkits[cuda].linux}."
        )
        return Verdict(driver_warnings=(warning,))
    return FITS


def judge_compat_driver(number: str, machine: Machine, *, always_loaded: bool = False) -> Verdict:
    """Whether CUDA starts in an image that has this forward-compatibility driver.

    The NVIDIA Container Toolkit loads it only over an older host driver. One that is on the
    image's LD_LIBRARY_PATH is ``always_loaded``.
    """
    host, branch = machine.effective_driver, version(number).major
    host_row = drivers.branch_of(host)
    host_branch = host_row.branch if host_row else 0
    start = f"The image's forward-compatibility driver {number}"
    replaces = f"would replace driver {host} on the {machine.gpu_label}"
    if forward_compatibility.fails_on_geforce(number, machine):
        return _no(
            Cause.DRIVER_MISMATCH,
            f"{start} {replaces}, and a GeForce then fails with error 804 (forward compatibility "
            f"was attempted on non supported HW). Use an image without cuda-compat, or driver "
            f"{branch} or newer.",
        )
    if always_loaded and host_branch > branch:
        return _no(
            Cause.DRIVER_MISMATCH,
            f"{start} is on LD_LIBRARY_PATH, so it {replaces}. It is the older of the two, and "
            "CUDA then fails with error 803. Take its folder out of LD_LIBRARY_PATH.",
        )
    # From 1.19 on, the toolkit also loads a later release of the host's own branch.
    is_older_release = "." in host and version(host) < version(number)
    if host_branch >= branch and not is_older_release:
        return FITS
    if not forward_compatibility.in_data_centre(machine):
        doubt = "It works on data-centre GPUs and a few RTX cards, and gives error 804 on the rest."
    elif host_branch < branch and not forward_compatibility.runs_on_branch(number, host):
        doubt = "NVIDIA does not list that branch for it, so CUDA may fail with error 803."
    else:
        return FITS
    return Verdict(driver_warnings=(f"{start} may replace driver {host}. {doubt}",))


def judge_part(part: Part, cuda: str, machine: Machine) -> Verdict:
    """Whether a build has code for the GPU, and a compiler for it where it needs one."""
    framework, build = part
    label = part.label(cuda)
    # Older libraries do not make the build's own PTX any older.
    ptx = max(cuda, build.cuda[0], key=version)
    verdicts = [
        judge_kernels(label, build.kernels.split(), ptx, machine) if build.kernels else FITS,
        judge_range(part, cuda, machine),
        judge_compiler(label, cuda, machine) if framework.compiles_at_run_time else FITS,
        judge_faults({framework.name: build.version}, cuda, machine),
    ]
    # One reason is enough, and a newer driver cures none but ptx-too-new.
    broken = [verdict for verdict in verdicts if verdict.problems]
    broken.sort(key=lambda verdict: verdict.problems[0].cause is Cause.PTX_TOO_NEW)
    return broken[0] if broken else combined(verdicts)


def judge_range(part: Part, cuda: str, machine: Machine) -> Verdict:
    """Whether the GPU is among those that the framework's makers support."""
    build, capability = part.build, machine.compute_capability
    start = f"{part.label(cuda)} does not support the {machine.gpu_label}: it"
    if capability and build.min_capability and version(capability) < version(build.min_capability):
        return _no(Cause.ARCH_UNSUPPORTED, f"{start} starts at capability {build.min_capability}.")
    if capability and build.max_capability and version(capability) > version(build.max_capability):
        return _no(Cause.ARCH_UNSUPPORTED, f"{start} ends at capability {build.max_capability}.")
    return FITS


def judge_faults(frameworks: Mapping[str, str], cuda: str | None, machine: Machine) -> Verdict:
    """Whether such a stack is known to have failed on such a GPU."""
    if cuda is None or machine.compute_capability is None:
        return FITS
    verdicts = []
    for name, release in frameworks.items():
        for fault in _faults(name, release, cuda, machine.compute_capability):
            message = (
                f"{name} {release} (CUDA {cuda}) has a known fault on the {machine.gpu_label}: "
                f"{fault.symptom} (see {fault.source.partition(';')[0]})."
            )
            cause = fault.cause
            verdicts.append(_no(cause, message) if cause else Verdict(fault_warnings=(message,)))
    return combined(verdicts)


@cache
def _faults(name: str, release: str, cuda: str, capability: str) -> list[Fault]:
    return [
        fault
        for fault in GLOBAL.faults
        if fault.framework in (None, name)
        and satisfies(capability, fault.capabilities)
        and satisfies(cuda, fault.cuda)
        and satisfies(release, fault.versions)
    ]


def judge_compiler(label: str, cuda: str, machine: Machine) -> Verdict:
    """Whether this CUDA's compiler knows the GPU."""
    row = GLOBAL.architectures.get(machine.compute_capability or "")
    start = f"{label} compiles its kernels at run time, and the {machine.gpu_label} needs CUDA"
    if row and row.first_cuda and version(cuda) < version(row.first_cuda):
        return _no(Cause.ARCH_UNSUPPORTED, f"{start} {row.first_cuda} or newer.")
    if row and row.last_cuda and version(cuda) > version(row.last_cuda):
        return _no(Cause.ARCH_UNSUPPORTED, f"{start} {row.last_cuda} or older.")
    return FITS


def judge_kernels(label: str, kernels: Sequence[str], cuda: str, machine: Machine) -> Verdict:
    """Whether these kernels, made by this CUDA, run on the machine."""
    capability = machine.compute_capability
    if capability is None or (best := coverage(kernels, capability)) == "native":
        return FITS
    gpu = machine.gpu_label
    if best == "none":
        return _no(
            Cause.ARCH_UNSUPPORTED,
            f"{label} has no kernels for the {gpu}: {why_not(kernels, capability)}.",
        )
    full = drivers.support(machine.effective_driver, cuda) == "full"
    if not full and not forward_compatibility.serves(machine, cuda):
        return _no(
            Cause.PTX_TOO_NEW,
            f"{label} has only PTX for the {gpu}, which driver {machine.effective_driver} "
            f"cannot compile: that takes {GLOBAL.toolkits[cuda].linux} or newer.",
        )
    return Verdict(
        ptx_warnings=(f"{label} has only PTX for the {gpu}, so its first start is slow.",)
    )


def judge_cudnn(cudnn: str | None, cuda: str, machine: Machine) -> Verdict:
    """Whether this cuDNN still has kernels for the GPU."""
    if cudnn is None or machine.compute_capability is None:
        return FITS
    row = cudnn_row(cudnn, cuda)
    if row is None or version(machine.compute_capability) >= version(row.min_capability):
        return FITS
    return _no(
        Cause.ARCH_UNSUPPORTED,
        f"cuDNN {cudnn} has no kernels for the {machine.gpu_label}: "
        f"it starts at capability {row.min_capability}.",
    )


@until_reload
def cudnn_row(cudnn: str, cuda: str) -> Cudnn | None:
    """The release's row, or that of the newest known one before it."""
    earlier = [
        row
        for row in GLOBAL.cudnn
        if in_series(cuda, row.cuda)
        and (version(row.cudnn) <= version(cudnn) or in_series(row.cudnn, cudnn))
    ]
    return max(earlier, key=lambda row: version(row.cudnn), default=None)
