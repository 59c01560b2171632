"""Carry out ``envbuild certify``: read the project, plan its cells, and run them.

Modules that are needed only to run cells are imported inside the functions that use them, so that
``--dry-run`` starts quickly.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.certification.cell import Cell
from envbuild.certification.plan import shards
from envbuild.certification.plan.build_matrix import CellSettings, Plan, create_plan
from envbuild.compatibility.suggested_command import format_target_flags
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import parse_location
from envbuild.inputs.arguments import IndexArguments, TargetArguments
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.nvidia.host.local_machine import preferred_machines
from envbuild.projects.files.file_selection import check_included_paths
from envbuild.projects.files.reserved_names import PROJECT_FILE, REPORT_FILES
from envbuild.projects.project_file import Project, read_project
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress

if TYPE_CHECKING:
    from envbuild.certification.results import ResultsFolder
    from envbuild.certification.run.build_job import Executor, RunProgress
    from envbuild.certification.run.local_executor import LocalExecutorOptions


@dataclass(frozen=True, kw_only=True)
class CertifyArguments:
    """The arguments of ``certify`` that are needed to plan its cells and select which to run."""

    project_file: Path
    settings: CellSettings
    target: TargetArguments
    indexes: IndexArguments
    include: Sequence[Path]
    cuda_compat: bool
    pull: bool
    cell_patterns: Sequence[str]
    shard: shards.Shard | None
    local_selection: GpuSelection | None
    """The local GPUs that the cells may use, or None if the cells run on other machines."""


@dataclass(frozen=True)
class Certification:
    """One ``certify`` command: all cells of the project, and the cells selected to run."""

    arguments: CertifyArguments
    matrix: Matrix
    indexes: Sources
    whole_plan: Plan
    selected_plan: Plan

    def run_cells(
        self,
        results: "ResultsFolder",
        start_executor: "Callable[[], AbstractContextManager[tuple[Executor, RunProgress]]]",
        *,
        upgrade: bool,
        reuse: bool,
    ) -> list[Cell]:
        """Run the selected cells, write their results and the reports, and return the cells.

        ``start_executor`` connects to the engine or the fleet, and is called only if some cell can
        run. ``upgrade`` creates new locks instead of using cached ones. ``reuse`` allows results
        from earlier runs to be kept.
        """
        from envbuild.certification.reports.formats import render_report
        from envbuild.certification.run.build_job import JobIndexes
        from envbuild.certification.run.run_plan import PlanRunner, PlanRunOptions, record_plan

        results.check_writable()
        cells = list(self.selected_plan.cells)
        if self.selected_plan.groups:
            job_indexes = JobIndexes(**asdict(_with_absolute_locations(self.arguments.indexes)))
            options = PlanRunOptions(
                indexes=job_indexes, upgrade=upgrade, reuse=reuse, pull=self.arguments.pull
            )
            with start_executor() as (executor, progress):
                runner = PlanRunner(executor, results, progress, options, self.matrix)
                cells = runner.run(self.whole_plan, self.selected_plan)
        else:
            record_plan(self.whole_plan, results)
        reports = {name: render_report(kind, cells) for kind, name in REPORT_FILES.items()}
        results.write_reports(reports)
        return cells

    @contextmanager
    def start_local_executor(
        self, engine_name: str | None, options: "LocalExecutorOptions", progress: Progress
    ) -> Iterator["Executor"]:
        """Connect to this machine's engine, and yield an executor that runs cells on it."""
        from envbuild.certification.run.local_executor import LocalExecutor
        from envbuild.engines.discovery import find_engine
        from envbuild.image.lookup import open_image
        from envbuild.pipeline import Session

        image_name = self.arguments.settings.image
        if image_name:
            # Report a missing image once, and not as an error in each cell.
            with open_image(image_name, engine_name, progress, pull=self.arguments.pull):
                pass
        with find_engine(engine_name, self.indexes, progress) as engine:
            yield LocalExecutor(Session(self.matrix, self.indexes, engine, progress), options)

    def list_urls_sent_to_workers(self) -> list[str]:
        """Return the index and requirement URLs that workers will receive. They may hold logins."""
        urls = [parse_location(location) for _, location in self.arguments.indexes.list_flags()]
        request = self.whole_plan.project.request
        for text in (*request.requirements, *request.overrides):
            url = Requirement(text).url
            if url:
                urls.append(url)
        return urls

    def is_all_incompatible(self, finished: Sequence[Cell]) -> bool:
        """Return whether every cell of the whole plan is incompatible with its target.

        ``finished`` holds the results of this run. They count in place of the planned cells,
        because a cell can turn out to be incompatible while its packages are locked.
        """
        latest = {cell.id: cell for cell in (*self.whole_plan.cells, *finished)}
        return all(cell.status == "incompatible" for cell in latest.values())


