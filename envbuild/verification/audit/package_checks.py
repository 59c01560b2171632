"""The checks of everything but the frameworks: other packages' kernels, extensions and imports."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct, structs
from packaging.requirements import InvalidRequirement, Requirement

from envbuild.compatibility import rules
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.model.certificate import Check, from_verdict, passed, warning
from envbuild.model.target import Machine, Target
from envbuild.nvidia.gpus import sm_name
from envbuild.verification.audit import framework_kernels
from envbuild.verification.audit.device_code import Binary, Survey, listed
from envbuild.verification.framework_info import Subject
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Observations, Result, cause_in


class _Extension(Struct):
    file: str
    loads: bool
    lacks: str | None = None
    """A symbol of the framework's that it calls, and that is not there."""


class _Extended(Struct):
    name: str
    wants: list[str]
    files: list[_Extension]


class _Extensions(Struct):
    packages: list[_Extended]


def check_import(package: str, result: Result, has_driver: bool, *, is_named: bool) -> Check:
    name = f"import {package}"
    # With no driver at all, CUDA's runtime says that the driver is too old.
    blames_driver = cause_in(result.detail) in (Cause.DRIVER_UNAVAILABLE, Cause.DRIVER_TOO_OLD)
    wants_gpu = result.status == "skipped" or blames_driver
    if wants_gpu and not has_driver:
        return warning(name, result.detail, Cause.DRIVER_UNAVAILABLE)
    if result.status != "passed":
        failure = result.as_failure(name)
        # The program may never import a dependency, or only a part that needs less.
        if not is_named and not _blames_the_stack(failure):
            return structs.replace(failure, status="warning")
        return failure
    return passed(name, ", ".join(result.facts["modules"]) or "installed; it has no module")


def _blames_the_stack(failure: Check) -> bool:
    """Whether an import failed over CUDA, a framework or NumPy, and not over FFmpeg, say."""
    if failure.cause is Cause.LIBRARY_MISSING:
        return any(map(GLOBAL.role_of, re.findall(r"lib[\w.-]+", failure.detail)))
    return failure.cause not in (Cause.UNKNOWN, Cause.DRIVER_UNAVAILABLE)


def check_extensions(subject: Subject, named: Sequence[str], seen: Observations) -> Iterator[Check]:
    result, for_gpus = seen[f"{subject.name} extensions"], {b.package for b in scanned(seen)}
    if result.status != "passed":
        yield result.as_failure(f"{subject.name} extensions")
        return
    framework = f"{subject.name} {subject.version}"
    for package in result.facts_as(_Extensions).packages:
        name = f"{package.name} extensions"
        broken = [file for file in package.files if file.lacks]
        loading = [file.file for file in package.files if file.loads]
        wish = next((text for text in package.wants if not _allows(text, subject.version)), None)
        asks = f"; it asks for {wish}" if wish else ""
        if broken:
            detail = f"{broken[0].file} calls {broken[0].lacks}, which {framework} lacks{asks}"
            # A package may hold one extension for each release of the framework.
            matters = package.name in named or package.name in for_gpus
            fatal = matters and bool(wish or not loading)
            yield Check(name, "failed" if fatal else "warning", Cause.EXTENSION_ABI, detail)
        elif wish:
            yield warning(name, f"it asks for {wish}, and this is {framework}", Cause.EXTENSION_ABI)
        elif loading:
            yield passed(name, f"{listed(loading)} load with {framework}")


def _allows(requirement: str, release: str) -> bool:
    with suppress(InvalidRequirement):
        parsed = Requirement(requirement)
        # A marker speaks of another Python than this one, and a local version of a variant.
        return bool(parsed.marker) or "+" in requirement or parsed.specifier.contains(release)
    return True


def check_other_kernels(env: Environment, target: Target, seen: Observations) -> Iterator[Check]:
    """Every library with device code that the frameworks' own checks have not judged."""
    name, result = "other kernels", seen["binaries"]
    if result.status != "passed":
        yield result.as_failure(name)
        return
    judged = {
        binary.path
        for subject in env.subjects
        for binary in framework_kernels.own_binaries(subject, seen)
        + framework_kernels.essential_libraries(subject, seen)
    }
    for package, binaries in gpu_packages(env, seen).items():
        judged |= {binary.path for binary in binaries}
        yield _check_package(package, binaries, env.stack.cuda, target)
    rest = [b for b in scanned(seen) if b.path not in judged and not b.is_placeholder]
    if damaged := [binary for binary in rest if binary.error]:
        detail = listed(f"{binary.path}: {binary.error}" for binary in damaged)
        yield warning("damaged libraries", detail, Cause.LIBRARY_MISSING)
    if rest := [binary for binary in rest if not binary.error]:
        yield _check_optional(name, rest, env.stack.cuda, target)


def scanned(seen: Observations) -> list[Binary]:
    """Every library that has device code or is damaged."""
    result = seen["binaries"]
    return result.facts_as(Survey).binaries if result.status == "passed" else []


