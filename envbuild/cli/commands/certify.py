"""``envbuild certify``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options import shared, workers
from envbuild.cli.options.overwrite import Force

_WHICH = "Which cells"

File = Annotated[
    Path,
    Argument(
        metavar="[FILE]", help="The project file. Default: ./envbuild.toml.", show_default=False
    ),
]
Folder = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="For the results. A rerun resumes from it.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Only list the cells. Offline.")]
GithubMatrix = Annotated[
    bool, Option("--github-matrix", help="Only print the cells as a GitHub Actions matrix.")
]
Shard = Annotated[
    str | None,
    Option("--shard", metavar="I/N", help="Part I of N, from 1.", rich_help_panel=_WHICH),
]
Cells = Annotated[
    list[str] | None,
    Option("--cell", metavar="ID", help="An id, or a pattern. Repeatable.", rich_help_panel=_WHICH),
]
Image = Annotated[
    str | None,
    Option(
        "--image", metavar="IMAGE", help="This one image on every target.", rich_help_panel=_WHICH
    ),
]
Pull = Annotated[bool, Option("--pull", help="Pull --image if it is not there.")]
PythonPath = Annotated[
    str | None, Option("--python-path", metavar="PATH", help="Which Python in --image.")
]
NoCache = Annotated[bool, Option("--no-cache", help="Reuse no earlier result or certificate.")]
Scheduler = Annotated[
    str | None,
    Option(
        "--scheduler", metavar="ADDRESS", help="Run on its workers.", rich_help_panel=workers.FLEET
    ),
]
MinWorkers = Annotated[
    int,
    Option(
        "--min-workers", metavar="N", min=1, help="Wait for so many.", rich_help_panel=workers.FLEET
    ),
]


def certify(
    file: File = Path("envbuild.toml"),
    folder: Folder = Path("envbuild-results"),
    force: Force = False,
    dry_run: DryRun = False,
    github_matrix: GithubMatrix = False,
    shard: Shard = None,
    cell: Cells = None,
    image: Image = None,
    pull: Pull = False,
    python_path: PythonPath = None,
    ignore_lock: shared.IgnoreLock = False,
    gpu: shared.Gpus = None,
    driver: shared.Driver = None,
    host: shared.Host = None,
    cuda_compat: shared.CudaCompat = False,
    require: shared.Require = None,
    workloads: shared.Workloads = shared.WorkloadSet.quick,
    include: shared.Include = None,
    upgrade: shared.Upgrade = False,
    no_cache: NoCache = False,
    jobs: workers.Jobs = 1,
    min_free: workers.MinFree = workers.DEFAULT_MIN_FREE,
    gpus: shared.UseGpus = None,
    engine: shared.Engine = None,
    scheduler: Scheduler = None,
    min_workers: MinWorkers = 1,
    patience: workers.Patience = 30,
    tls_ca_file: workers.TlsCaFile = None,
    tls_cert: workers.TlsCert = None,
    tls_key: workers.TlsKey = None,
    index_url: shared.IndexUrl = None,
    extra_index_url: shared.ExtraIndexUrls = None,
    find_links: shared.FindLinks = None,
    torch_index: shared.TorchIndex = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Certify every cell of a project's matrix, here or on a fleet."""
    flags = dict(locals())
    from envbuild.cli.certifying import Certifying

    return Certifying(flags).finish()
