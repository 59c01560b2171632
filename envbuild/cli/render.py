"""``envbuild render``."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from envbuild.cli import options
from envbuild.cli.overwrite import Force


@options.takes_wish
def render(
    flags: options.Flags,
    context: Context,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")],
    lock: options.LockFile = None,
    upgrade: options.Upgrade = False,
    force: Force = False,
    engine: options.Engine = None,
    as_json: options.Json = False,
) -> int:
    """Write a Dockerfile and its context, and print the command that builds it."""
    from envbuild import pipeline
    from envbuild.cli import output
    from envbuild.cli.display import progress_display
    from envbuild.cli.gather import gather
    from envbuild.cli.refusal import refuse
    from envbuild.compat.resolve import IncompatibleError
    from envbuild.image.folder import check_folder
    from envbuild.locking.lockfile import Lock
    from envbuild.locking.query import ConflictError

    wish = gather(flags)
    wanted, sources = wish.wanted(), wish.sources()
    check_folder(folder, wanted if isinstance(wanted, Lock) else None, force=force)
    try:
        with progress_display() as progress:
            pipeline.check_fit(wanted, wish.target, sources, progress)
            written = pipeline.write(
                wanted,
                folder,
                wish.target,
                sources,
                engine,
                upgrade=upgrade,
                force=force,
                progress=progress,
            )
    except (IncompatibleError, ConflictError) as error:
        return refuse(error, wish, context)
    if as_json:
        output.print_json(written)
        return 0
    output.field("Stack", str(written.stack))
    if written.serves:
        output.field("Serves", str(written.serves))
    for text in (*written.warnings, *wish.notes):
        output.field("Warning", text)
    output.field("Wrote", f"{len(written.files)} files in {folder}. To build them:")
    print(written.command)
    return 0
