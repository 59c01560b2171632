"""Whether each framework, with the libraries under it, has code for the target's GPUs."""

import re
from collections.abc import Iterator, Sequence

from msgspec import structs

from envbuild.compatibility import rules
from envbuild.compatibility.supported_targets import capabilities
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, failed, from_verdict, passed, skipped
from envbuild.model.stack import Part, Stack
from envbuild.model.target import Machine, Target
from envbuild.nvidia import drivers
from envbuild.nvidia.gpus import sm_name
from envbuild.nvidia.kernels import coverage, parse_kernel
from envbuild.verification.audit.device_code import Binary, Survey, common, in_order, listed
from envbuild.verification.framework_info import Subject, described
from envbuild.verification.observations import Observations

_KERNEL = re.compile(r"(sm|compute)_[0-9]{2,3}[af]?")


def check_kernels(subject: Subject, stack: Stack, target: Target, seen: Observations) -> Check:
    name, result = f"{subject.name} kernels", seen[f"{subject.name} kernels"]
    if (said := described(subject, seen)) and said.cpu_only:
        return skipped(name, "it was built without CUDA")
    if result.status != "passed":
        return result.as_failure(name)
    binaries = own_binaries(subject, seen)
    for binary in binaries:
        if binary.error:
            return failed(name, Cause.LIBRARY_MISSING, f"{binary.file}: {binary.error}")
        if not binary.kernels:
            return failed(name, Cause.CPU_ONLY_BUILD, f"{binary.file} holds no GPU kernels")
    verdict = rules.combined(_judge(subject, stack, seen, m) for m in target.machines)
    if not binaries and not _compiles_all(subject) and not verdict.problems:
        return skipped(name, "no binary is known to hold them")
    if not binaries:
        return from_verdict(name, verdict, "it ships none, and compiles them all at run time")
    held, served = in_order(common(binaries)), ", ".join(map(sm_name, target.capabilities))
    return from_verdict(name, verdict, f"{served} served by {held}" if served else held)


def check_library_kernels(
    subjects: Sequence[Subject], target: Target, seen: Observations
) -> Iterator[Check]:
    """The essential ones among NVIDIA's libraries, in the copies that the frameworks load."""
    name = "library kernels"
    used = [(subject, b) for subject in subjects for b in essential_libraries(subject, seen)]
    if damaged := next((binary for _, binary in used if binary.error), None):
        yield failed(name, Cause.LIBRARY_MISSING, f"{damaged.path}: {damaged.error}")
    elif used:
        verdict = rules.combined(b.judge(m, s.cuda) for m in target.machines for s, b in used)
        files = listed((binary.file.partition(".so")[0] for _, binary in used), 8)
        served = ", ".join(map(sm_name, target.capabilities))
        yield from_verdict(name, verdict, f"{served} served by {files}" if served else files)


def check_compiler(subject: Subject, capabilities: Sequence[str], seen: Observations) -> Check:
    name = f"{subject.name} compiler"
    if not (said := described(subject, seen)) or said.cpu_only:
        return skipped(
            name, "it was built without CUDA" if said else "the framework does not import"
        )
    results = [seen[f"{subject.name} compile {capability}"] for capability in capabilities]
    for result in results:
        if result.status != "passed":
            return result.as_failure(name, Cause.TOOLCHAIN)
    facts = results[0].facts
    detail = f"{facts['compiler']} " if "compiler" in facts else ""
    detail += f"compiled a kernel for {', '.join(map(sm_name, capabilities))}"
    return passed(name, f"{detail}; {facts['also']}" if "also" in facts else detail)


def own_binaries(subject: Subject, seen: Observations) -> list[Binary]:
    """The framework's essential binaries."""
    result = seen[f"{subject.name} kernels"]
    found = result.facts_as(Survey).binaries if result.status == "passed" else []
    # While it is not known which patterns hold, the survey is of all that might.
    found = [b for b in found if b.pattern is None or b.pattern in subject.essential]
    said = described(subject, seen)
    own = [name for name in (said.compiled_for if said else ()) if _KERNEL.fullmatch(name)]
    return [structs.replace(b, kernels=_within(b, own)) for b in found] if own else found


