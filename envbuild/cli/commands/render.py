"""``envbuild render``."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from envbuild.cli.options import shared
from envbuild.cli.options.overwrite import Force


@shared.takes_wish
def render(
    flags: shared.Flags,
    context: Context,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")],
    lock: shared.LockFile = None,
    upgrade: shared.Upgrade = False,
    force: Force = False,
    engine: shared.Engine = None,
    as_json: shared.Json = False,
) -> int:
    """Write a Dockerfile and its context, and print the command that builds it."""
    from contextlib import nullcontext

    from envbuild import pipeline
    from envbuild.cli.options.build_inputs import gather
    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.cli.output.refusals import refuse
    from envbuild.compatibility.resolver import IncompatibleError
    from envbuild.engines.discovery import existing_engine
    from envbuild.image.context_folder import check_folder
    from envbuild.locking.solvers.query import ConflictError
    from envbuild.matrix.tables import load_matrix
    from envbuild.model.lock import Lock
    from envbuild.util.errors import UnavailableError

    wish = gather(flags)
    wanted, sources = wish.wanted(), wish.sources()
    check_folder(folder, wanted if isinstance(wanted, Lock) else None, force=force)
    try:
        with progress_display() as progress:
            pipeline.check_fit(wanted, wish.target, sources, progress)
            try:
                found = existing_engine(engine, progress)
            except UnavailableError:
                found = None
            with found or nullcontext():
                session = pipeline.Session(load_matrix(), sources, found, progress)
                written = session.write_context(
                    wanted, wish.target, folder, upgrade=upgrade, force=force
                )
    except (IncompatibleError, ConflictError) as error:
        return refuse(error, wish, context)
    if as_json:
        printing.print_json(written)
        return 0
    printing.field("Stack", str(written.stack))
    if written.serves:
        printing.field("Serves", str(written.serves))
    for text in (*written.warnings, *wish.notes):
        printing.field("Warning", text)
    printing.field("Wrote", f"{len(written.files)} files in {folder}. To build them:")
    print(written.command)
    return 0
