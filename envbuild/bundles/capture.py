"""``repro``: run a command in a stack, and pack both."""

import os
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from envbuild import pipeline
from envbuild.bundles import archive, bundle, readme, redaction
from envbuild.bundles import bundled_files as files
from envbuild.bundles.bundled_packages import find_packages_to_bundle
from envbuild.bundles.failure import result_of
from envbuild.bundles.record import MAX_MISSED, SCHEMA, Record, RecordedCommand
from envbuild.bundles.redaction import Scrubber
from envbuild.bundles.run_conditions import setting_of
from envbuild.bundles.sandbox import SandboxPermissions, prepare
from envbuild.bundles.variables import stack_variables
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.engines.engine import Engine, Image
from envbuild.image.build_image import build
from envbuild.image.inventory import record_result
from envbuild.image.render_context import render
from envbuild.indexes.http import find_cached_download
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.target import Target
from envbuild.projects.files.file_selection import Omission
from envbuild.projects.files.missing_files import find_missing_files, include_hint
from envbuild.util import home
from envbuild.util.errors import BadInputError
from envbuild.util.output_files import OutputFile
from envbuild.util.progress import Progress, human_size
from envbuild.verification.verify_image import VerifyOptions, verify_image_for_targets


@dataclass(frozen=True)
class BundleDraft:
    """All that goes into a bundle from this machine, checked before anything is built."""

    destination: OutputFile
    call: RecordedCommand
    contents: files.Contents
    left_out: Mapping[str, str]
    grants: SandboxPermissions
    scrubber: Scrubber
    hints: tuple[str, ...]
    omitted: Mapping[Path, Omission]
    """The part of ``left_out`` that naming a file would bring in."""


class ReproReport(Struct, frozen=True):
    bundle: str
    exit_code: int
    stack: Stack
    error: str | None
    size: int
    sha256: str
    files: tuple[str, ...]
    edited: dict[str, str]
    """What was replaced in the copy of a file."""
    left_out: dict[str, str]
    packages: tuple[str, ...]
    variables: dict[str, str]
    warnings: tuple[str, ...]
    summary: str
    """In Markdown."""


def draft(
    destination: Path,
    command: Sequence[str],
    include: Sequence[Path],
    grants: SandboxPermissions,
    time_limit: float,
    sources: Sources,
    *,
    force: bool = False,
) -> BundleDraft:
    bundle_file = _checked_destination(destination, force)
    choice = files.choose(command, include, destination)
    # python-dotenv looks upwards.
    beside = {Path.cwd(), *Path.cwd().parents, *(path.parent for path in choice.paths.values())}
    dotenvs = [*choice.left_out, *(path for folder in beside for path in folder.glob(".env*"))]
    scrubber = Scrubber(
        [
            *redaction.secrets_among(os.environ),
            *redaction.secrets_among(grants.variables),
            *redaction.passwords_in(" ".join(sources.all_urls)),
            *redaction.secrets_of_dotenv(dotenvs),
        ]
    )
    contents = files.read(choice, scrubber)
    secret = {
        name: value
        for name, value in grants.variables.items()
        if redaction.is_secret_name(name) or scrubber.without_secrets(value) != value
    }
    given = {n: ":".join(map(choice.moved, v.split(":"))) for n, v in grants.variables.items()}
    variables = stack_variables(os.environ) | given
    call = RecordedCommand(
        command=tuple(scrubber.command(choice.command)),
        variables={n: scrubber.value(v) for n, v in variables.items() if n not in secret},
        time_limit=time_limit,
        network=grants.network,
        mounted=tuple(map(scrubber.output, grants.mount_points)),
        withheld=tuple(secret),
    )
    try:
        msgspec.json.decode(msgspec.json.encode(call), type=RecordedCommand)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise BadInputError(f"The command cannot go into a bundle: {error}.") from error
    hints = [
        f"The command names {name}, which is not in the bundle. If it reads that, --include it."
        for name in choice.unnamed
    ]
    left_out = {_shown(path): reason for path, reason in sorted(choice.left_out.items())}
    grants = replace(grants, variables=secret)
    return BundleDraft(
        bundle_file, call, contents, left_out, grants, scrubber, tuple(hints), choice.omitted
    )


def lock_for(
    wanted: Request | Lock,
    target: Target,
    sources: Sources,
    engine: Engine,
    *,
    upgrade: bool,
    progress: Progress,
) -> pipeline.CachedLock:
    """As for ``make``. But a stack that this machine cannot run may be the very bug."""
    locked = partial(pipeline.locked, upgrade=upgrade, progress=progress)
    try:
        return locked(wanted, target, sources, engine)
    except IncompatibleError as error:
        if target.origin != "detected":
            raise
        progress.note(f"{error.message} Going on, since that may be the failure to show.")
    return locked(wanted, Target(), sources, engine)