def gpu_packages(env: Environment, seen: Observations) -> dict[str, list[Binary]]:
    """The packages outside the stack that have GPU binaries, whoever asked for them.

    Each comes with its own binaries, without those of NVIDIA's that it carries.
    """
    essential = {
        b.path for subject in env.subjects for b in framework_kernels.own_binaries(subject, seen)
    }
    # conda keeps a framework's binaries in a package of another name, such as libtorch.
    framework_packages = {binary.package for binary in scanned(seen) if binary.path in essential}
    found: dict[str, list[Binary]] = {}
    for binary in scanned(seen):
        package = binary.package
        if package is None or binary.role or env.is_in_stack(package):
            continue
        is_exempt = package in framework_packages or GLOBAL.is_optional(package, "kernels")
        if package in env.named or not is_exempt:
            found.setdefault(package, []).append(binary)
    return {package: _told_apart(binaries) for package, binaries in found.items()}


def _told_apart(binaries: Sequence[Binary]) -> list[Binary]:
    files = [binary.file for binary in binaries]
    return [
        structs.replace(b, file="/".join(b.path.split("/")[-2:])) if files.count(b.file) > 1 else b
        for b in binaries
    ]


def judge_package(
    package: str, binaries: Sequence[Binary], cuda: str | None, machine: Machine
) -> rules.Verdict:
    """A package fails where none of its binaries runs, and has a warning where only some do."""
    verdicts = [judge_binary(binary, cuda, machine) for binary in binaries]
    problems = [problem for verdict in verdicts for problem in verdict.problems]
    if len(problems) == len(binaries):
        # A newer driver would do, if it would for one of them.
        best = min(problems, key=lambda problem: problem.cause is not Cause.PTX_TOO_NEW)
        return rules.Verdict((Problem(best.cause, f"{package}: {best.message}"),))
    partly = [
        binary.file
        for binary, verdict in zip(binaries, verdicts, strict=True)
        if verdict.problems or (binary.kernels and binary.judge(machine, cuda, most=True).problems)
    ]
    if partly:
        text = f"Only a part of {package} runs on the {machine.gpu_label}: not {listed(partly)}."
        return rules.Verdict(ptx_warnings=(text,))
    return rules.combined(verdicts)


def judge_binary(binary: Binary, cuda: str | None, machine: Machine) -> rules.Verdict:
    if binary.error:
        return rules.Verdict((Problem(Cause.LIBRARY_MISSING, f"{binary.file}: {binary.error}"),))
    verdict = binary.judge(machine, cuda)
    if any(problem.cause is Cause.ARCH_UNSUPPORTED for problem in verdict.problems):
        return verdict
    # It may have been built with a newer CUDA than the framework, which has a check of its own.
    if (own := binary.oldest_cuda) and (cuda is None or version(own) > version(cuda)):
        for problem in rules.judge_driver(own, machine).problems:
            return rules.Verdict((Problem(problem.cause, f"{binary.file}: {problem.message}"),))
    return verdict


def cuda_needed(binaries: Sequence[Binary]) -> str | None:
    """The oldest CUDA that any of a package's binaries makes do with, if they all tell."""
    own = [binary.oldest_cuda for binary in binaries]
    return min(filter(None, own), key=version) if all(own) else None


def _check_package(
    package: str, binaries: Sequence[Binary], cuda: str | None, target: Target
) -> Check:
    name, machines = f"{package} kernels", target.machines or (Machine(),)
    verdict = rules.combined(judge_package(package, binaries, cuda, m) for m in machines)
    majors = {version(binary.runtime).major for binary in binaries if binary.runtime}
    if cuda and majors and version(cuda).major not in majors and not verdict.problems:
        detail = f"it was built with CUDA {min(majors)}, and the framework uses {cuda}"
        return warning(name, " ".join((f"{detail}.", *verdict.warnings)), Cause.LIBRARY_CONFLICT)
    files, served = listed(b.file for b in binaries), ", ".join(map(sm_name, target.capabilities))
    return from_verdict(name, verdict, f"{served} served by {files}" if served else files)


def _check_optional(name: str, rest: Sequence[Binary], cuda: str | None, target: Target) -> Check:
    gaps = {
        machine.gpu_label: files
        for machine in target.machines
        if (files := [b.file for b in rest if judge_binary(b, cuda, machine).problems])
    }
    if gaps:
        texts = (
            f"no code that runs on the {gpu} in {listed(files)}" for gpu, files in gaps.items()
        )
        detail = f"{'; '.join(texts)}. This matters only to a program that calls them"
        return warning(name, detail, Cause.ARCH_UNSUPPORTED)
    count = f"{len(rest)} more {'library' if len(rest) == 1 else 'libraries'}"
    served = ", ".join(map(sm_name, target.capabilities))
    return passed(name, f"{served} served by {count}" if served else f"{count} with kernels")