def plan_certification(
    arguments: CertifyArguments, matrix: Matrix, progress: Progress, *, offline: bool
) -> Certification:
    """Read the project file, plan every cell, and apply ``--cell`` and ``--shard``.

    Pass ``offline`` if the cells will not be run. No index is then contacted, and the paths given
    with ``--include`` need not exist.
    """
    arguments.indexes.refuse_other_hardware()
    project = _read_project_with_arguments(arguments, matrix)
    if not offline:
        check_included_paths(project.request.include)
    indexes = _with_absolute_locations(arguments.indexes).discover_indexes()
    if not offline and not arguments.settings.image:
        from envbuild.certification.plan.index_lookups import check_axes_against_indexes
        from envbuild.pipeline import Session

        session = Session(matrix, indexes, progress=progress)
        check_axes_against_indexes(project, session)
        matrix = session.matrix
    rerun_command = _format_rerun_command(arguments, project, indexes, matrix)

    def plan_for(local_gpus: Sequence[Machine]) -> Plan:
        return create_plan(
            project,
            arguments.settings,
            vendor_allowed=indexes.vendor_allowed,
            command=rerun_command,
            local_gpus=local_gpus,
            matrix=matrix,
        )

    def select_matching(plan: Plan) -> Plan:
        if not arguments.cell_patterns:
            return plan
        return shards.restrict_plan(plan, shards.match_cell_ids(plan, arguments.cell_patterns))

    local_gpus = []
    if arguments.local_selection is not None and not project.machines:
        local_gpus = preferred_machines(arguments.local_selection, matrix=matrix)
    whole = plan_for(local_gpus)
    selected = select_matching(whole)
    if arguments.shard:
        # A shard must have the same cells on every machine, so ignore this machine's GPUs.
        without_gpus = select_matching(plan_for(())) if local_gpus else selected
        shard_ids = shards.select_shard_ids(without_gpus, arguments.shard)
        selected = shards.restrict_plan(selected, shard_ids)
    return Certification(arguments, matrix, indexes, whole, selected)


def _read_project_with_arguments(arguments: CertifyArguments, matrix: Matrix) -> Project:
    """Read the project file, and apply the command line's target and options to it."""
    path = arguments.project_file
    if path != Path(PROJECT_FILE) or path.exists():
        project = read_project(path, matrix)
    elif arguments.settings.image:
        project = Project()
    else:
        raise BadInputError(
            f"There is no {PROJECT_FILE} here.",
            "Name a project file with a [matrix] and [[targets]], or an --image.",
        )
    target = arguments.target
    machines = target.parse_target(matrix, project.machines).machines
    required = project.required
    if target.driver and not (target.gpus or target.host):
        # --driver replaced the driver of the file's targets. Required targets must stay required.
        driver = machines[0].driver
        required = frozenset(structs.replace(machine, driver=driver) for machine in required)
    include = Request.parse(include=[*project.request.include, *arguments.include]).include
    request = structs.replace(project.request, cuda_compat=arguments.cuda_compat, include=include)
    return replace(project, request=request, machines=machines, required=required)


def _with_absolute_locations(indexes: IndexArguments) -> IndexArguments:
    """Turn local index paths into ``file://`` URLs, which work from any working directory."""
    return replace(
        indexes,
        index_url=indexes.index_url and parse_location(indexes.index_url),
        extra_index_urls=tuple(map(parse_location, indexes.extra_index_urls)),
        find_links=tuple(map(parse_location, indexes.find_links)),
        torch_index=indexes.torch_index and parse_location(indexes.torch_index),
    )


def _format_rerun_command(
    arguments: CertifyArguments, project: Project, indexes: Sources, matrix: Matrix
) -> list[str]:
    """Return a ``certify`` command that plans the same cells, as a list of arguments.

    Credentials are removed from the URLs in the command.
    """
    settings = arguments.settings
    words = ["envbuild", "certify"]
    if project.path != Path(PROJECT_FILE):
        words.append(str(project.path))
    if arguments.target.gpus or arguments.target.host:
        target = Target.from_machines(project.machines, "given")
        words += shlex.split(format_target_flags(target, matrix))
    elif arguments.target.driver:
        words += ["--driver", arguments.target.driver]
    if settings.workloads == "full":
        words += ["--workloads", "full"]

    options: list[tuple[str, object]] = [
        ("--image", settings.image),
        ("--pull", arguments.pull),
        ("--python-path", settings.python_path),
        ("--ignore-lock", settings.ignore_lock),
        ("--require", settings.require),
        ("--cuda-compat", arguments.cuda_compat),
        *(("--include", path) for path in arguments.include),
        ("--mirrors-only", arguments.indexes.mirrors_only),
    ]
    for flag, value in options:
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, str(value)]
    for flag, location in arguments.indexes.list_flags():
        # A URL's query may hold a token.
        words += [flag, indexes.redact(location).partition("?")[0]]
    # The command is stored as JSON, and a path need not be valid UTF-8.
    return [word.encode(errors="replace").decode() for word in words]
