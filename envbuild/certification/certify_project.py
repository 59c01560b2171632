"""The steps of ``envbuild certify``: read the project, plan its cells, and run them.

What only running needs is imported there, so that ``--dry-run`` starts quickly.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.certification.cell import Cell
from envbuild.certification.plan import shards
from envbuild.certification.plan.build_matrix import CellSettings, Plan, make_plan
from envbuild.indexes.urls import parse_location
from envbuild.inputs.arguments import IndexArguments, TargetArguments
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request
from envbuild.model.target import Machine
from envbuild.projects.files.reserved_names import PROJECT_FILE, REPORT_FILES
from envbuild.projects.project_file import Project, read_project
from envbuild.util.errors import BadInputError

if TYPE_CHECKING:
    from envbuild.certification.results import ResultsFolder
    from envbuild.certification.run.build_job import Executor, RunProgress


def read_project_to_certify(
    path: Path,
    target: TargetArguments,
    matrix: Matrix,
    *,
    include: Sequence[Path],
    cuda_compat: bool,
    has_image: bool,
) -> Project:
    """Read the project file, and apply the command line's target and options to it.

    With ``has_image``, a finished image is certified, which is possible without a project file.
    """
    if path != Path(PROJECT_FILE) or path.exists():
        project = read_project(path, matrix)
    elif has_image:
        project = Project()
    else:
        raise BadInputError(
            f"There is no {PROJECT_FILE} here.",
            "Name a project file with a [matrix] and [[targets]], or an --image.",
        )
    machines = target.parse_target(matrix, project.machines).machines
    required = project.required
    if target.driver and not (target.gpus or target.host):
        # The file's targets got another driver. Those that were required stay required.
        driver = machines[0].driver
        required = frozenset(structs.replace(machine, driver=driver) for machine in required)
    included = Request.parse(include=[*project.request.include, *include]).include
    request = structs.replace(project.request, cuda_compat=cuda_compat, include=included)
    return replace(project, request=request, machines=machines, required=required)


def with_absolute_locations(indexes: IndexArguments) -> IndexArguments:
    """Return the indexes with each path as a URL, which means the same in a job's process."""
    return replace(
        indexes,
        index_url=indexes.index_url and parse_location(indexes.index_url),
        extra_index_urls=tuple(map(parse_location, indexes.extra_index_urls)),
        find_links=tuple(map(parse_location, indexes.find_links)),
        torch_index=indexes.torch_index and parse_location(indexes.torch_index),
    )


@dataclass(frozen=True)
class Certification:
    """A project's whole plan, and the part of it that this command runs."""

    project: Project
    settings: CellSettings
    indexes: IndexArguments
    matrix: Matrix
    whole_plan: Plan
    selected_plan: Plan

    @classmethod
    def plan(
        cls,
        project: Project,
        settings: CellSettings,
        indexes: IndexArguments,
        matrix: Matrix,
        *,
        rerun_command: Sequence[str],
        local_gpus: Sequence[Machine],
        cell_patterns: Sequence[str],
        shard: shards.Shard | None,
    ) -> "Certification":
        """Plan every cell of a project, and select those that match the patterns and the shard."""

        def plan_for(gpus: Sequence[Machine]) -> Plan:
            return make_plan(
                project, settings, vendor=indexes.vendor_allowed, command=rerun_command, here=gpus
            )

        def select_matching(plan: Plan) -> Plan:
            if not cell_patterns:
                return plan
            return shards.restrict_plan(plan, shards.match_cell_ids(plan, cell_patterns))

        whole = plan_for(local_gpus)
        selected = select_matching(whole)
        if shard:
            # A shard must have the same cells on every machine, whatever GPUs that has.
            without_gpus = select_matching(plan_for(())) if local_gpus else selected
            selected = shards.restrict_plan(selected, shards.select_shard_ids(without_gpus, shard))
        return cls(project, settings, indexes, matrix, whole, selected)

    def run_cells(
        self,
        results: "ResultsFolder",
        start_executor: "Callable[[], AbstractContextManager[tuple[Executor, RunProgress]]]",
        *,
        upgrade: bool,
        reuse: bool,
        pull: bool,
    ) -> list[Cell]:
        """Run the selected cells, write their results and the reports, and return the cells.

        ``start_executor`` is called only if some cell can run.
        """
        from envbuild.certification.reports.formats import render_report
        from envbuild.certification.run.build_job import JobIndexes
        from envbuild.certification.run.run_plan import Run, record_plan

        results.check()
        cells = list(self.selected_plan.cells)
        if self.selected_plan.groups:
            job_indexes = JobIndexes(**vars(self.indexes))
            with start_executor() as (executor, progress):
                run = Run(
                    self.project,
                    self.settings,
                    job_indexes,
                    executor,
                    results,
                    progress,
                    upgrade=upgrade,
                    reuse=reuse,
                    pull=pull,
                )
                cells = run.carry_out(self.whole_plan, self.selected_plan)
        else:
            record_plan(self.whole_plan, self.project, results)
        reports = {name: render_report(kind, cells) for kind, name in REPORT_FILES.items()}
        results.keep_reports(reports)
        return cells

    def list_urls_sent_to_workers(self) -> list[str]:
        """Return the URLs of the indexes and requirements, which may hold credentials."""
        urls = [location for _, location in self.indexes.list_flags()]
        for text in (*self.project.request.requirements, *self.project.request.overrides):
            url = Requirement(text).url
            if url:
                urls.append(url)
        return urls

    def is_all_incompatible(self, finished: Sequence[Cell]) -> bool:
        """Return whether no cell of the whole plan can run, given the results so far."""
        latest = {cell.id: cell for cell in (*self.whole_plan.cells, *finished)}
        return all(cell.status == "incompatible" for cell in latest.values())
