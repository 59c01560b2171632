"""Auditing and smoke-testing an image, a ``.sif`` file, or a Python environment."""

import hashlib
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec
from msgspec import structs

from envbuild.compatibility.supported_targets import capabilities
from envbuild.engines.engine import Engine, Image
from envbuild.engines.sif_container import Sif
from envbuild.indexes.local_folders import sha256_of
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.certificate import Certificate, Host, ImageName, Level, WorkloadSet
from envbuild.model.target import Machine, Target, check_platform
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress
from envbuild.verification import certificate_cache, find_python, gpu_choice
from envbuild.verification.audit import cuda_libraries
from envbuild.verification.audit.audit_image import Setting
from envbuild.verification.discover import discover
from envbuild.verification.inspected_stack import Environment, locked
from envbuild.verification.levels import Trial, conclude, default_level
from envbuild.verification.observations import Observations, observe
from envbuild.verification.options import VerifyOptions, WorkloadChoice
from envbuild.verification.runtime import ImageRuntime, LocalRuntime, Runtime, SifRuntime

_TOOLKIT = "/opt/cudatoolkit"


class _Question(NamedTuple):
    target: Target
    machines: tuple[Machine, ...]
    """The selected GPUs at hand, with their driver."""
    selection: Selection
    require: Level | None
    workloads: WorkloadChoice
    time_limit: float | None


def verify(
    image: Image,
    engine: Engine,
    target: Target | None = None,
    *,
    require: Level | None = None,
    workloads: WorkloadChoice = "quick",
    gpus: str | None = None,
    python: str | None = None,
    ignore_lock: bool = False,
    time_limit: float | None = None,
    reuse: bool = True,
    progress: Progress = SILENT,
) -> Certificate:
    """Check any image. The target defaults to the engine's own machine.

    ``gpus`` is as Docker's ``--gpus``, and ``python`` is a path in the image, which also sets its
    lock aside. ``time_limit`` is for each workload, in seconds.
    """
    how = VerifyOptions(
        Selection.parse(gpus), require, workloads, time_limit, python, ignore_lock, reuse
    )
    return verify_image_for_targets(image, engine, [target], how, progress)[0]


def verify_image(
    image: Image,
    engine: Engine,
    target: Target | None,
    options: VerifyOptions,
    progress: Progress,
    matrix: Matrix = GLOBAL,
) -> Certificate:
    """Verify an image for a target, which defaults to the engine's machine."""
    return verify_image_for_targets(image, engine, [target], options, progress, matrix)[0]


def verify_image_for_targets(
    image: Image,
    engine: Engine,
    targets: Sequence[Target | None],
    options: VerifyOptions,
    progress: Progress,
    matrix: Matrix = GLOBAL,
) -> list[Certificate]:
    """A certificate for each target. Those that come to the same device share one run."""
    progress.step("Verifying")
    check_platform(image.architecture or None)
    place = ImageRuntime(engine, image)
    return _kept_or_new(place, image.id, engine.info.get("Name"), targets, options, progress)


def verify_sif(
    ref: str,
    target: Target | None,
    options: VerifyOptions,
    progress: Progress,
    matrix: Matrix = GLOBAL,
) -> Certificate:
    """Check a ``.sif`` file under Apptainer. Its id is the file's hash."""
    with Sif(ref, progress) as sif:
        progress.step("Verifying")
        identity = f"sha256:{sha256_of(sif.path)}"
        return _kept_or_new(
            SifRuntime(sif), identity, platform.node(), [target], options, progress
        )[0]


def _kept_or_new(
    place: ImageRuntime | SifRuntime,
    identity: str,
    machine: str | None,
    targets: Sequence[Target | None],
    how: VerifyOptions,
    progress: Progress,
) -> list[Certificate]:
    questions = [_question(place, target, how) for target in targets]
    where = (place.description, machine, how.python, how.ignore_lock)
    paths = {
        question: certificate_cache.path_for(identity, (question, where)) for question in questions
    }
    answers = {
        question: structs.replace(earlier.renamed(place.ref), reused=True)
        for question, path in paths.items()
        if how.reuse and (earlier := certificate_cache.kept(path)) and _stands(earlier, question)
    }
    if unanswered := [question for question in paths if question not in answers]:
        inside, env = _look_into(place, how, progress)
        for question, certificate in _answers(unanswered, inside, env, identity, progress):
            certificate_cache.keep(paths[question], certificate)
            answers[question] = certificate
    return [answers[question] for question in questions]


def verify_local(
    python: str | os.PathLike[str] | None = None,
    target: Target | None = None,
    *,
    require: Level | None = None,
    workloads: WorkloadChoice = "quick",
    gpus: str | None = None,
    time_limit: float | None = None,
    progress: Progress = SILENT,
) -> Certificate:
    """Check a Python environment of this machine: by default, the one that is active.

    An environment can change under the same name, so its certificate is neither kept nor reused.
    """
    path = None if python is None else os.fspath(python)
    options = VerifyOptions(Selection.parse(gpus), require, workloads, time_limit, path)
    return verify_environment(target, options, progress)


def verify_environment(
    target: Target | None, options: VerifyOptions, progress: Progress, matrix: Matrix = GLOBAL
) -> Certificate:
    """Verify the local Python environment that ``options.python`` names, or the active one."""
    progress.step("Verifying")
    place = LocalRuntime.find(options.python)
    question = _question(place, target, options)
    env = discover(place, find_python.ask(place), progress)
    packages = hashlib.sha256(msgspec.json.encode(sorted(env.versions.items()))).hexdigest()
    [(_, certificate)] = _answers([question], place, env, f"packages:{packages}", progress)
    return certificate


