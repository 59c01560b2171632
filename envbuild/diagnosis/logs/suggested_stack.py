"""The stack nearest to the user's that works, as a command."""

import shlex
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from packaging.version import Version

from envbuild.compatibility.alternatives import MAX_CANDIDATES, by_nearness
from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import FIRST_NVCC
from envbuild.compatibility.resolver import ranked, resolve
from envbuild.compatibility.suggested_command import make_command
from envbuild.diagnosis.logs.logged_stack import Situation
from envbuild.matrix.causes import Cause
from envbuild.matrix.versions import version
from envbuild.model.request import Request
from envbuild.model.target import Target

_OF_THE_DRIVER = (Cause.DRIVER_TOO_OLD, Cause.PTX_TOO_NEW)
_OLDER_NVCC = f"For a CUDA before {FIRST_NVCC}, give `--base` an image that has its nvcc."


class Cure(NamedTuple):
    """The steps say what the command gives, or why there is none."""

    steps: tuple[str, ...]
    command: str | None = None


def cure(
    cause: Cause, found: Situation, packages: tuple[str, ...], *, devel: bool, vendor: bool
) -> Cure:
    if found.is_arm:
        return Cure(("envbuild builds no images for Arm machines yet.",))
    if found.framework is None and devel:
        step = "`envbuild make FRAMEWORK --devel` builds an image with the nvcc that suits one."
        return Cure((f"The text names no framework. {step}",))
    if found.framework is None:
        return Cure(("The text names no framework. `envbuild doctor` lists the stacks that fit.",))
    machines = found.target.machines
    lacks_driver = not machines or not all(machine.driver for machine in machines)
    lacks_gpu = not found.target.capabilities
    names = [found.framework, *packages]
    if (lacks_driver and cause in _OF_THE_DRIVER) or (
        lacks_gpu and cause is Cause.ARCH_UNSUPPORTED
    ):
        return _on_that_machine(names, "--gpu" if cause is Cause.ARCH_UNSUPPORTED else "--driver")
    options = list(_buildable(names, found.target, vendor))
    if devel and options and not (options := list(filter(_has_nvcc, options))):
        return Cure((f"No stack on CUDA {FIRST_NVCC} or later fits. {_OLDER_NVCC}",))
    best = _nearest(options, found, cause)
    if best is None:
        return Cure((_why_none(found, vendor),))
    stack = best.stack(found.python if found.python in best.pythons else None)
    step = f"The command below builds an image with {stack}."
    command = make_command(stack, Request.parse(names, devel=devel), found.target, vendor)
    if not machines and found.release is None:
        # With no release pinned, `make` is free to fit the machine that it runs on.
        python = ["--python", stack.python] if stack.python == found.python else []
        command = f"envbuild make {shlex.join(names + python + ['--devel'] * devel)}"
        step = "On the machine that failed, the command below builds an image that fits it."
    elif unstated := [
        flag for flag, lacks in (("--gpu", lacks_gpu), ("--driver", lacks_driver)) if lacks
    ]:
        step += f" Give diagnose {' and '.join(unstated)} to fit it to the machine that failed."
    if devel:
        step += " It has the nvcc of its CUDA, and a C++ compiler that suits it."
        if found.release and Version(found.release.public) < version(best.parts[0].build.version):
            step += f" {_OLDER_NVCC}"
    if found.is_windows:
        step += " It is a Linux image: on Windows, run it under WSL 2."
    return Cure((step,), command)


def _on_that_machine(names: list[str], flag: str) -> Cure:
    """Any stack chosen here would be a guess at the very thing that was wrong."""
    step = (
        f"The text does not name the {'GPU' if flag == '--gpu' else 'driver'}. Run the command "
        f"below on the machine that failed, which it then fits, or give {flag} to diagnose."
    )
    is_buildable = not resolve(Request.parse(names), Target(), vendor=False).needs_base
    return Cure((step,), f"envbuild make {shlex.join(names)}") if is_buildable else Cure(())


def _has_nvcc(option: Candidate) -> bool:
    return version(option.cuda or "0") >= version(FIRST_NVCC)


def _nearest(options: list[Candidate], found: Situation, cause: Cause) -> Candidate | None:
    """The user's release if it can be had, else the closest; with none stated, their Python's."""
    if cause in _OF_THE_DRIVER:
        # Minor-version compatibility is what failed, or is likely to.
        options = [option for option in options if not option.verdict.driver_warnings] or (
            options if cause is Cause.DRIVER_TOO_OLD else []
        )
    if cause is Cause.ARCH_UNSUPPORTED:
        options = [option for option in options if not option.verdict.ptx_warnings] or options
    asked = found.release and Version(found.release.base_version)
    order = by_nearness({option.parts[0].build.version for option in options}, asked)

    def distance(option: Candidate) -> tuple[int, int]:
        release = order.index(option.parts[0].build.version)
        python = int(found.python is not None and found.python not in option.pythons)
        return (release, python) if asked else (python, release)

    return min(options, key=distance, default=None)


def _buildable(names: list[str], target: Target, vendor: bool) -> Iterator[Candidate]:
    found = islice(ranked(Request.parse(names), target, vendor=vendor), MAX_CANDIDATES)
    return (candidate for candidate in found if not candidate.needs_base)


def _why_none(found: Situation, vendor: bool) -> str:
    name = str(found.framework)
    refusal = resolve(Request.parse([name]), found.target, vendor=vendor)
    reasons = [problem.message for problem in refusal.problems] or refusal.warnings[-1:]
    return " ".join([f"No image of {name} that envbuild can build would cure this.", *reasons])
