"""``envbuild make``."""

from typing import Annotated

from typer import Context, Option

from envbuild.cli.options import shared


@shared.takes_wish
def make(
    flags: shared.Flags,
    context: Context,
    lock: shared.LockFile = None,
    upgrade: shared.Upgrade = False,
    tag: Annotated[
        list[str] | None,
        Option("--tag", "-t", metavar="NAME", help="Also give the image this name, if it passes."),
    ] = None,
    push: Annotated[
        bool,
        Option("--push", help="If it passes, push each --tag, and attach the certificate there."),
    ] = False,
    require: shared.Require = None,
    workloads: shared.Workloads = shared.WorkloadSet.quick,
    gpus: shared.UseGpus = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Rebuild all above the base, and verify afresh.")
    ] = False,
    engine: shared.Engine = None,
    as_json: shared.Json = False,
) -> int:
    """Resolve, lock, build and verify an image."""
    from msgspec import structs

    from envbuild import pipeline
    from envbuild.cli.options.build_inputs import gather
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.cli.output.refusals import refuse
    from envbuild.cli.output.summaries import show_certificate
    from envbuild.compatibility.resolver import IncompatibleError
    from envbuild.engines.discovery import find_engine
    from envbuild.locking.solvers.query import ConflictError
    from envbuild.model.certificate import Level
    from envbuild.model.request import check_tag
    from envbuild.nvidia.host.gpu_selection import Selection
    from envbuild.publishing.push_image import to_push

    wish = gather(flags)
    wanted, sources = wish.wanted(), wish.sources()
    tags = [check_tag(name) for name in tag or ()]
    if push:
        to_push(tags)
    try:
        # Before an engine is looked for, or installed.
        Selection.parse(gpus)
        with progress_display() as progress:
            pipeline.check_fit(wanted, wish.target, sources, progress)
        with progress_display() as progress, find_engine(engine, sources, progress) as found:
            certificate, lock_path = pipeline.make(
                wanted,
                found,
                wish.target,
                sources,
                tags=tags,
                push=push,
                upgrade=upgrade,
                no_cache=no_cache,
                require=Level(require) if require else None,
                workloads=workloads.value,
                gpus=gpus,
                project=wish.project,
                progress=progress,
            )
    except (IncompatibleError, ConflictError) as error:
        return refuse(error, wish, context)
    withheld = "pushed or tagged" if push else "tagged"
    untagged = [f"The image failed, so it was not {withheld} {name}." for name in tags]
    certificate = structs.replace(
        certificate,
        warnings=(*certificate.warnings, *wish.notes, *untagged * (certificate.status == "failed")),
    )
    return show_certificate(certificate, as_json, engine, lock_path)
