"""``envbuild verify``: check an existing image or Python environment."""

from typing import Annotated

from typer import Argument, Option

from envbuild.cli.options.common import EngineOption, GpusOption, JsonOption
from envbuild.cli.options.indexes import MirrorsOnlyOption
from envbuild.cli.options.target_options import PlatformOption, TargetOptions
from envbuild.cli.options.verification import IgnoreLockOption, LevelOptions
from envbuild.util.errors import BadInputError


def verify_command(
    *,
    image_name: Annotated[
        str | None,
        Argument(
            metavar="[IMAGE]",
            help="Name or id of the image to verify, or the path of an Apptainer .sif file. It "
            "does not have to be one that envbuild built.",
            show_default=False,
        ),
    ] = None,
    local: Annotated[
        bool,
        Option(
            "--local",
            help="Verify the active Python environment of this machine instead of an image. This "
            "needs no container engine.",
        ),
    ] = False,
    python_path: Annotated[
        str | None,
        Option(
            "--python-path",
            metavar="PATH",
            help="Python interpreter to verify. For an image, give the path inside the image. If "
            "you name no image, give an interpreter or an environment's folder on this machine. "
            "Default: found automatically.",
        ),
    ] = None,
    target: TargetOptions,
    platform: PlatformOption = None,
    levels: LevelOptions,
    gpus: GpusOption = None,
    time_limit: Annotated[
        float | None,
        Option(
            "--time-limit",
            metavar="SECONDS",
            help="Time limit for each test workload, at most 3600. Default: 180, or 900 for a slow "
            "workload.",
        ),
    ] = None,
    ignore_lock: IgnoreLockOption = False,
    pull: Annotated[
        bool,
        Option("--pull", help="Pull the image from its registry if the engine does not have it."),
    ] = False,
    key: Annotated[
        str | None,
        Option(
            "--key",
            metavar="PUBLIC_KEY",
            help="Check the signatures of the image and its certificate with this cosign public "
            "key: a file, env://NAME or a KMS reference. If either is missing or wrong, nothing in "
            "the image is run.",
        ),
    ] = None,
    no_cache: Annotated[
        bool,
        Option("--no-cache", help="Run the checks again, even if a passing certificate is cached."),
    ] = False,
    engine: EngineOption = None,
    mirrors_only: MirrorsOnlyOption = False,
    as_json: JsonOption = False,
) -> int:
    """Check that an image, a .sif file or a Python environment works on a GPU and driver.

    envbuild audits the CUDA libraries and GPU kernels, runs small test workloads, and prints a
    certificate of the results. The audit needs no GPU. The exit code is 1 if a check fails, or if
    --key refuses the image.
    """
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.cli.output.summaries import show_certificate
    from envbuild.engines.sif_container import is_sif
    from envbuild.image.lookup import open_image
    from envbuild.matrix.tables import load_matrix
    from envbuild.nvidia.host.gpu_selection import GpuSelection
    from envbuild.verification.options import VerifyOptions
    from envbuild.verification.verify_image import verify_environment, verify_image, verify_sif

    if image_name is not None and local:
        raise BadInputError(
            "--local checks a Python environment, and takes no image.",
            "Name the environment with --python-path, or leave --local out.",
        )
    if image_name is None and not local and python_path is None:
        raise BadInputError("Nothing was named to verify.", "Give an image, or --local.")
    if key is not None and (image_name is None or is_sif(image_name)):
        raise BadInputError(
            "--key checks an image's signature in its registry, so it needs the image's name.",
            "A .sif file or a Python environment has no such signature.",
        )
    matrix = load_matrix()
    given_target = target.to_arguments(platform).parse_target(matrix)
    options = VerifyOptions(
        selection=GpuSelection.parse(gpus),
        require=levels.required_level,
        workloads=levels.workloads.value,
        time_limit=time_limit,
        python=python_path,
        ignore_lock=ignore_lock,
        reuse=not no_cache,
    )
    with progress_display() as progress:
        if image_name is None:
            certificate = verify_environment(given_target, options, progress, matrix)
        elif is_sif(image_name):
            certificate = verify_sif(image_name, given_target, options, progress, matrix)
            # Apptainer runs a .sif file, so the suggested command must not repeat --engine.
            engine = None
        elif key is not None:
            from envbuild.publishing.signed_image import open_signed_image, record_signature

            opened = open_signed_image(image_name, key, engine, progress, pull=pull)
            with opened as (open_engine, signed):
                certificate = verify_image(
                    signed.image, open_engine, given_target, options, progress, matrix
                )
            certificate = record_signature(certificate, signed)
        else:
            with open_image(image_name, engine, progress, pull=pull) as (open_engine, image):
                certificate = verify_image(
                    image, open_engine, given_target, options, progress, matrix
                )
    return show_certificate(certificate, as_json, engine, matrix=matrix)
