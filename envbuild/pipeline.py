"""The whole pipeline: request and target in, certificate out."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from envbuild.compatibility import rules
from envbuild.compatibility.overrides import overridden
from envbuild.compatibility.resolver import IncompatibleError, refused, require_buildable
from envbuild.compatibility.supported_targets import Reach, reach_of
from envbuild.engines.discovery import existing_engine
from envbuild.engines.engine import Engine
from envbuild.image.base_image import ensure_base, ensure_own_base, glibc_of
from envbuild.image.build_image import build, build_command
from envbuild.image.context_folder import write_context
from envbuild.image.inventory import record_result
from envbuild.image.render_context import render
from envbuild.image.untrusted_build import check_variables
from envbuild.indexes.settings import Sources
from envbuild.locking import lock_cache
from envbuild.locking.create_lock import BASE_GLIBC, lock
from envbuild.locking.sdists.direct_sources import read_local_sources
from envbuild.model.certificate import Certificate, Level
from envbuild.model.lock import Lock
from envbuild.model.request import Request, check_tag
from envbuild.model.stack import Stack, parts_of
from envbuild.model.target import Target
from envbuild.nvidia import forward_compatibility
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import preferred_machines
from envbuild.projects.project_file import Project
from envbuild.publishing import push_image as sharing
from envbuild.refresh.on_demand import catch_up, derived_notes
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import SILENT, Progress
from envbuild.verification.ignored_files import (
    explain_missing_files,
    find_left_out,
    note_left_out,
    with_missing_file_advice,
)
from envbuild.verification.inspected_stack import frameworks_of
from envbuild.verification.project_checks import run_checks, with_checks
from envbuild.verification.runtime import InImage
from envbuild.verification.verify_image import Workloads, verify


class Locked(NamedTuple):
    lock: Lock
    path: Path
    """Where it is kept."""
    sources: Sources


class Made(NamedTuple):
    certificate: Certificate
    lock_path: Path


class Written(Struct, frozen=True):
    stack: Stack
    files: tuple[str, ...]
    command: str
    serves: Reach | None
    warnings: tuple[str, ...]


@home.in_use()
def make(
    wanted: Request | Lock,
    engine: Engine,
    target: Target | None = None,
    sources: Sources | None = None,
    *,
    tags: Sequence[str] = (),
    push: bool = False,
    upgrade: bool = False,
    no_cache: bool = False,
    require: Level | None = None,
    workloads: Workloads = "quick",
    gpus: str | None = None,
    project: Project | None = None,
    progress: Progress = SILENT,
) -> Made:
    """Lock, render, build and verify. The tags go only to an image that passes.

    ``project`` adds its ``[[checks]]``. ``push`` sends an image that passes to each registry that
    a tag names, and attaches the certificate there.
    """
    names = [check_tag(tag) for tag in tags]
    sources = sources or Sources.discover()
    selection = Selection.parse(gpus)
    if push:
        sharing.check_access(names, engine, sources, progress)
    target = default_target(target, engine, sources, progress, selection)
    found = locked(wanted, target, sources, engine, upgrade=upgrade, progress=progress)
    copied_project = project if engine.is_remote else None
    note_left_out(find_left_out(wanted, copied_project), progress)
    context = render(found.lock)
    with engine.tidying_aside(), explain_missing_files(wanted):
        image = build(context, engine, found.sources, no_cache=no_cache, progress=progress)
        result = verify(
            image,
            engine,
            target,
            require=require,
            workloads=workloads,
            gpus=gpus,
            reuse=not no_cache,
            progress=progress,
        )
    if project:
        folder = project.path.parent
        include = project.request.include
        own = run_checks(
            project.checks, folder, image, engine, result, selection, progress, include
        )
        result = with_checks(result, own)
    result = with_missing_file_advice(result, wanted, copied_project)
    names = names if result.status == "passed" else []
    for name in names:
        engine.tag(image.id, name)
    record_result(image, found.path.stem, result.status, result.level, names)
    if push and names:
        result = sharing.push(result, names, engine, found.sources, progress)
    return Made(result.renamed(names[0]) if names else result, found.path)


def write(
    wanted: Request | Lock,
    folder: Path,
    target: Target,
    sources: Sources,
    engine_choice: str | None,
    *,
    upgrade: bool = False,
    force: bool = False,
    progress: Progress = SILENT,
) -> Written:
    """Lock, render and write a context. It takes no engine, but suits its command to one."""
    try:
        engine = existing_engine(engine_choice, progress)
    except UnavailableError:
        engine = None
    with engine or nullcontext():
        target = default_target(target, engine, sources, progress)
        found = locked(wanted, target, sources, engine, upgrade=upgrade, progress=progress)
        note_left_out(find_left_out(wanted), progress)
        context, stack = render(found.lock), found.lock.stack
        files = write_context(context, folder, found.sources, force=force)
        # The embedded engine has no command that the user could type.
        public = engine if engine and engine.name != "embedded" else None
        command = build_command(context, folder, public, found.sources, progress)
    serves = reach_of(parts_of(stack), stack.cuda, stack.cudnn)
    warnings = (*_verdict(found.lock, target).warnings, *found.lock.notes)
    return Written(stack, tuple(files), command, serves, warnings)


def default_target(
    target: Target | None,
    engine: Engine | None,
    sources: Sources,
    progress: Progress = SILENT,
    selection: Selection | None = None,
) -> Target:
    """The target given, or else the selected GPUs of the machine that the engine runs on."""
    if target and target.machines:
        return target
    selection = selection or Selection.parse(None)
    if engine and engine.is_remote:
        place = InImage(engine, ensure_base(engine, sources, progress))
        return Target.of(place.machines(selection), "detected")
    return Target.of(preferred_machines(selection), "detected")


def locked(
    wanted: Request | Lock,
    target: Target,
    sources: Sources,
    engine: Engine | None,
    *,
    upgrade: bool = False,
    progress: Progress = SILENT,
) -> Locked:
    """The lock given, the one that this request had before, or a new one.

    The engine is needed only to look into a base of the user's own. A request's lock always has
    its local folders as they are now.
    """
    if isinstance(wanted, Lock):
        check_variables(wanted)
        check_fit(wanted, target, sources)
        path = home.data_dir("locks") / f"{wanted.digest[:16]}.lock"
        home.write_atomic(path, wanted.dumps())
        return Locked(wanted, path, lock_cache.with_local_sources(sources, wanted))
    sources = lock_cache.with_direct_wheels(sources, wanted)
    local = read_local_sources(overridden(wanted))
    path = lock_cache.lock_path(wanted, target, sources, local)
    with home.exclusive(f"lock-{path.stem}", progress):
        catch_up(wanted, sources, progress)
        if not upgrade:
            earlier = lock_cache.remembered(path, wanted, target, sources, local, progress)
            if earlier:
                return Locked(earlier, path, lock_cache.with_local_sources(sources, earlier))
        glibc = BASE_GLIBC
        if engine and wanted.base:
            glibc = glibc_of(engine, ensure_own_base(engine, wanted.base, progress))
        result = lock(wanted, target, sources, glibc=glibc, progress=progress)
        result = structs.replace(result, notes=(*result.notes, *derived_notes(result.stack)))
        home.write_atomic(path, result.dumps())
    return Locked(result, path, lock_cache.with_local_sources(sources, result))


def check_fit(
    wanted: Request | Lock, target: Target, sources: Sources, progress: Progress = SILENT
) -> None:
    """Refuse at once what the target or the sources rule out.

    Only a request for a release newer than the matrix takes the network.
    """
    vendor = sources.vendor_allowed
    if isinstance(wanted, Request):
        catch_up(wanted, sources, progress)
        require_buildable(wanted, target, vendor=vendor)
        return
    if problems := _verdict(wanted, target).problems:
        pins = (f"{name}=={release}" for name, release in wanted.stack.frameworks.items())
        raise IncompatibleError(refused(list(problems), Request.parse(pins), target, vendor=vendor))
    if wanted.vendor_variant and not vendor:
        raise UnavailableError(
            f"The lock takes its framework from the vendor's {wanted.vendor_variant} index, "
            "which --mirrors-only leaves out.",
            "Name a mirror of it with --torch-index.",
        )


def _verdict(given: Lock, target: Target) -> rules.Verdict:
    stack = given.stack
    if not frameworks_of(given):
        return rules.FITS
    machines = forward_compatibility.given(target.machines, given.cuda_compat)
    return rules.judge(parts_of(stack), stack.cuda or "", stack.cudnn, machines)
