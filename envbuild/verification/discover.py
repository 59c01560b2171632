"""Finding out what an environment with no lock holds, from its own packages and binaries."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct
from packaging.version import InvalidVersion

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import series, version, within
from envbuild.model.certificate import Check, failed, warning
from envbuild.model.stack import Stack
from envbuild.model.target import Machine
from envbuild.nvidia import forward_compatibility
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress
from envbuild.verification.audit import duplicate_libraries, framework_kernels
from envbuild.verification.audit.cuda_compat import find_compat_series
from envbuild.verification.audit.device_code import Survey
from envbuild.verification.find_python import Python
from envbuild.verification.framework_info import (
    Description,
    Subject,
    agree,
    described,
    essential_of,
    packages_of,
)
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Observations, observe
from envbuild.verification.runtime import Runtime


class Census(Struct):
    python: str
    versions: dict[str, str]
    named: list[str]
    compiled: list[str]
    """The packages with device code, or with an extension for a framework."""
    nvidia: list[duplicate_libraries.Recorded]


def discover(place: Runtime, python: Python, progress: Progress) -> Environment:
    """Import each framework once, with no GPU, to learn its versions."""
    known = GLOBAL.frameworks
    frameworks = [known[name] for name in python.frameworks if name in known]
    plan: dict[str, object] = {
        "census": True,
        "driver files": True,
        "frameworks": {framework.name: _every_pattern(framework) for framework in frameworks},
        "capabilities": [],
    }
    seen = observe(place, plan, progress=progress)
    return environment_of(frameworks, seen, uses_toolkit=place.uses_toolkit)


def environment_of(
    frameworks: Sequence[Framework], seen: Observations, *, uses_toolkit: bool = True
) -> Environment:
    if seen["census"].status != "passed":
        raise UnavailableError(f"The packages could not be listed: {seen['census'].detail}.")
    census = seen["census"].facts_as(Census)
    found = [_subject(framework, census.versions, seen) for framework in frameworks]
    # Beside a framework that can be checked on a GPU, these are usually there for other work.
    aside = {s.name: why for s in found if (why := _reason_to_pass_over(s, census, seen))}
    aside = aside if len(aside) < len(found) else {}
    subjects = tuple(subject for subject in found if subject.name not in aside)
    sayings = [said for subject in subjects if (said := described(subject, seen))]
    stack = Stack(
        {subject.name: subject.version for subject in subjects},
        census.python,
        max((s.cuda for s in subjects if s.cuda), key=version, default=None),
        next((said.cudnn_in_use for said in sayings if said.cudnn_in_use), None),
    )
    own = {name for f in frameworks for name in packages_of(f, [*census.versions, *census.named])}
    wanted = {*census.named, *(name for s in subjects for name in s.framework.companions)}
    named = tuple(
        name
        for name in census.compiled
        if name in wanted and name not in own and not duplicate_libraries.is_nvidias(name)
    )
    compat = find_compat_series(seen, uses_toolkit=uses_toolkit)

    def problems_on(machine: Machine) -> tuple[Problem, ...]:
        [given] = forward_compatibility.given([machine], compat)
        return framework_kernels.judge_subjects(stack, subjects, seen, given).problems

    findings = (
        *(aside.values() if found else [_no_framework()]),
        *duplicate_libraries.check_installed(census.nvidia, subjects, seen),
    )
    return Environment(
        stack, subjects, named, problems_on, None, compat, findings, (), census.versions
    )


def _reason_to_pass_over(subject: Subject, census: Census, seen: Observations) -> Check | None:
    name, start = f"import {subject.framework.module}", f"{subject.name} {subject.version}"
    if subject.framework.licence_variable:
        return warning(name, f"{start} needs a licence to start, and was not checked")
    said, installed = described(subject, seen), packages_of(subject.framework, census.versions)
    # Unless its build for the GPU is installed too, and the other has overwritten it.
    if said and said.cpu_only and not any(re.search("-(gpu|cu)", p) for p in installed):
        detail = f"{start} was built without CUDA, and was not checked"
        return warning(name, detail, Cause.CPU_ONLY_BUILD)
    return None


def _no_framework() -> Check:
    return failed("frameworks", Cause.UNKNOWN, f"none of {', '.join(GLOBAL.frameworks)} is there")


def _subject(framework: Framework, versions: Mapping[str, str], seen: Observations) -> Subject:
    result = seen[f"{framework.name} import"]
    said = result.facts_as(Description) if result.status == "passed" else None
    installed = packages_of(framework, versions)
    release = _release(said.version if said else next(map(versions.get, installed), None))
    if said and said.cpu_only:
        return Subject(framework, None, release, None, framework.essential)
    cuda = _cuda_of(said, versions) if said else None
    builds = [build for build in framework.builds if _is_release(build, release)]
    builds = [build for build in builds if not cuda or _runs_on(build, cuda)]
    # With no CUDA to go by, only the package's name and the default index speak for a build.
    build = max(builds, key=lambda b: _likeness(b, installed, cuda), default=None)
    cuda = cuda or (build.cuda[0] if build else None)
    essential = _essential(framework, build, said, seen)
    return Subject(framework, build, release, cuda, essential)


def _release(text: str | None) -> str:
    """As a stack spells it. The check of the import gives the full version."""
    if text and re.fullmatch(r"R[0-9]{4}[ab]", text):
        return text
    with suppress(InvalidVersion):
        return ".".join(map(str, version(text or "0").release))
    return "0"


def _is_release(build: Build, release: str) -> bool:
    return agree(build.version, release) and release != "0"


def _runs_on(build: Build, cuda: str) -> bool:
    return version(cuda).major == version(build.cuda[0]).major


def _likeness(build: Build, installed: Sequence[str], cuda: str | None) -> tuple[bool, ...]:
    exact = cuda is not None and within(cuda, build.cuda)
    return build.package in installed, exact, build.index == "default"


def _cuda_of(said: Description, versions: Mapping[str, str]) -> str | None:
    """The runtime that it loads, or else what it was built for."""
    told = {library.name: library.version for library in said.libraries}
    if found := told.get("cudart") or said.cuda or told.get("nvrtc"):
        return series(found)
    # Before CUDA 12 the runtime tells its version only where there is a driver.
    for library in said.libraries:
        if library.name == "cudart":
            packaged = versions.get(library.package) if "cuda" in library.package else None
            number = re.search(r"[0-9]+\.[0-9]+", packaged or library.loaded[0].split(".so.")[-1])
            return number[0] if number else None
    return None


def _every_pattern(framework: Framework) -> list[str]:
    others = (pattern for build in framework.builds for pattern in build.essential)
    return list(dict.fromkeys([*framework.essential, *others]))


def _essential(
    framework: Framework, build: Build | None, said: Description | None, seen: Observations
) -> tuple[str, ...]:
    """The matrix's patterns if they match, else those of other releases, else what it loads."""
    expected, result = essential_of(framework, build), seen[f"{framework.name} kernels"]
    found = result.facts_as(Survey).binaries if result.status == "passed" else []
    matched = tuple(dict.fromkeys(b.pattern for b in found if b.pattern and b.kernels))
    if set(expected) <= set(matched) or (build and set(expected) & set(matched)):
        return expected
    loaded = (b for b in (said.binaries if said else ()) if b.kernels and not b.role)
    return matched or tuple(re.sub(r"([*?[])", r"[\1]", b.path) for b in loaded) or expected
