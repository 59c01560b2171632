"""Find a method by which an engine passes GPUs through to a container."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from envbuild.engines.container_job import ContainerJob
from envbuild.engines.containers import ContainerStartError
from envbuild.engines.engine import Engine
from envbuild.engines.gpu.direct_mounts import make_direct_request
from envbuild.engines.gpu.gpu_request import GpuRequest
from envbuild.matrix.tables import Matrix
from envbuild.model.platform import DEFAULT_PLATFORM
from envbuild.nvidia.host import smi_query
from envbuild.nvidia.host.driver_files import device_groups
from envbuild.nvidia.host.gpu_selection import VISIBLE_DEVICES_VARIABLE, GpuSelection
from envbuild.nvidia.host.local_machine import local_gpus
from envbuild.nvidia.host.visible_gpus import GpuDevice
from envbuild.util.errors import UnavailableError

TOOLKIT_HINT = (
    "An engine on this machine needs only a working driver: see `envbuild doctor`. Where that is "
    "not enough, as on a remote engine, install the NVIDIA Container Toolkit on the engine's "
    "machine; for Podman, also run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)
DRIVER_HINT = "The fault is the driver's, not the engine's: `envbuild doctor` says what it can run."

_ALL_GPUS = GpuSelection()
_TIMEOUT_SECONDS = 60
_DRIVER_ERROR = re.compile(
    r"unsatisfied condition|version mismatch|driver not loaded|insufficient driver", re.IGNORECASE
)


class GpuPassThrough(NamedTuple):
    """The result of looking for a way to give a container GPUs.

    If a way was found, ``request`` describes it. If not, ``request`` is None and ``refusal`` says
    why.
    """

    request: GpuRequest | None
    refusal: str = ""


def find_pass_through(
    engine: Engine, image_id: str, selection: GpuSelection = _ALL_GPUS, *, matrix: Matrix
) -> GpuPassThrough:
    """Find a way to give a container of this image exactly the selected GPUs.

    Try the NVIDIA Container Toolkit first, and then mounting the driver's files directly. Raise
    ``BadInputError`` if ``--gpus`` names a GPU that the machine does not have.
    """
    gpus = None
    if selection.devices and not engine.is_remote:
        gpus = local_gpus(selection, matrix)
    if selection.is_none or gpus == []:
        return _nothing_selected(selection)
    # In a rootless engine this machine's groups have other ids, or none.
    groups = () if engine.is_remote or engine.rootless else device_groups()

    toolkit_errors = []
    for method in engine.gpu_methods():
        request = GpuRequest(method, groups=groups)
        error = _try_request(engine, image_id, request)
        if not error:
            return _narrow_to_selection(engine, image_id, request, selection, gpus, matrix)
        # Another method would only skip the toolkit's check, and fail later with a worse message.
        if blames_driver(error):
            return GpuPassThrough(None, error)
        toolkit_errors.append(error)

    try:
        request = make_direct_request(engine, image_id, selection, gpus or (), matrix)
    except UnavailableError as unavailable:
        error = unavailable.message
    else:
        variables = _visibility_variables(selection, gpus or ())
        request = replace(request, variables=variables, groups=groups)
        error = _try_request(engine, image_id, request)
        if not error:
            return GpuPassThrough(request)
    if blames_driver(error):
        return GpuPassThrough(None, error)
    reasons = [*toolkit_errors[:1], f"Passing the driver directly fails. {error}"]
    return GpuPassThrough(None, " ".join(f"{reason.rstrip('.')}." for reason in reasons))


def blames_driver(error: str) -> bool:
    """Return whether an engine's error means that the driver is at fault, and not the engine."""
    return bool(_DRIVER_ERROR.search(error))


