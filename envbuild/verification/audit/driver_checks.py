"""Check the target's driver, and any file in the image that could be mistaken for the driver."""

import operator
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from envbuild.compatibility import rules
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import Matrix
from envbuild.model.certificate import (
    Check,
    check_from_verdict,
    failed_check,
    skipped_check,
    warning_check,
)
from envbuild.model.target import Machine, Target
from envbuild.model.verdict import combine_verdicts
from envbuild.nvidia import drivers
from envbuild.nvidia.gpus import find_known_gpu
from envbuild.verification.observations import JobResult

_VERSION_CONSTRAINT = re.compile(r"(cuda|driver|arch)([<>!]?=|[<>])([0-9]+(?:\.[0-9]+)*)")
_OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _DriverLibrary(Struct):
    name: str
    path: str
    stub: bool


class _DriverFilesReport(Struct):
    libraries: list[_DriverLibrary]


def check_driver(stack_cuda: str | None, target: Target, matrix: Matrix) -> Check:
    """Check that each target's driver supports its GPU and the stack's CUDA."""
    if not stack_cuda:
        return skipped_check("driver", "it is not known which CUDA this is")
    cuda = drivers.nearest_known_cuda(stack_cuda, matrix)
    if cuda is None:
        return skipped_check("driver", f"CUDA {stack_cuda} is unknown here; upgrade envbuild")
    verdicts = []
    labels = []
    for machine in target.machines:
        verdicts.append(rules.judge_machine(machine, matrix))
        verdicts.append(rules.judge_driver(cuda, machine, matrix))
        labels.append(machine.driver or f"{machine.driver_or_newest(matrix)} (assumed)")
    detail = f"{', '.join(dict.fromkeys(labels))} supports CUDA {cuda}, by NVIDIA's tables"
    return check_from_verdict("driver", combine_verdicts(verdicts), detail)


def check_driver_knows_gpus(target: Target, matrix: Matrix) -> Check:
    """Check that each target's driver supports its GPU. Used when the CUDA version is unknown."""
    verdict = combine_verdicts(rules.judge_machine(machine, matrix) for machine in target.machines)
    return check_from_verdict(
        "driver", verdict, "it supports the target's GPUs, by NVIDIA's tables"
    )


def check_driver_files(result: JobResult, expects_driver: bool) -> Iterator[Check]:
    """Yield a failure or warning if the image has a file that could be loaded as the NVIDIA driver.

    Such a file is a stub (a placeholder for linking, which cannot use a GPU), or a real driver
    library that was copied into the image. ``result`` is from the probe ``driver files``.

    ``expects_driver`` is True if the host's driver may be visible: outside a container, or in a
    container that has a GPU. Then only a stub is reported.
    """
    name = "driver files"
    if result.status != "passed":
        yield result.to_failed_check(name)
        return
    libraries = result.parse_facts(_DriverFilesReport).libraries
    stub = next((library for library in libraries if library.stub), None)
    if stub:
        detail = (
            f"{stub.name} leads to the stub {stub.path}, which would hide the driver's "
            "own. Take its folder out of LD_LIBRARY_PATH and ld.so.conf"
        )
        # Every framework opens the driver as libcuda.so.1. Few programs use the other names.
        if stub.name == "libcuda.so.1":
            yield failed_check(name, Cause.DRIVER_UNAVAILABLE, detail)
        else:
            yield warning_check(name, detail, Cause.DRIVER_UNAVAILABLE)
    elif libraries and not expects_driver:
        detail = f"the image has its own driver library on the loader's path, {libraries[0].path}"
        yield warning_check(name, detail, Cause.DRIVER_MISMATCH)


def check_container_start(
    variables: Mapping[str, str], target: Target, matrix: Matrix
) -> Iterator[Check]:
    """Yield a warning if some container engines would refuse to start the image on a target.

    NVIDIA's runtime hook refuses if the machine does not meet one of the image's
    ``NVIDIA_REQUIRE_*`` variables, such as ``NVIDIA_REQUIRE_CUDA=cuda>=12.6``. In such a variable,
    a space means "or" and a comma means "and" (NVIDIA Container Toolkit, "Constraints").

    This is not a failure, because CDI ignores these variables. Podman uses CDI, and so does
    ``--gpus`` from Docker 29.2 on, if the machine has a CDI spec.
    """
    if variables.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return
    for variable, value in variables.items():
        alternatives = value.split()
        if not alternatives or not re.match(r"NVIDIA_REQUIRE_(?!JETPACK)", variable):
            continue
        for machine in target.machines:
            if any(_meets_constraints(machine, option, matrix) for option in alternatives):
                continue
            required = alternatives[0]
            cause = Cause.ARCH_UNSUPPORTED if required.startswith("arch") else Cause.DRIVER_TOO_OLD
            if len(alternatives) > 1:
                required += " or an alternative"
            detail = (
                f"{variable} asks for {required}, which the {machine} does not meet. Docker "
                "before 29.2, or without CDI, refuses to start it with --gpus unless "
                "NVIDIA_DISABLE_REQUIRE=true is set"
            )
            yield warning_check("container start", detail, cause)
            return


def _meets_constraints(machine: Machine, constraints: str, matrix: Matrix) -> bool:
    """Return whether a machine meets constraints such as ``brand=tesla,driver>=535``.

    A constraint counts as met if too little is known about the machine to test it.
    """
    for constraint in constraints.split(","):
        comparison = _VERSION_CONSTRAINT.fullmatch(constraint)
        if comparison:
            if not _meets_version(machine, comparison[1], comparison[2], comparison[3], matrix):
                return False
        elif re.fullmatch(r"brand=(?!geforce|titan)\w+", constraint):
            gpu = find_known_gpu(machine.gpu or "", matrix)
            if gpu and gpu.kind == "geforce":
                return False
    return True


def _meets_version(machine: Machine, subject: str, symbol: str, bound: str, matrix: Matrix) -> bool:
    actual: str | None = machine.driver_or_newest(matrix)
    if subject == "arch":
        actual = machine.compute_capability
    elif subject == "cuda":
        branch = drivers.find_driver_branch(machine.driver_or_newest(matrix), matrix)
        actual = branch.max_cuda if branch else None
    if not actual:
        return True
    actual_parts = [int(part) for part in actual.split(".")]
    bound_parts = [int(part) for part in bound.split(".")]
    # A target's driver may be only a branch, so compare the parts that both sides have.
    length = min(len(actual_parts), len(bound_parts))
    return bool(_OPERATORS[symbol](actual_parts[:length], bound_parts[:length]))