def capture_bundle(
    drafted: BundleDraft,
    found: pipeline.CachedLock,
    target: Target,
    engine: Engine,
    *,
    notes: Sequence[str],
    left_out_of_packages: Mapping[Path, Omission],
    with_image: bool,
    progress: Progress,
) -> ReproReport:
    """Build, verify, run and pack. ``notes`` are for the recipient too."""
    lock, contents, scrubber = found.lock, drafted.contents, drafted.scrubber
    for source in lock.sdists:
        copy = find_cached_download(source.file, source.sha256) if source.is_local_copy else None
        if copy and tarfile.is_tarfile(copy):
            files.refuse_own_secrets(source.name, copy, scrubber)
    context = render(lock)
    image = build(context, engine, found.sources, progress=progress)
    [certificate] = verify_image_for_targets(
        image, engine, [target], VerifyOptions(drafted.grants.selection), progress
    )
    record_result(image, found.path.stem, certificate.status, certificate.level, ())
    sandbox = prepare(engine, image, contents.files, contents.executable, drafted.grants, progress)
    result, output = sandbox.run(drafted.call, progress)
    left_out = {**drafted.omitted, **left_out_of_packages}
    missed = find_missing_files(output, left_out) if result.exit_code else {}
    output = scrubber.output(output)
    record = Record(
        schema=SCHEMA,
        created=datetime.now(UTC).replace(microsecond=0),
        call=drafted.call,
        result=result_of(None if result.timed_out else result.exit_code, output),
        setting=setting_of(sandbox, lock),
        executable=tuple(contents.executable),
        missed=tuple(scrubber.output(_shown(path)) for path in missed)[:MAX_MISSED],
    )
    progress.step("Packing")
    packages = find_packages_to_bundle(lock, found.sources)
    shared = [*map(scrubber.output, notes), *([] if with_image else packages.warnings)]
    certificate = _scrubbed(certificate, scrubber)
    story = readme.Story(record, lock, certificate, output, contents.files, shared, with_image)
    members: dict[str, bytes | Path] = {
        bundle.README: readme.readme(story).encode(),
        bundle.RECORD: _json(record),
        bundle.OUTPUT: output.encode(),
        bundle.CERTIFICATE: _json(certificate),
        **{bundle.CONTEXT + name: content for name, content in context.files.items()},
        **packages.enclosed,
        **{bundle.FILES + name: content for name, content in contents.files.items()},
    }
    destination = drafted.destination.path
    with home.scratch() as folder:
        if with_image:
            members[bundle.IMAGE] = _saved(engine, image, folder, destination, progress)
        _write(drafted.destination, members, contents.executable)
    size, sha256 = destination.stat().st_size, sha256_of(destination)
    doubts = [include_hint(missed)] if missed else _doubts(record, drafted)
    return ReproReport(
        bundle=_shown(destination),
        exit_code=result.exit_code,
        stack=lock.stack,
        error=record.result.error,
        size=size,
        sha256=sha256,
        files=tuple(contents.files),
        edited=contents.edited,
        left_out=dict(drafted.left_out),
        packages=tuple(path.name for path in packages.enclosed.values()),
        variables=drafted.call.variables,
        warnings=(*shared, *drafted.hints, *doubts),
        summary=readme.summary(story, _shown(Path(destination.name)), size, sha256),
    )


def _doubts(record: Record, drafted: BundleDraft) -> list[str]:
    """Signs that what was recorded is not the failure that the user meant."""
    result = record.result
    if result.exit_code == 0:
        return ["The command did not fail. A replay will compare its output."]
    if result.exit_code == 127 and (result.error or "").startswith("env:"):
        return [f"The image has no program {record.call.command[0]}."]
    folders = {Path.cwd(), *(Path(name).parent for name in drafted.contents.files)}
    doubts = []
    for path in files.named_in(result.error or "", folders):
        if (name := _shown(path)) not in (*drafted.contents.files, *drafted.left_out):
            doubts.append(
                f"The error names {name}, which is not in the bundle. "
                f"To include it, add --include {shlex.quote(name)}"
            )
    return doubts


def _checked_destination(path: Path, force: bool) -> OutputFile:
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise BadInputError(f"Cannot write {path}: its folder is missing or read-only.")
    bundle_file = OutputFile(path, force, "bundle", is_unedited=_is_unedited_bundle)
    bundle_file.check()
    return bundle_file


def _is_unedited_bundle(path: Path) -> bool:
    with suppress(BadInputError):
        return bool(bundle.read_bundle(path))
    return False


def _saved(engine: Engine, image: Image, folder: Path, beside: Path, progress: Progress) -> Path:
    if image.size > bundle.MAX_IMAGE_SIZE:
        raise BadInputError(f"The image is over the limit of {human_size(bundle.MAX_IMAGE_SIZE)}.")
    home.require_space(folder, image.size, "Saving the image")
    engine.save(image.id, folder / bundle.IMAGE)
    home.require_space(beside.resolve().parent, image.size, "The bundle")
    progress.step(f"Packing the image ({human_size(image.size)})")
    return folder / bundle.IMAGE


def _write(
    destination: OutputFile, members: Mapping[str, bytes | Path], executable: Sequence[str]
) -> None:
    path = destination.path
    top = bundle.top_folder(path)
    whole = {bundle.SUMS: bundle.sums(members), **members}
    runnable = {top + bundle.FILES + name for name in executable}
    with destination.replacing() as partial, partial.open("wb") as file:
        archive.write(file, path.suffix, {top + name: whole[name] for name in whole}, runnable)


def _scrubbed(certificate: Certificate, scrubber: Scrubber) -> Certificate:
    checks = (
        structs.replace(
            check,
            detail=scrubber.output(check.detail),
            output=check.output and scrubber.output(check.output),
        )
        for check in certificate.checks
    )
    return structs.replace(
        certificate,
        checks=tuple(checks),
        warnings=tuple(map(scrubber.output, certificate.warnings)),
        not_tested=tuple(map(scrubber.output, certificate.not_tested)),
    )


def _json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _shown(path: Path) -> str:
    near = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return os.fsencode(near).decode(errors="replace")


Packed = ReproReport  # ALIAS
Draft = BundleDraft  # ALIAS
capture = capture_bundle  # ALIAS
