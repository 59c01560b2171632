"""The checks behind the level ``audited``. They need no GPU."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from envbuild.compatibility import rules
from envbuild.compatibility.supported_targets import Reach, reach_where
from envbuild.matrix.causes import Cause
from envbuild.matrix.versions import series, version
from envbuild.model.certificate import Check, failed, from_verdict, passed, warning
from envbuild.model.target import Machine, Target
from envbuild.nvidia import drivers, forward_compatibility
from envbuild.verification.audit import (
    driver_checks,
    framework_kernels,
    package_checks,
    source_builds,
)
from envbuild.verification.audit.cuda_compat import check_compat_driver
from envbuild.verification.audit.cuda_libraries import check_libraries
from envbuild.verification.audit.package_libraries import check_package_libraries
from envbuild.verification.framework_info import Description, Subject, agree, described
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Observations, Result


class Setting(NamedTuple):
    """What the audit must know of where the probes ran."""

    has_gpu: bool = False
    is_image: bool = True
    variables: Mapping[str, str] = {}
    library_path: str = ""
    """LD_LIBRARY_PATH, without what envbuild adds to reach a GPU."""
    uses_toolkit: bool = True


def audit(
    env: Environment,
    target: Target,
    compiled_for: Sequence[str],
    seen: Observations,
    setting: Setting,
) -> list[Check]:
    machines = tuple(forward_compatibility.given(target.machines, env.cuda_compat))
    checks = _checks(env, structs.replace(target, machines=machines), compiled_for, seen, setting)
    return [_with_other_cudnn(check, seen) for check in checks]


def observed_reach(env: Environment, seen: Observations) -> Reach | None:
    """The GPUs that the frameworks and GPU packages have kernels for, and every compiler knows."""
    stack, subjects = env.stack, env.subjects
    cuda = drivers.known_series(stack.cuda)
    if (
        cuda is None
        or not subjects
        or not all(framework_kernels.were_read(s, seen) for s in subjects)
    ):
        return None
    others = package_checks.gpu_packages(env, seen).items()

    def fits(machine: Machine) -> bool:
        verdicts = [
            package_checks.judge_package(*package, stack.cuda, machine) for package in others
        ]
        verdicts.append(framework_kernels.judge_subjects(stack, subjects, seen, machine))
        return not rules.combined(verdicts).problems

    needed = (package_checks.cuda_needed(binaries) for _, binaries in others)
    return reach_where(max([cuda, *filter(None, needed)], key=version), fits)


def _checks(
    env: Environment,
    target: Target,
    compiled_for: Sequence[str],
    seen: Observations,
    setting: Setting,
) -> Iterator[Check]:
    stack, subjects = env.stack, env.subjects
    sayings = [described(subject, seen) for subject in subjects]
    gpu_packages = package_checks.gpu_packages(env, seen)
    for subject in subjects:
        yield _framework(subject, env, seen[f"{subject.name} import"])
    yield from env.findings
    if subjects:
        yield check_libraries(env, seen)
    if subjects or gpu_packages:
        expects_driver = setting.has_gpu or not setting.is_image
        yield from driver_checks.check_files(seen["driver files"], expects_driver)
    for subject in subjects:
        yield framework_kernels.check_kernels(subject, stack, target, seen)
        if subject.framework.compiles_at_run_time:
            yield framework_kernels.check_compiler(subject, compiled_for, seen)
    yield from framework_kernels.check_library_kernels(subjects, target, seen)
    yield from package_checks.check_other_kernels(env, target, seen)
    for name, binaries in gpu_packages.items():
        yield from check_package_libraries(name, binaries, env, target, seen)
    if env.lock and seen["binaries"].status == "passed":
        yield from source_builds.check_device_code(env.lock, package_checks.scanned(seen))
    if subjects and target.machines and not any(said and said.cpu_only for said in sayings):
        yield (supported := driver_checks.check_driver(stack.cuda, target))
        if supported.status != "failed":
            yield from driver_checks.check_requirements(setting.variables, target)
    elif gpu_packages and target.machines:
        yield driver_checks.check_gpus_are_known(target)
        yield from driver_checks.check_requirements(setting.variables, target)
    if subjects or gpu_packages:
        yield from check_compat_driver(
            env.lock.cuda_compat if env.lock else None,
            target,
            seen,
            library_path=setting.library_path,
            uses_toolkit=setting.uses_toolkit,
        )
    faults = rules.combined(
        framework_kernels.judge_faults(s, m) for s in subjects for m in target.machines
    )
    if faults != rules.FITS:
        yield from_verdict("known faults", faults, "")
    for subject in itertools.compress(subjects, sayings):
        yield from package_checks.check_extensions(subject, env.named, seen)
    for name in dict.fromkeys([*env.named, *gpu_packages]):
        result = seen[f"import {name}"]
        yield package_checks.check_import(name, result, setting.has_gpu, is_named=name in env.named)


def _framework(subject: Subject, env: Environment, result: Result) -> Check:
    name = f"import {subject.framework.module}"
    if result.status != "passed":
        return result.as_failure(name)
    found = result.facts_as(Description)
    said = f"{subject.name} {found.version}"
    if found.cpu_only:
        return failed(name, Cause.CPU_ONLY_BUILD, f"{said} was built without CUDA")
    if found.numpy_error:
        numpy = f"NumPy {env.versions.get('numpy', '')}".strip()
        return failed(name, Cause.NUMPY_ABI, f"{said} cannot use {numpy}: {found.numpy_error}")
    if env.lock and not agree(found.version, subject.version):
        detail = f"{said} was imported, and the lock has {subject.version}"
        return failed(name, Cause.UNKNOWN, detail)
    # A build may stand on a later CUDA than its own, where its row says so.
    allowed = (subject.cuda, subject.build and subject.build.cuda[0])
    if env.lock and found.cuda and series(found.cuda) not in allowed:
        detail = f"{said} was built for CUDA {found.cuda}, and the lock has {subject.cuda}"
        return failed(name, Cause.LIBRARY_CONFLICT, detail)
    if found.numpy_complained:
        detail = f"{said} imports a module that was compiled for another NumPy"
        return warning(name, detail, Cause.NUMPY_ABI)
    said += f", built for CUDA {found.cuda}" if found.cuda else ""
    return passed(name, f"{said}, with a stub for the driver" if found.stubbed else said)


def _with_other_cudnn(check: Check, seen: Observations) -> Check:
    """A cuDNN that is absent because another major release took its place is the wrong cuDNN."""
    wanted = re.search(r"libcudnn\.so\.([0-9]+)", check.detail)
    if check.cause is not Cause.LIBRARY_MISSING or not wanted:
        return check
    files = (binary.file for binary in package_checks.scanned(seen))
    there = {found[1] for file in files if (found := re.match(r"libcudnn\w*\.so\.([0-9]+)", file))}
    if not there or wanted[1] in there:
        return check
    detail = f"{check.detail}; the cuDNN here is {' and '.join(sorted(there))}"
    return structs.replace(check, cause=Cause.CUDNN_MISMATCH, detail=detail)
