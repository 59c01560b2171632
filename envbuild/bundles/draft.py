"""The first half of ``envbuild repro``: collect and redact the command, files and variables.

This needs no container engine, so a mistake is reported before anything is built.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from envbuild.bundles import redaction
from envbuild.bundles.bundle import read_bundle
from envbuild.bundles.file_choice import FileChoice, format_local_path
from envbuild.bundles.file_contents import RedactedFiles, read_redacted_files
from envbuild.bundles.record import RecordedCommand
from envbuild.bundles.redaction import Redactor
from envbuild.bundles.sandbox import SandboxPermissions
from envbuild.bundles.variables import select_stack_variables
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import Matrix
from envbuild.projects.files.file_selection import Omission
from envbuild.util.errors import BadInputError
from envbuild.util.output_files import OutputFile
from envbuild.util.secret_files import is_secret_name


@dataclass(frozen=True)
class ReproOptions:
    """The options of ``envbuild repro``: the command to run, its files, and the bundle to write."""

    destination: Path
    command: Sequence[str]
    include: Sequence[Path]
    """The files and folders that the command needs."""
    permissions: SandboxPermissions
    time_limit: float
    with_image: bool = False
    """Put the image itself into the bundle."""
    force: bool = False
    """Overwrite the destination even if it is not an earlier bundle."""


@dataclass(frozen=True)
class BundleDraft:
    """Everything from this machine that goes into a bundle, already redacted."""

    destination: OutputFile
    with_image: bool
    call: RecordedCommand
    contents: RedactedFiles
    left_out: Mapping[str, str]
    """The files that were not put into the bundle, each with the reason."""
    omitted: Mapping[Path, Omission]
    """The files that an ignore rule, such as .gitignore, left out. ``--include`` can add them."""
    permissions: SandboxPermissions
    """The GPUs, network access, mounts and variables that the command may use.

    ``permissions.variables`` holds only the secret variables, which are not stored in the bundle.
    All other variables are in ``call``.
    """
    redactor: Redactor
    warnings: tuple[str, ...]


def draft_bundle(options: ReproOptions, indexes: Sources, matrix: Matrix) -> BundleDraft:
    """Choose, read and redact a bundle's contents. Raise ``BadInputError`` for unusable input."""
    destination = _check_destination(options.destination, options.force)
    permissions = options.permissions
    choice = FileChoice(options.command, options.include, options.destination)
    redactor = Redactor(_collect_secrets(choice, permissions, indexes))
    contents = read_redacted_files(choice.paths, redactor)

    variables = select_stack_variables(os.environ, matrix)
    secret_variables = {}
    for name, value in permissions.variables.items():
        if is_secret_name(name) or redactor.hide_secrets(value) != value:
            secret_variables[name] = value
            variables.pop(name, None)
        else:
            # The value may be a list of paths, as in PYTHONPATH.
            variables[name] = ":".join(map(choice.translate_paths, value.split(":")))
    call = RecordedCommand(
        command=tuple(redactor.redact_command(choice.command)),
        variables={name: redactor.redact_variable(value) for name, value in variables.items()},
        time_limit=options.time_limit,
        network=permissions.network,
        mounted=tuple(map(redactor.redact_output, permissions.mount_points)),
        withheld=tuple(secret_variables),
    )
    try:
        # msgspec checks a record's limits only when it decodes one, as the recipient will.
        msgspec.json.decode(msgspec.json.encode(call), type=RecordedCommand)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise BadInputError(f"The command cannot be stored in a bundle: {error}.") from error

    warnings = [
        f"The command names {path}, which is not in the bundle. If it reads that, --include it."
        for path in choice.not_included
    ]
    left_out = sorted((choice.left_out | contents.left_out).items())
    return BundleDraft(
        destination=destination,
        with_image=options.with_image,
        call=call,
        contents=contents,
        left_out={format_local_path(path): reason for path, reason in left_out},
        omitted=choice.omitted,
        permissions=replace(permissions, variables=secret_variables),
        redactor=redactor,
        warnings=tuple(warnings),
    )


def _collect_secrets(
    choice: FileChoice, permissions: SandboxPermissions, indexes: Sources
) -> list[str]:
    """Return the secrets in the environment, in ``-e`` options, index URLs and ``.env`` files."""
    # python-dotenv also searches the parent folders.
    folders = {Path.cwd(), *Path.cwd().parents}
    folders.update(path.parent for path in choice.paths.values())
    possible_dotenvs = list(choice.left_out)
    for folder in folders:
        possible_dotenvs += folder.glob(".env*")
    return [
        *redaction.find_secrets_in_variables(os.environ),
        *redaction.find_secrets_in_variables(permissions.variables),
        *redaction.find_url_passwords(" ".join(indexes.all_urls)),
        *redaction.find_secrets_in_dotenv_files(possible_dotenvs),
    ]


def _check_destination(path: Path, force: bool) -> OutputFile:
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise BadInputError(f"Cannot write {path}: its folder is missing or read-only.")
    destination = OutputFile(path, force, "bundle", is_unedited=_is_unedited_bundle)
    destination.check()
    return destination


def _is_unedited_bundle(path: Path) -> bool:
    try:
        read_bundle(path)
    except BadInputError:
        return False
    return True
