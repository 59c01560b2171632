"""The stack and the machine that a text describes, and what the matrix says of the two."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs
from packaging.version import InvalidVersion, Version

from envbuild.compatibility.rules import combined, judge, judge_machine
from envbuild.diagnosis.logs.log_facts import Mentions
from envbuild.matrix.causes import Problem
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import in_series, series, version
from envbuild.model.stack import Part, Stack, cuda_series
from envbuild.model.target import PLATFORM, Machine, Target
from envbuild.nvidia.gpus import known_gpu, sm_name
from envbuild.nvidia.host.description import Description


class Situation(NamedTuple):
    """The facts, completed from the user's flags. Its names and numbers are safe in a command."""

    framework: str | None
    release: Version | None
    python: str | None
    cuda: str | None
    """The series that the framework runs on, where that is known."""
    target: Target
    is_windows: bool
    is_arm: bool


def situation(
    facts: Mapping[str, str],
    mentions: Mentions,
    raised_by: str | None,
    given: Target | None,
    stack: Stack | None,
) -> Situation:
    """What the caller knows wins over what the text states."""
    systems = mentions.all("system")
    rows = (known_gpu(facts.get(name, "")) for name in ("gpu", "compute_capability"))
    is_arm = "aarch64" in systems or any(r and r.platform not in (None, PLATFORM) for r in rows)
    target = _target(_stated_machine(facts, mentions.one("driver_cuda")), given)
    machine = (target, any(system != "aarch64" for system in systems), is_arm)
    named = facts.get("framework") or raised_by
    if stack and stack.frameworks:
        name = named if named and named in stack.frameworks else next(iter(stack.frameworks))
        known = name if name in GLOBAL.frameworks else None
        return Situation(known, version(stack.frameworks[name]), stack.python, stack.cuda, *machine)
    release = parsed_release(facts.get("framework_version"))
    # A toolkit on the machine says nothing about the CUDA that a wheel brings along.
    is_own = release and (release.local or "").startswith("cu")
    python = series(facts.get("python", ""))
    python_known = python if python in GLOBAL.pythons else None
    return Situation(named, release, python_known, facts.get("cuda") if is_own else None, *machine)


def parsed_release(text: str | None) -> Version | None:
    with suppress(InvalidVersion):
        return Version((text or "").removeprefix("R"))
    return None


def problems(found: Situation) -> tuple[Problem, ...]:
    """The rules that are broken, whichever build of the stated release it was."""
    machines = found.target.machines
    if broken := combined(map(judge_machine, machines)).problems:
        return broken
    if not (found.framework and found.release):
        return ()
    framework = GLOBAL.frameworks[found.framework]
    release = Version(found.release.public)
    parts = [Part(framework, b) for b in framework.builds if version(b.version) == release]
    verdicts = [
        judge([part], cuda, None, machines).problems
        for part in parts
        for cuda in cuda_series(part)
        if in_series(cuda, found.cuda)
    ]
    return min(verdicts, key=len, default=())


def _stated_machine(facts: Mapping[str, str], driver_cuda: str | None) -> Machine:
    driver = Description(facts.get("driver"), driver_cuda).target_driver
    known = known_gpu(facts.get("gpu", ""))
    capability = facts.get("compute_capability") or (known and known.capability) or None
    if capability is None:
        return Machine(driver=driver)
    # The matrix's spelling, never the log's, since the name goes into a command.
    again = known and known.capability == capability and known_gpu(known.name)
    is_exact = known and again and again.capability == capability
    return Machine(known.name if known and is_exact else sm_name(capability), capability, driver)


def _target(stated: Machine, given: Target | None) -> Target:
    machines = [
        structs.replace(
            machine if machine.compute_capability else stated,
            driver=machine.driver or stated.driver,
        )
        for machine in (given.machines if given else ())
    ]
    return Target.of(machines or [stated] * (stated != Machine()), "given")
