"""``envbuild verify``."""

from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options import shared
from envbuild.util.errors import BadInputError


def verify(
    image: Annotated[
        str | None,
        Argument(
            metavar="[IMAGE]", help="Any image's name or id, or a .sif file.", show_default=False
        ),
    ] = None,
    local: Annotated[
        bool, Option("--local", help="Check the active Python environment. Needs no engine.")
    ] = False,
    python_path: Annotated[
        str | None,
        Option(
            "--python-path",
            metavar="PATH",
            help="Which Python: in the image, or here, where an environment's folder will do.",
        ),
    ] = None,
    gpu: shared.Gpus = None,
    driver: shared.Driver = None,
    host: shared.Host = None,
    platform: shared.Platform = None,
    require: shared.Require = None,
    workloads: shared.Workloads = shared.WorkloadSet.quick,
    gpus: shared.UseGpus = None,
    time_limit: Annotated[
        float | None, Option("--time-limit", metavar="SECONDS", help="For each workload.")
    ] = None,
    ignore_lock: shared.IgnoreLock = False,
    pull: Annotated[bool, Option("--pull", help="Pull the image if it is not here.")] = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Reuse no earlier certificate.")] = False,
    engine: shared.Engine = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Audit and smoke-test any image, a .sif file, or a Python environment."""
    from envbuild.cli.options.build_inputs import given_target
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.cli.output.summaries import show_certificate
    from envbuild.engines.sif_container import is_sif
    from envbuild.image.lookup import open_image
    from envbuild.model.certificate import Level
    from envbuild.nvidia.host.gpu_selection import Selection
    from envbuild.verification.verify_image import Method, verify, verify_local, verify_sif

    if image is not None and local:
        raise BadInputError(
            "--local checks a Python environment, and takes no image.",
            "Name the environment with --python-path, or leave --local out.",
        )
    if image is None and not local and python_path is None:
        raise BadInputError("Nothing was named to verify.", "Give an image, or --local.")
    target = given_target(gpu, driver, host, platform)
    level = Level(require) if require else None
    with progress_display() as progress:
        if image is None:
            certificate = verify_local(
                python_path,
                target,
                require=level,
                workloads=workloads.value,
                gpus=gpus,
                time_limit=time_limit,
                progress=progress,
            )
        elif is_sif(image):
            how = Method(Selection.parse(gpus), level, workloads.value, time_limit, python_path)
            how = how._replace(ignore_lock=ignore_lock, reuse=not no_cache)
            certificate, engine = verify_sif(image, target, how, progress), None
        else:
            with open_image(image, engine, progress, pull=pull) as (found, named):
                certificate = verify(
                    named,
                    found,
                    target,
                    require=level,
                    workloads=workloads.value,
                    gpus=gpus,
                    python=python_path,
                    ignore_lock=ignore_lock,
                    time_limit=time_limit,
                    reuse=not no_cache,
                    progress=progress,
                )
    return show_certificate(certificate, as_json, engine)
