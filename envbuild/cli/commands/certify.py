"""``envbuild certify``: build and verify every cell of a project's build matrix."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from envbuild.cli.options.certify import PlanOptions, ResultOptions, RunOptions
from envbuild.cli.options.common import JsonOption
from envbuild.cli.options.indexes import IndexOptions
from envbuild.cli.output.printing import print_copyable_field, print_field, print_json

if TYPE_CHECKING:
    from envbuild.certification.cell import Cell
    from envbuild.certification.certify_project import Certification
    from envbuild.indexes.settings import Sources
    from envbuild.inputs.arguments import IndexArguments
    from envbuild.matrix.tables import Matrix
    from envbuild.projects.project_file import Project


def certify_command(
    *,
    file: Annotated[
        Path,
        Argument(
            metavar="[FILE]",
            help="Project file with the build matrix and the targets, or a folder that has one. "
            "Default: ./envbuild.toml.",
            show_default=False,
        ),
    ] = Path("envbuild.toml"),
    output: ResultOptions,
    plan: PlanOptions,
    run: RunOptions,
    indexes: IndexOptions,
    as_json: JsonOption = False,
) -> int:
    """Build and verify every combination of versions that a project lists, on every target.

    One combination on one target GPU and driver is called a cell. The cells run on this machine,
    or on a fleet of Dask workers. The results and an HTML report are written to a folder. The exit
    code is 1 if a cell fails.
    """
    from envbuild.cli.output.cell_listing import format_github_matrix
    from envbuild.cli.output.progress_line import PlainProgress

    certification = _plan_certification(file, output, plan, run, indexes.to_arguments())
    for warning in (*certification.whole_plan.notes, *run.describe_ignored_options()):
        PlainProgress().note(f"warning: {warning}")

    if output.plans_only:
        cells = list(certification.selected_plan.cells)
    else:
        from envbuild.certification.results import ResultsFolder

        cells = certification.run_cells(
            ResultsFolder(output.folder, force=output.force),
            partial(run.start_executor, certification, pull=plan.pull),
            upgrade=run.upgrade,
            reuse=not run.no_cache,
            pull=plan.pull,
        )

    if output.github_matrix:
        print(format_github_matrix(cells))
    elif as_json:
        print_json({"cells": cells})
    else:
        _show_cells_and_totals(cells, certification, output)

    if certification.is_all_incompatible(cells):
        print("No cell of the plan can run.", file=sys.stderr)
        return 1
    if output.github_matrix:
        # An incompatible cell that is required gets a job of its own, and that job fails.
        return 0
    return 1 if any(cell.fails_the_run for cell in cells) else 0


def _plan_certification(
    file: Path, output: ResultOptions, plan: PlanOptions, run: RunOptions, indexes: "IndexArguments"
) -> "Certification":
    """Check every option, read the project file, and plan its cells."""
    from envbuild.certification.certify_project import (
        Certification,
        read_project_to_certify,
        with_absolute_locations,
    )
    from envbuild.certification.plan.build_matrix import parse_axes
    from envbuild.certification.plan.shards import Shard
    from envbuild.cli.output.progress_line import PlainProgress
    from envbuild.matrix.tables import load_matrix
    from envbuild.nvidia.host.gpu_selection import Selection
    from envbuild.nvidia.host.local_machine import preferred_machines
    from envbuild.projects.documents import prefix_errors
    from envbuild.projects.files.file_selection import check_included_paths

    # Only a run uses the size, but --dry-run reports a mistake in it too.
    run.machine.parse_min_free()
    shard = None if plan.shard is None else Shard.parse(plan.shard)
    selection = Selection.parse(run.machine.gpus)
    settings = plan.to_cell_settings()
    indexes.refuse_other_hardware()

    matrix = load_matrix()
    project = read_project_to_certify(
        file,
        plan.target.to_arguments(),
        matrix,
        include=plan.include or (),
        cuda_compat=plan.cuda_compat,
        has_image=bool(settings.image),
    )
    if not output.plans_only:
        check_included_paths(project.request.include)
    absolute_indexes = with_absolute_locations(indexes)
    discovered = absolute_indexes.discover_indexes()
    if not output.plans_only and not settings.image:
        from envbuild.certification.plan.index_lookups import look_up

        with prefix_errors(project.path):
            look_up(parse_axes(project), project.request, discovered, PlainProgress())

    local_gpus = []
    if not (project.machines or run.scheduler or output.github_matrix):
        local_gpus = preferred_machines(selection)
    return Certification.plan(
        project,
        settings,
        absolute_indexes,
        matrix,
        rerun_command=_format_rerun_command(project, plan, indexes, discovered, matrix),
        local_gpus=local_gpus,
        cell_patterns=plan.cell or (),
        shard=shard,
    )


def _format_rerun_command(
    project: "Project",
    plan: PlanOptions,
    indexes: "IndexArguments",
    discovered: "Sources",
    matrix: "Matrix",
) -> list[str]:
    """Return the words of a command that plans the same cells again, without any credentials."""
    from envbuild.compatibility.suggested_command import format_target_flags
    from envbuild.model.target import Target
    from envbuild.projects.files.reserved_names import PROJECT_FILE

    words = ["envbuild", "certify"]
    if project.path != Path(PROJECT_FILE):
        words.append(str(project.path))
    if plan.target.gpu or plan.target.host:
        target = Target.from_machines(project.machines, "given")
        words += shlex.split(format_target_flags(target, matrix))
    elif plan.target.driver:
        words += ["--driver", plan.target.driver]
    if plan.levels.workloads == "full":
        words += ["--workloads", "full"]

    options: list[tuple[str, object]] = [
        ("--image", plan.image),
        ("--pull", plan.pull),
        ("--python-path", plan.python_path),
        ("--ignore-lock", plan.ignore_lock),
        ("--require", plan.levels.require),
        ("--cuda-compat", plan.cuda_compat),
        *(("--include", path) for path in plan.include or ()),
        ("--mirrors-only", indexes.mirrors_only),
    ]
    for flag, value in options:
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, str(value)]
    for flag, location in indexes.list_flags():
        # A URL's query may hold a token.
        words += [flag, discovered.redact(location).partition("?")[0]]
    # The command is stored as JSON, and a path need not be valid UTF-8.
    return [word.encode(errors="replace").decode() for word in words]


def _show_cells_and_totals(
    cells: list["Cell"], certification: "Certification", output: ResultOptions
) -> None:
    from envbuild.cli.output.cell_listing import show_cells

    show_cells(cells)
    print()
    if output.plans_only:
        incompatible = sum(cell.status == "incompatible" for cell in cells)
        images = 0 if certification.settings.image else len(certification.selected_plan.groups)
        print_field("Plan", f"cells: {len(cells)}, incompatible: {incompatible}, images: {images}")
        return

    from envbuild.certification.reports.summary import format_tally
    from envbuild.projects.files.reserved_names import REPORT_FILES

    print_field("Result", format_tally(cells))
    print_copyable_field("Report", str(output.folder / REPORT_FILES["html"]))
