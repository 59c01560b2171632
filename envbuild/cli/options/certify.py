"""The option groups of ``envbuild certify``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.cli.options.cache import CacheOptions
from envbuild.cli.options.common import EngineOption, ForceOption
from envbuild.cli.options.fleet import FLEET_PANEL, ConnectionOptions, MachineOptions
from envbuild.cli.options.request_options import IncludeOption, UpgradeOption
from envbuild.cli.options.target_options import TARGET_PANEL, CudaCompatOption, TargetOptions
from envbuild.cli.options.verification import IgnoreLockOption, LevelOptions
from envbuild.util.errors import BadInputError

if TYPE_CHECKING:
    from envbuild.certification.certify_project import Certification
    from envbuild.certification.plan.build_matrix import CellSettings
    from envbuild.certification.run.build_job import Executor, RunProgress

_CELLS_PANEL = "Cells to run"


@dataclass(frozen=True)
class ResultOptions:
    """The options that say where ``certify`` writes results, or make it only list the cells."""

    folder: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Folder for the results and reports. A later run with the same folder skips the "
            "cells that passed and have not changed.",
        ),
    ] = Path("envbuild-results")
    force: ForceOption = False
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="List the cells without building anything. This works offline."),
    ] = False
    github_matrix: Annotated[
        bool,
        Option(
            "--github-matrix",
            help="Print the cells as a GitHub Actions job matrix, without building anything. "
            "With --shard, print an equal part of the jobs.",
        ),
    ] = False

    @property
    def plans_only(self) -> bool:
        """Whether the cells are printed and not run."""
        return self.dry_run or self.github_matrix


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options that choose which cells to run, and what a cell needs in order to pass."""

    shard: Annotated[
        str | None,
        Option(
            "--shard",
            metavar="I/N",
            help="Split the cells into N parts and run only part I, counting from 1. Use this to "
            "spread a run over N CI jobs.",
            rich_help_panel=_CELLS_PANEL,
        ),
    ] = None
    cell: Annotated[
        list[str] | None,
        Option(
            "--cell",
            metavar="ID",
            help="Run only the cell with this id, or those that match a pattern like '*-t4'. "
            "--dry-run lists the ids. Repeatable.",
            rich_help_panel=_CELLS_PANEL,
        ),
    ] = None
    image: Annotated[
        str | None,
        Option(
            "--image",
            metavar="IMAGE",
            help="Verify this existing image on every target, instead of building an image for "
            "each combination of versions in the project file.",
            rich_help_panel=_CELLS_PANEL,
        ),
    ] = None
    pull: Annotated[
        bool,
        Option("--pull", help="Pull the image that --image names, if the engine does not have it."),
    ] = False
    python_path: Annotated[
        str | None,
        Option(
            "--python-path",
            metavar="PATH",
            help="Path of the Python interpreter to verify, inside the image that --image names. "
            "Default: found automatically.",
        ),
    ] = None
    ignore_lock: IgnoreLockOption = False
    target: TargetOptions
    platform: Annotated[
        str | None,
        Option(
            "--platform",
            metavar="PLATFORM",
            help="Run only the cells for this platform: linux/amd64 or linux/arm64. If no target "
            "has that platform, build every target for it instead.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None
    cuda_compat: CudaCompatOption = False
    levels: LevelOptions
    include: IncludeOption = None

    def to_cell_settings(self) -> "CellSettings":
        """Check the options, and return the settings that apply to every cell."""
        from envbuild.certification.plan.build_matrix import CellSettings
        from envbuild.model.image_names import check_image_name

        if self.image is not None:
            check_image_name(self.image)
        elif self.python_path or self.ignore_lock or self.pull:
            raise BadInputError("--pull, --python-path and --ignore-lock go with --image.")
        return CellSettings(
            self.levels.required_level,
            self.levels.workloads.value,
            self.image,
            self.python_path,
            self.ignore_lock,
        )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where and how the cells run: on this machine, or on the workers of a Dask scheduler."""

    upgrade: UpgradeOption = False
    locked: Annotated[
        bool,
        Option(
            "--locked",
            help="Exit with code 1 if a cell's lock is missing from the project, or cannot be used "
            "as it is. `envbuild lock` writes the locks. Use this in CI.",
        ),
    ] = False
    no_cache: Annotated[
        bool,
        Option(
            "--no-cache",
            help="Run every cell again, without reusing earlier results or certificates. Cached "
            "image layers are still used.",
        ),
    ] = False
    cache: CacheOptions
    machine: MachineOptions
    engine: EngineOption = None
    scheduler: Annotated[
        str | None,
        Option(
            "--scheduler",
            metavar="ADDRESS",
            help="Address of a Dask scheduler, like tcp://10.0.0.5:8786. The cells then run on its "
            "workers (see `envbuild worker`), and not on this machine.",
            rich_help_panel=FLEET_PANEL,
        ),
    ] = None
    min_workers: Annotated[
        int,
        Option(
            "--min-workers",
            metavar="N",
            min=1,
            help="Number of workers that must have joined the scheduler before the run starts.",
            rich_help_panel=FLEET_PANEL,
        ),
    ] = 1
    connection: ConnectionOptions

    def describe_ignored_options(self) -> list[str]:
        """Return a warning for each option that is given and has no effect."""
        values: dict[str, object]
        if self.scheduler is None:
            reason = "does nothing without --scheduler"
            values = {
                "--tls-ca-file": self.connection.tls_ca_file,
                "--tls-cert": self.connection.tls_cert,
                "--tls-key": self.connection.tls_key,
            }
        else:
            reason = "does nothing here: give it to each worker"
            values = {
                "--jobs": self.machine.jobs > 1,
                "--gpus": self.machine.gpus,
                "--engine": self.engine,
            }
        return [f"{flag} {reason}." for flag, value in values.items() if value]

    @contextmanager
    def start_executor(
        self, certification: "Certification"
    ) -> Iterator[tuple["Executor", "RunProgress"]]:
        """Yield an executor for the cells, and the display that shows their progress.

        The executor uses the Dask workers if ``--scheduler`` is given, or else this machine's
        engine.
        """
        from envbuild.certification.fleet.protocol import parse_scheduler_link
        from envbuild.cli.output.progress_table import run_progress_display

        with run_progress_display(len(certification.selected_plan.cells)) as progress:
            if self.scheduler is None:
                options = self.machine.to_executor_options()
                with certification.start_local_executor(self.engine, options, progress) as executor:
                    yield executor, progress
                return

            urls = certification.list_urls_sent_to_workers()
            link = parse_scheduler_link(self.scheduler, self.connection.tls_files, progress, urls)
            # Imported only now because it needs Dask. If Dask is missing, parse_scheduler_link has
            # already raised an error that says how to install it.
            from envbuild.certification.fleet.client import connect_to_fleet

            with connect_to_fleet(
                link, self.min_workers, self.connection.patience, progress, certification.matrix
            ) as fleet:
                yield fleet, progress