def _within(binary: Binary, own: Sequence[str]) -> tuple[str, ...]:
    """Its targets that the framework's own code serves too, and its own PTX, however outvoted."""

    def counts(name: str) -> bool:
        kernel = parse_kernel(name)
        offered = coverage(own, "{}.{}".format(*kernel.capability))
        return offered == "native" or (kernel.ptx and offered == "ptx")

    ptx = (name for name in own if name in binary.targets and parse_kernel(name).ptx)
    return tuple(dict.fromkeys([*filter(counts, binary.kernels), *ptx]))


def essential_libraries(subject: Subject, seen: Observations) -> list[Binary]:
    said = described(subject, seen)
    return [binary for binary in (said.binaries if said else ()) if binary.role == "essential"]


def judge_subjects(
    stack: Stack, subjects: Sequence[Subject], seen: Observations, machine: Machine
) -> rules.Verdict:
    """Every rule that decides whether the frameworks run on a machine."""
    cuda = drivers.known_series(stack.cuda)
    verdicts = [rules.judge_driver(cuda, machine) if cuda else rules.FITS]
    for subject in subjects:
        verdicts += [_judge(subject, stack, seen, machine), judge_faults(subject, machine)]
        verdicts += [b.judge(machine, subject.cuda) for b in essential_libraries(subject, seen)]
    return rules.combined(verdicts)


def judge_faults(subject: Subject, machine: Machine) -> rules.Verdict:
    return rules.judge_faults({subject.name: subject.version}, subject.cuda, machine)


def were_read(subject: Subject, seen: Observations) -> bool:
    """Whether it is known which GPUs the framework has code for, or can compile for."""
    if seen[f"{subject.name} kernels"].status != "passed":
        return False
    if binaries := own_binaries(subject, seen):
        return not any(binary.error for binary in binaries)
    prefix = f"{subject.name} compile "
    endings = {result.status for name, result in seen.results.items() if name.startswith(prefix)}
    return _compiles_all(subject) and endings == {"passed"}


def contradictions(stack: Stack, subjects: Sequence[Subject], seen: Observations) -> Iterator[str]:
    """Where the binaries serve other GPUs than the matrix says. The verdicts are the binaries'."""
    for subject in subjects:
        binaries, build = own_binaries(subject, seen), subject.build
        if build and build.kernels and binaries and all(binary.kernels for binary in binaries):
            rows, held = build.kernels.split(), common(binaries)
            if any(coverage(rows, c) != coverage(held, c) for c in capabilities()):
                yield (
                    f"The matrix lists {build.kernels} for {subject.name} {build.version}, and its "
                    f"binaries hold {in_order(held)}. The binaries decide."
                )
        cudnn = _cudnn(subject, seen)
        row = rules.cudnn_row(stack.cudnn, subject.cuda) if stack.cudnn and subject.cuda else None
        served = (c for c in capabilities() if all(coverage(b.targets, c) != "none" for b in cudnn))
        if row and cudnn and (first := next(served, None)) != row.min_capability:
            yield (
                f"The matrix has cuDNN {stack.cudnn} start at capability {row.min_capability}, "
                f"and its binaries start at {first or 'none that is known'}. The binaries decide."
            )


def _compiles_all(subject: Subject) -> bool:
    return subject.framework.compiles_at_run_time and not subject.essential


def _cudnn(subject: Subject, seen: Observations) -> list[Binary]:
    found = essential_libraries(subject, seen)
    return [binary for binary in found if binary.file.startswith("libcudnn") and not binary.error]


def _judge(subject: Subject, stack: Stack, seen: Observations, machine: Machine) -> rules.Verdict:
    cuda = subject.cuda
    verdicts = [binary.judge(machine, cuda, most=True) for binary in own_binaries(subject, seen)]
    if cuda and subject.build:
        verdicts.append(rules.judge_range(Part(subject.framework, subject.build), cuda, machine))
    if cuda and subject.framework.compiles_at_run_time:
        verdicts.append(rules.judge_compiler(subject.name, cuda, machine))
    # A cuDNN that is linked in, or that did not load, is looked up by its version.
    if cuda and not _cudnn(subject, seen):
        verdicts.append(rules.judge_cudnn(stack.cudnn, cuda, machine))
    return rules.combined(verdicts)
