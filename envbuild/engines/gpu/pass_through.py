"""Whether, and how, an engine passes GPUs through."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from envbuild.engines.engine import Engine, Job, StartError
from envbuild.engines.gpu.direct_mounts import direct_request
from envbuild.engines.gpu.gpu_access import GpuRequest
from envbuild.nvidia.host import smi_query
from envbuild.nvidia.host.driver_files import device_groups
from envbuild.nvidia.host.gpu_selection import VISIBLE, Selection
from envbuild.nvidia.host.local_machine import local_gpus
from envbuild.nvidia.host.visible_gpus import Gpu
from envbuild.util.errors import UnavailableError

TOOLKIT_HINT = (
    "An engine on this machine needs only a working driver: see `envbuild doctor`. Where that is "
    "not enough, as on a remote engine, install the NVIDIA Container Toolkit on the engine's "
    "machine; for Podman, also run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)
DRIVER_HINT = "The fault is the driver's, not the engine's: `envbuild doctor` says what it can run."

_ALL = Selection()
_PATIENCE = 60
# Every glibc image has its loader here, even one with no shell.
_LOADER = "/lib64/ld-linux-x86-64.so.2"
_DRIVER_FAULT = re.compile(
    r"unsatisfied condition|version mismatch|driver not loaded|insufficient driver", re.IGNORECASE
)


class PassThrough(NamedTuple):
    """The request that works, or else why none does."""

    request: GpuRequest | None
    refusal: str = ""


def pass_through(engine: Engine, image_id: str, selection: Selection = _ALL) -> PassThrough:
    """The first way that gives a container of this image exactly the selected GPUs.

    Raises BadInputError if ``--gpus`` names a GPU that the machine lacks.
    """
    gpus = local_gpus(selection) if selection.devices and not engine.is_remote else None
    if selection.is_none or gpus == []:
        return _nothing_selected(selection)
    # In a rootless engine this machine's groups have other numbers, or none.
    groups = () if engine.is_remote or engine.rootless else device_groups()
    refusals = []
    for method in engine.gpu_methods():
        request = GpuRequest(method, groups=groups)
        if refusal := _refusal(engine, image_id, request):
            # Another way would only skip the check, and fail later with a worse message.
            if blames_driver(refusal):
                return PassThrough(None, refusal)
            refusals.append(refusal)
            continue
        return _with_selection(engine, image_id, request, selection, gpus)
    try:
        request = direct_request(engine, image_id, selection, gpus or ())
    except UnavailableError as error:
        refusal = error.message
    else:
        request = replace(request, variables=_visible(selection, gpus or ()), groups=groups)
        if not (refusal := _refusal(engine, image_id, request)):
            return PassThrough(request)
    if blames_driver(refusal):
        return PassThrough(None, refusal)
    reasons = [*refusals[:1], f"Passing the driver directly fails. {refusal}"]
    return PassThrough(None, " ".join(f"{reason.rstrip('.')}." for reason in reasons))


def blames_driver(refusal: str) -> bool:
    """Whether the engine could pass GPUs, and refused because of the driver."""
    return bool(_DRIVER_FAULT.search(refusal))


def smi_in(engine: Engine, image_id: str, request: GpuRequest) -> smi_query.Ask:
    """Asks the ``nvidia-smi`` that a container gets with this request."""

    def ask(arguments: Sequence[str]) -> str | None:
        try:
            outcome = engine.run(_probe(image_id, ["nvidia-smi", *arguments], request))
        except StartError:
            return None
        return outcome.stdout if outcome.exit_code == 0 else None

    return ask


def _with_selection(
    engine: Engine, image_id: str, every: GpuRequest, selection: Selection, gpus: list[Gpu] | None
) -> PassThrough:
    """From a request for every GPU that works, one for the selected ones."""
    if selection.devices is None:
        return PassThrough(every)
    gpus = gpus or smi_query.query_gpus(smi_in(engine, image_id, every), selection)
    if gpus == []:
        return _nothing_selected(selection)
    for request in _narrowed(every, selection, gpus or ()):
        if not _refusal(engine, image_id, request):
            return PassThrough(request)
    return PassThrough(replace(every, variables=_visible(selection, gpus or ())))


def _nothing_selected(selection: Selection) -> PassThrough:
    return PassThrough(None, f"{selection} selects no GPU.")


def _narrowed(
    request: GpuRequest, selection: Selection, gpus: Sequence[Gpu]
) -> Iterator[GpuRequest]:
    """Requests that leave the other GPUs out. A CDI spec may know UUIDs, indexes or neither."""
    if _have_uuids(gpus):
        request = replace(request, variables=_visible(selection, gpus))
        yield replace(request, names=[gpu.uuid for gpu in gpus])
    if gpus:
        yield replace(request, names=[gpu.index for gpu in gpus])
    elif selection.order == "PCI_BUS_ID":
        yield replace(request, names=selection.devices or ())


def _visible(selection: Selection, gpus: Sequence[Gpu]) -> dict[str, str]:
    """Keeps the GPUs' order, and hides the others where their devices come along, as on WSL."""
    if selection.devices is None:
        return {}
    if _have_uuids(gpus):
        return {VISIBLE: ",".join(gpu.uuid for gpu in gpus)}
    return selection.variables


def _have_uuids(gpus: Sequence[Gpu]) -> bool:
    return bool(gpus) and all(gpu.uuid for gpu in gpus)


def _refusal(engine: Engine, image_id: str, request: GpuRequest) -> str:
    """What is wrong with a container that has this request. Empty if nothing is."""
    # The loader says whether it finds libcuda, and runs nothing of the image's.
    job = _probe(image_id, [_LOADER, "--list", "libc.so.6"], request)
    try:
        outcome = engine.run(replace(job, variables={"LD_PRELOAD": "libcuda.so.1"}))
    except StartError as error:
        # The program is looked for last, when the GPUs are already in place.
        return "" if _LOADER in error.message else " ".join(error.message.split())
    if "cannot be preloaded" in outcome.stderr:
        return f"A container starts ({request.method}), but gets no libcuda."
    return ""


def _probe(image_id: str, command: Sequence[str], request: GpuRequest) -> Job:
    return Job(image_id, command, _PATIENCE, user="0:0", gpus=request)