def _question(place: Runtime, target: Target | None, how: VerifyOptions) -> _Question:
    try:
        machines = place.list_gpus(how.selection)
    except BadInputError:
        # nvidia-smi shows a GPU of no known generation. The driver itself will tell.
        if target is None or not target.capabilities:
            raise
        machines = [Machine()]
    if target is None or not target.machines:
        target = Target.of(machines, "detected")
    return _Question(
        target, (*machines,), how.selection, how.require, how.workloads, how.time_limit
    )


def _stands(earlier: Certificate, question: _Question) -> bool:
    """A failure may have been bad luck, and a GPU that was out of reach may be in reach now."""
    gpu = earlier.host.gpu
    at_hand = [(machine.compute_capability, machine.driver) for machine in question.machines]
    same_gpu = (gpu.compute_capability, gpu.driver) in at_hand if gpu else not at_hand
    return earlier.status == "passed" and same_gpu


def _look_into(
    place: ImageRuntime | SifRuntime, how: VerifyOptions, progress: Progress
) -> tuple[Runtime, Environment]:
    named = how.python
    if not (how.ignore_lock or named) and (lock := place.lock()):
        ours = replace(place, as_stranger=True) if isinstance(place, ImageRuntime) else place
        return ours, locked(lock)
    found = [find_python.ask(replace(place, python=named))] if named else find_python.search(place)
    place = replace(place, python=found[0].executable)
    notes = tuple(
        f"{other.executable} has {', '.join(other.frameworks)} too, and was not checked: "
        "--python-path chooses it."
        for other in found[1:]
        if other.frameworks
    )
    return place, discover(place, found[0], progress)._replace(notes=notes)


def _answers(
    questions: Sequence[_Question],
    place: Runtime,
    env: Environment,
    identity: str,
    progress: Progress,
) -> Iterator[tuple[_Question, Certificate]]:
    trials = [_trial(question, place, env) for question in questions]
    # Apart from these, what is observed does not depend on the target.
    compiled_for = list(dict.fromkeys(c for trial in trials for c in trial.capabilities))
    plan = _plan(env, compiled_for, place)
    runs: dict[tuple[str, ...], Observations] = {}
    for question, trial in zip(questions, trials, strict=True):
        found = trial.device
        options: tuple[str, ...] = (f"--workloads={trial.workloads}",)
        options += () if found.position is None else (f"--gpu-index={found.position}",)
        options += () if question.time_limit is None else (f"--time-limit={question.time_limit}",)
        if options not in runs:
            runs[options] = observe(place, plan, options, gpus=found.request, progress=progress)
        yield question, _certificate(trial, runs[options], place, identity)


def _trial(question: _Question, place: Runtime, env: Environment) -> Trial:
    target, machines = question.target, question.machines
    at_hand = gpu_choice.is_at_hand(target, machines)
    required = question.require or default_level(env.frameworks, at_hand, place.emulated)
    # Emulators lack instructions that the frameworks' CPU kernels use, and are slow besides.
    choice: Literal["none"] | WorkloadChoice = question.workloads
    if place.emulated and not required.reaches(Level.CPU):
        choice = "none"
    found = gpu_choice.Device()
    if env.subjects and choice != "none":
        found = gpu_choice.find_device(place, env, target, question.selection, machines)
    compiled_for = target.capabilities or _sample_capabilities(env)
    return Trial(env, target, required, found, choice, compiled_for)


def _certificate(trial: Trial, seen: Observations, place: Runtime, identity: str) -> Certificate:
    certificate = conclude(
        trial,
        seen,
        ImageName(place.ref, identity),
        Host(place.description, place.emulated, None),
        Setting(
            has_gpu=trial.device.gpu is not None,
            is_image=place.is_image,
            variables=place.variables,
            library_path=place.library_path,
            uses_toolkit=place.uses_toolkit,
        ),
    )
    return structs.replace(
        certificate,
        workloads=WorkloadSet(trial.workloads, certificate_cache.workloads_digest()),
        python=None if trial.env.lock else place.python if place.is_image else place.ref,
        observed=datetime.now(UTC).replace(microsecond=0),
        reused=False,
    )


def _plan(env: Environment, compiled_for: Sequence[str], place: Runtime) -> dict[str, object]:
    lock = env.lock
    return {
        "locked": lock is not None,
        "packages": lock is not None,
        "driver files": True,
        "binaries": "image" if place.is_image else "environment",
        "extensions": True,
        "imports": env.named,
        "gpu packages": {"except": [name for name in env.versions if env.is_in_stack(name)]},
        "frameworks": {subject.name: subject.essential for subject in env.subjects},
        "toolkit": _TOOLKIT if lock and lock.toolkit else None,
        "sonames": cuda_libraries.base_sonames(lock, env.subjects) if lock else [],
        "capabilities": compiled_for,
    }


def _sample_capabilities(env: Environment) -> list[str]:
    """With no GPU named, a compiler is tried on the oldest and the newest that it should serve."""
    tried = capabilities() if env.subjects else []
    served = [c for c in tried if not env.problems_on(Machine(compute_capability=c))]
    return list(dict.fromkeys([served[0], served[-1]])) if served else ["7.5"]


Method = VerifyOptions  # ALIAS
Workloads = WorkloadChoice  # ALIAS
verify_each = verify_image_for_targets  # ALIAS