def container_nvidia_smi(engine: Engine, image_id: str, request: GpuRequest) -> smi_query.RunSmi:
    """Return a function that runs ``nvidia-smi`` in a container with these GPUs."""

    def run_smi(arguments: Sequence[str]) -> str | None:
        try:
            outcome = engine.run(_make_probe_job(image_id, ["nvidia-smi", *arguments], request))
        except ContainerStartError:
            return None
        return outcome.stdout if outcome.exit_code == 0 else None

    return run_smi


def _narrow_to_selection(
    engine: Engine,
    image_id: str,
    all_gpus_request: GpuRequest,
    selection: GpuSelection,
    gpus: list[GpuDevice] | None,
    matrix: Matrix,
) -> GpuPassThrough:
    """Turn a working request for all GPUs into one for the selected GPUs."""
    if selection.devices is None:
        return GpuPassThrough(all_gpus_request)
    if gpus is None:
        run_smi = container_nvidia_smi(engine, image_id, all_gpus_request)
        gpus = smi_query.query_gpus(run_smi, selection, matrix=matrix)
    if gpus == []:
        return _nothing_selected(selection)
    for request in _requests_by_name(all_gpus_request, selection, gpus or ()):
        if not _try_request(engine, image_id, request):
            return GpuPassThrough(request)
    # The engine can only pass all GPUs, so hide the others from CUDA.
    variables = _visibility_variables(selection, gpus or ())
    return GpuPassThrough(replace(all_gpus_request, variables=variables))


def _nothing_selected(selection: GpuSelection) -> GpuPassThrough:
    return GpuPassThrough(None, f"{selection} selects no GPU.")


def _requests_by_name(
    request: GpuRequest, selection: GpuSelection, gpus: Sequence[GpuDevice]
) -> Iterator[GpuRequest]:
    """Yield copies of ``request`` that name the selected GPUs: first by UUID, then by index.

    The caller tries each, because a machine's CDI (Container Device Interface) specification may
    list GPUs by UUID, by index or by neither.
    """
    if _have_uuids(gpus):
        request = replace(request, variables=_visibility_variables(selection, gpus))
        yield replace(request, names=[gpu.uuid for gpu in gpus])
    if gpus:
        yield replace(request, names=[gpu.index for gpu in gpus])
    elif selection.order == "PCI_BUS_ID":
        yield replace(request, names=selection.devices or ())


def _visibility_variables(selection: GpuSelection, gpus: Sequence[GpuDevice]) -> dict[str, str]:
    """Return variables such as ``CUDA_VISIBLE_DEVICES`` that limit CUDA to the selected GPUs.

    They also keep the GPUs in the selected order. On WSL they are the only way to hide a GPU,
    because all GPUs share one device file.
    """
    if selection.devices is None:
        return {}
    if _have_uuids(gpus):
        return {VISIBLE_DEVICES_VARIABLE: ",".join(gpu.uuid for gpu in gpus)}
    return selection.variables


def _have_uuids(gpus: Sequence[GpuDevice]) -> bool:
    return bool(gpus) and all(gpu.uuid for gpu in gpus)


def _try_request(engine: Engine, image_id: str, request: GpuRequest) -> str:
    """Test a request in a container. Return ``""`` if libcuda is available, or else the error."""
    # Every glibc image has the dynamic loader, even one with no shell. The loader says whether it
    # finds libcuda, and runs none of the image's code.
    loader = DEFAULT_PLATFORM.dynamic_loader
    job = _make_probe_job(image_id, [loader, "--list", "libc.so.6"], request)
    try:
        outcome = engine.run(replace(job, variables={"LD_PRELOAD": "libcuda.so.1"}))
    except ContainerStartError as error:
        # The engine looks for the program last, when the GPUs are already in place.
        if loader in error.message:
            return ""
        return " ".join(error.message.split())
    if "cannot be preloaded" in outcome.stderr:
        return f"A container starts ({request.method}), but gets no libcuda."
    return ""


def _make_probe_job(image_id: str, command: Sequence[str], request: GpuRequest) -> ContainerJob:
    return ContainerJob(image_id, command, _TIMEOUT_SECONDS, user="0:0", gpus=request)
