"""``envbuild certify``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envbuild.cli import machine, options
from envbuild.cli.overwrite import Force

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
        "--scheduler", metavar="ADDRESS", help="Run on its workers.", rich_help_panel=machine.FLEET
    ),
]
MinWorkers = Annotated[
    int,
    Option(
        "--min-workers", metavar="N", min=1, help="Wait for so many.", rich_help_panel=machine.FLEET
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
    ignore_lock: options.IgnoreLock = False,
    gpu: options.Gpus = None,
    driver: options.Driver = None,
    host: options.Host = None,
    cuda_compat: options.CudaCompat = False,
    require: options.Require = None,
    workloads: options.Workloads = options.WorkloadSet.quick,
    include: options.Include = None,
    upgrade: options.Upgrade = False,
    no_cache: NoCache = False,
    jobs: machine.Jobs = 1,
    min_free: machine.MinFree = machine.DEFAULT_MIN_FREE,
    gpus: options.UseGpus = None,
    engine: options.Engine = None,
    scheduler: Scheduler = None,
    min_workers: MinWorkers = 1,
    patience: machine.Patience = 30,
    tls_ca_file: machine.TlsCaFile = None,
    tls_cert: machine.TlsCert = None,
    tls_key: machine.TlsKey = None,
    index_url: options.IndexUrl = None,
    extra_index_url: options.ExtraIndexUrls = None,
    find_links: options.FindLinks = None,
    torch_index: options.TorchIndex = None,
    mirrors_only: options.MirrorsOnly = False,
    as_json: options.Json = False,
) -> int:
    """Certify every cell of a project's matrix, here or on a fleet."""
    flags = dict(locals())
    from envbuild.cli.certifying import Certifying

    return Certifying(flags).finish()
