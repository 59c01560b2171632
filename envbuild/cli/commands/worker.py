"""``envbuild worker``."""

from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options import shared, workers


def worker(
    address: Annotated[
        str, Argument(metavar="ADDRESS", help="As `dask scheduler` prints it.", show_default=False)
    ],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="In results. Default: host and process id."),
    ] = None,
    jobs: workers.Jobs = 1,
    min_free: workers.MinFree = workers.DEFAULT_MIN_FREE,
    gpus: shared.UseGpus = None,
    patience: workers.Patience = 30,
    tls_ca_file: workers.TlsCaFile = None,
    tls_cert: workers.TlsCert = None,
    tls_key: workers.TlsKey = None,
    engine: shared.Engine = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Join a Dask scheduler, and run the cells that certify sends."""
    import os

    from envbuild.certification.fleet.protocol import Tls, link_to
    from envbuild.certification.run.local_executor import Node
    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import Lines
    from envbuild.engines.discovery import find_engine
    from envbuild.indexes.settings import Sources

    progress, reserve = Lines(), workers.parse_size(min_free)
    link = link_to(address, Tls(tls_ca_file, tls_cert, tls_key), progress)
    from envbuild.certification.fleet.dask_worker import serve

    if mirrors_only:
        # For each order's process, whatever the order says.
        os.environ["ENVBUILD_MIRRORS_ONLY"] = "1"
    sources = Sources.discover()
    with find_engine(engine, sources, progress) as found:
        node = Node(found, sources, progress, jobs=jobs, gpus=gpus, min_free=reserve)
        serve(link, node, name, patience, progress)
    progress.note("The scheduler has ended.")
    if as_json:
        printing.print_json({"scheduler": link.address, "gpus": node.gpus()})
    return 0
