"""The doctor's report on this machine, or on a pasted one."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from msgspec import Struct

from envbuild.compatibility.resolver import resolve
from envbuild.compatibility.rules import judge_machine
from envbuild.diagnosis.doctor import engine_check
from envbuild.diagnosis.doctor.disk_check import Disk, disks, shortages
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import GLOBAL
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.target import Machine, Target
from envbuild.nvidia.host.description import Card, Description, Finding
from envbuild.nvidia.host.gpu_selection import VISIBLE, Selection
from envbuild.nvidia.host.local_machine import NO_GPU, describe_local, local_gpus
from envbuild.nvidia.host.pasted_output import read_description
from envbuild.util.errors import BadInputError, UnavailableError

Suggest = Callable[[Stack, Request, Target], str]
"""Words the command that makes a stack."""


class Offer(Struct, frozen=True):
    """The newest stack of one framework that fits, or the reason that none does."""

    framework: str
    stack: Stack | None = None
    command: str | None = None
    warnings: tuple[str, ...] = ()
    cause: Cause | None = None
    reason: str | None = None
    with_newer_driver: str | None = None
    """The release that the newest driver for these GPUs would allow instead."""


class Report(Struct, frozen=True):
    driver: str | None
    driver_cuda: str | None
    gpus: tuple[Card, ...]
    problems: tuple[Finding, ...]
    frameworks: tuple[Offer, ...]
    target: Target | None
    """What the frameworks were fitted to. None where a GPU or its driver is in doubt."""
    engine: str | None = None
    pass_through: engine_check.PassThrough | None = None
    disks: tuple[Disk, ...] = ()

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)


def examine_paste(path: Path, suggest: Suggest, *, vendor: bool) -> Report:
    found = read_description(path)
    target, problems = _target(found, "given")
    offers = _offers(target, suggest, vendor)
    problems += _nothing_fits(offers, problems)
    return Report(found.driver, found.cuda, found.gpus, (*problems,), offers, target)


def examine_machine(choice: str | None, suggest: Suggest, *, vendor: bool) -> Report:
    """The machine that the engine runs on. Nothing is installed or pulled."""
    engine, name, engine_problems = engine_check.connect(choice)
    found = Description() if engine and engine.is_remote else describe_local()
    access = engine_check.PassThrough("not tested", "there is no engine to try it with")
    storage = None
    with engine or nullcontext():
        try:
            if engine:
                storage = None if engine.is_remote else engine.storage
                access, found = engine_check.try_gpus(engine, found)
        except UnavailableError as error:
            engine_problems.append(engine_check.trouble(error))
    target, problems = _target(found, "detected")
    offers = _offers(target, suggest, vendor)
    problems += _nothing_fits(offers, problems) + engine_problems
    if found.gpus and not (engine and engine.is_remote):
        problems += _hidden()
    space: tuple[Disk, ...] = ()
    try:
        space = disks(storage)
    except UnavailableError as error:
        problems.append(Finding("disk", error.message, error.hint or ""))
    everything = (*problems, *shortages(space))
    return Report(
        found.driver, found.cuda, found.gpus, everything, offers, target, name, access, space
    )


def _hidden() -> list[Finding]:
    selection = Selection.parse(None)
    if selection.devices is None or local_gpus(selection):
        return []
    message = f"{VISIBLE} hides every GPU, from CUDA and from envbuild's containers."
    fix = "Unset it, or give --gpus. In a cluster's job, ask for a GPU."
    return [Finding(Cause.DRIVER_UNAVAILABLE, message, fix, "warning")]


def _target(
    found: Description, origin: Literal["given", "detected"]
) -> tuple[Target | None, list[Finding]]:
    problems = list(found.problems)
    if not found.gpus:
        if not problems:
            problems.append(Finding(Cause.UNKNOWN, "No GPU is named.", found.gpu_hint(), "warning"))
        return (Target() if problems == [NO_GPU] else None), problems
    try:
        target = Target.of(found.machines(), origin)
    except BadInputError as error:
        is_known = all(card.compute_capability for card in found.gpus)
        cause = Cause.ARCH_UNSUPPORTED if is_known else Cause.UNKNOWN
        return None, [*problems, Finding(cause, error.message, error.hint or "")]
    # As when a paste names several drivers.
    if any(problem.cause == Cause.UNKNOWN for problem in problems):
        return None, problems
    for machine in target.machines:
        fix = f"Install a driver of branch {_with_newest_driver(machine).effective_driver}."
        problems += [Finding(p.cause, p.message, fix) for p in judge_machine(machine).problems]
    return target, problems


def _with_newest_driver(machine: Machine) -> Machine:
    return Machine(machine.gpu, machine.compute_capability)


def _offers(target: Target | None, suggest: Suggest, vendor: bool) -> tuple[Offer, ...]:
    if target is None:
        return ()
    return tuple(_offer(name, target, suggest, vendor) for name in GLOBAL.frameworks)


def _offer(name: str, target: Target, suggest: Suggest, vendor: bool) -> Offer:
    request = Request.parse([name])
    found = resolve(request, target, vendor=vendor)
    updated = Target.of(map(_with_newest_driver, target.machines), "given")
    best = resolve(request, updated, vendor=vendor).stack
    release = found.stack.frameworks[name] if found.stack else None
    newer = best.frameworks[name] if best and best.frameworks[name] != release else None
    if found.stack is None:
        problem = found.problems[0]
        return Offer(name, cause=problem.cause, reason=problem.message, with_newer_driver=newer)
    command = suggest(found.stack, request, target)
    return Offer(name, found.stack, command, found.warnings, with_newer_driver=newer)


def _nothing_fits(offers: Sequence[Offer], known: Sequence[Finding]) -> list[Finding]:
    explained = any(problem.severity == "error" for problem in known)
    if explained or not offers or any(offer.stack for offer in offers):
        return []
    message = "No release of any framework runs on this machine."
    if any(offer.with_newer_driver for offer in offers):
        return [Finding(Cause.DRIVER_TOO_OLD, message, "Update the driver.")]
    return [Finding(Cause.ARCH_UNSUPPORTED, message, "Use another GPU, or run on the CPU.")]
