"""Whether the workloads can have a GPU here, and if not, why."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from envbuild.engines.engine import GpuRequest
from envbuild.engines.gpu.pass_through import DRIVER_HINT, TOOLKIT_HINT, blames_driver
from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.target import Machine, Target
from envbuild.nvidia.drivers import parse_driver
from envbuild.nvidia.gpus import sm_name
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.util.errors import BadInputError
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Result, cause_in, observe
from envbuild.verification.runtime import Runtime

_NO_GPU = "this machine has no NVIDIA GPU with a working driver"


class Device(NamedTuple):
    """A GPU and the request that reaches it, or the reason that there is none."""

    gpu: Machine | None = None
    request: GpuRequest | None = None
    problem: Problem | None = None
    position: int | None = None
    """Its place among the GPUs that the container sees."""
    others: int = 0
    """How many more the container sees."""


def is_at_hand(target: Target, machines: Sequence[Machine]) -> bool:
    """Whether every machine of the target is one of these, as far as the target says."""
    return bool(target.capabilities) and all(
        any(same_machine(wanted, here) for here in machines) for wanted in target.machines
    )


def same_machine(wanted: Machine, here: Machine) -> bool:
    same_driver = wanted.driver is None or f"{here.driver}.".startswith(f"{wanted.driver}.")
    return same_driver and wanted.compute_capability in (None, here.compute_capability)


def is_same_gpu_model(wanted: Machine, here: Machine, matrix: Matrix = GLOBAL) -> bool:
    """Whether the names agree too: an RTX 3090 has an A10's capability, and is no A10."""
    if not same_machine(wanted, here):
        return False
    if wanted.gpu in (None, sm_name(wanted.compute_capability or "")):
        return True
    asked, found = (re.findall(r"[a-z0-9]+", str(m.gpu).lower()) for m in (wanted, here))
    is_family = all(row.name != wanted.gpu for row in matrix.gpus)
    return set(asked) <= set(found) if is_family else asked == found


def find_device(
    place: Runtime,
    env: Environment,
    target: Target,
    selection: Selection,
    machines: Sequence[Machine],
) -> Device:
    if selection.is_none:
        return _none(Cause.DRIVER_UNAVAILABLE, selection.why_none or f"{selection} selects no GPU")
    if (access := place.request_gpus(selection, machines)) is None:
        return _none(Cause.DRIVER_UNAVAILABLE, _NO_GPU)
    if access.request is None:
        return refused(access.refusal)
    # An engine may take the request and still hand over nothing, so ask the driver itself.
    result = observe(place, {"frameworks": {}, "devices": True}, gpus=access.request)["devices"]
    if result.status != "passed" and not place.is_image:
        cause = cause_in(result.detail) or Cause.DRIVER_UNAVAILABLE
        return _none(cause, f"Python sees no GPU ({result.detail})" if machines else _NO_GPU)
    found = choose(result, env, target, machines)
    return found._replace(request=access.request) if found.gpu else found


def refused(refusal: str) -> Device:
    """Why there is no GPU, from the words with which the engine refused one."""
    reason = f"the engine passes no GPU through. {refusal.rstrip('.')}."
    if (cause := cause_in(refusal)) in (Cause.DRIVER_TOO_OLD, Cause.DRIVER_MISMATCH):
        return _none(cause, reason)
    if blames_driver(refusal):
        return _none(Cause.DRIVER_UNAVAILABLE, f"{reason} {DRIVER_HINT}")
    return _none(Cause.CONTAINER_NO_GPU, f"{reason} {TOOLKIT_HINT}")


def choose(result: Result, env: Environment, target: Target, machines: Sequence[Machine]) -> Device:
    """Of the GPUs that the container saw, one of the target's, or else one that the stack fits."""
    if result.status != "passed":
        # No driver library, only its stub (34), or a driver with no device (100).
        unseen = re.search(r"cannot open shared|error (34|100)\b|shows no GPU", result.detail)
        cause = Cause.CONTAINER_NO_GPU if unseen else cause_in(result.detail)
        reason = f"the container sees no GPU ({result.detail})"
        return _none(cause or Cause.DRIVER_UNAVAILABLE, reason)
    gpus = [_machine(row, result.facts["driver"], machines) for row in result.facts["devices"]]
    named = [machine for machine in target.machines if machine.compute_capability]

    problems = env.problems_on

    def is_wanted(gpu: Machine) -> bool:
        return any(same_machine(wanted, gpu) for wanted in named)

    gpu = max(
        gpus,
        key=lambda g: (is_wanted(g), not problems(g), any(is_same_gpu_model(m, g) for m in named)),
    )
    # An image made for other machines is not to blame for failing on this one.
    if (unfit := problems(gpu)) and not is_wanted(gpu):
        return _none(unfit[0].cause, f"it is not for this machine's GPU. {unfit[0].message}")
    return Device(gpu, position=gpus.index(gpu), others=len(gpus) - 1)


def _machine(row: dict[str, str], driver: str | None, machines: Sequence[Machine]) -> Machine:
    """With the driver that the container saw, or else the one nvidia-smi gave for such a GPU."""
    try:
        number: str | None = parse_driver(driver or "")
    except BadInputError:
        number = next(
            (m.driver for m in machines if m.compute_capability == row["capability"]), None
        )
    return Machine(row["name"].removeprefix("NVIDIA "), row["capability"], number)


def _none(cause: Cause, reason: str) -> Device:
    return Device(problem=Problem(cause, reason.rstrip(".")))


same_model = is_same_gpu_model  # ALIAS
