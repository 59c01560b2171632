"""``envbuild lock``: write or check a project's ``envbuild.lock``."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from envbuild.cli.options.common import EngineOption, JsonOption
from envbuild.cli.options.request_options import RequestOptions
from envbuild.cli.output.printing import (
    print_copyable_field,
    print_field,
    print_field_lines,
    print_json,
    print_warnings,
)
from envbuild.util.errors import BadInputError

if TYPE_CHECKING:
    from envbuild.inputs.lock_project import LockReport


@dataclass(frozen=True)
class UpdateOptions:
    """The options of ``lock`` that say how far the lock may change."""

    check: Annotated[
        bool,
        Option(
            "--check",
            help="Write nothing, and exit with code 1 if the lock is missing or no longer matches "
            "the project. This works offline.",
        ),
    ] = False
    upgrade: Annotated[
        bool, Option("--upgrade", help="Choose every version again, as if there were no lock.")
    ] = False
    upgrade_package: Annotated[
        list[str] | None,
        Option(
            "--upgrade-package",
            metavar="NAME",
            help="Move this package to its newest version, and others only if it requires that. "
            "Repeatable.",
        ),
    ] = None


def lock_command(
    context: Context,
    request: RequestOptions,
    options: UpdateOptions,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> int:
    """Write envbuild.lock, which pins every package of the project's image. Commit this file.

    It takes the same requirements and target as `envbuild make`, and builds no image. If there
    already is a lock, its target is kept, and so is every version that still fits the project.
    With a build matrix, it also writes a lock for each image of `envbuild certify`, in
    envbuild.locks.
    """
    from envbuild.certification.locks.lock_build_matrix import MatrixLocks, has_image_locks
    from envbuild.cli.output.matrix_locks import show_matrix_locks
    from envbuild.cli.output.progress_line import PlainProgress, progress_display
    from envbuild.cli.output.refusals import report_lock_refusal
    from envbuild.compatibility.resolver import IncompatibleError
    from envbuild.engines.discovery import find_engine
    from envbuild.inputs.build_inputs import read_build_inputs
    from envbuild.inputs.lock_file import LockFile
    from envbuild.inputs.lock_project import (
        check_project_lock,
        choose_lock_target,
        write_project_lock,
    )
    from envbuild.locking.solvers.interface import ConflictError
    from envbuild.matrix.tables import load_matrix
    from envbuild.pipeline import Session

    if options.check and (options.upgrade or options.upgrade_package):
        raise BadInputError("--check writes nothing, so it cannot upgrade.", "Leave one out.")
    arguments = replace(
        request.to_arguments(),
        upgrade=options.upgrade,
        upgrade_packages=tuple(options.upgrade_package or ()),
    )
    inputs = read_build_inputs(arguments, load_matrix(), PlainProgress())
    if inputs.arguments.lock:
        raise BadInputError(
            f"There is no project here to compare {inputs.lock_path} with.",
            "Name what you need, like `envbuild lock torch`.",
        )
    session = Session(inputs.matrix, inputs.indexes)
    if has_image_locks(inputs):
        with progress_display() as session.progress, ExitStack() as engines:
            if inputs.request.base and not options.check:
                found = find_engine(engine, session.indexes, session.progress)
                session.engine = engines.enter_context(found)
            locks = MatrixLocks(session, inputs)
            matrix_report = locks.check() if options.check else locks.write()
        show_matrix_locks(matrix_report, as_json)
        return 0
    file = LockFile.read(inputs.lock_path, inputs.lock_path.parent)
    if options.check:
        _show_report(check_project_lock(session, inputs, file), as_json, is_new=False)
        return 0

    inputs = replace(inputs, target=choose_lock_target(session, inputs, file))
    try:
        with progress_display() as progress, ExitStack() as engines:
            session.progress = progress
            if not file.stored:
                session.check_compatible(inputs.request, inputs.target)
            if inputs.request.base:
                # Only a container can tell which wheels the base image's glibc allows.
                found = find_engine(engine, session.indexes, progress)
                session.engine = engines.enter_context(found)
            report = write_project_lock(session, inputs, file, inputs.target)
    except (IncompatibleError, ConflictError) as error:
        return report_lock_refusal(error, replace(inputs, matrix=session.matrix), context, as_json)
    _show_report(report, as_json, is_new=file.stored is None)
    return 0


def _show_report(report: "LockReport", as_json: bool, *, is_new: bool) -> None:
    from msgspec import structs

    from envbuild.cli.output.summaries import describe_target

    if as_json:
        print_json(structs.replace(report, lock=os.path.abspath(report.lock)))
        return
    print_field("Stack", str(report.stack))
    print_field("Target", describe_target(report.target))
    if not is_new:
        print_field_lines("Changes", map(str, report.changes))
    print_warnings(report.warnings)
    print_copyable_field("Wrote" if report.written else "Up to date", report.lock)
