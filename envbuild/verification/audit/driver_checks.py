"""The checks of the driver: the target's, and any file in the image that would pass for one."""

import operator
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from envbuild.compatibility import rules
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Check, failed, from_verdict, skipped, warning
from envbuild.model.target import Machine, Target
from envbuild.nvidia import drivers
from envbuild.nvidia.gpus import known_gpu
from envbuild.verification.observations import Result

_COMPARE = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _File(Struct):
    name: str
    path: str
    stub: bool


class _Files(Struct):
    libraries: list[_File]


def check_driver(found_cuda: str | None, target: Target) -> Check:
    if (cuda := drivers.known_series(found_cuda)) is None:
        unknown = f"CUDA {found_cuda} is unknown here; upgrade envbuild"
        return skipped("driver", unknown if found_cuda else "it is not known which CUDA this is")
    verdict = rules.combined(
        found
        for machine in target.machines
        for found in (rules.judge_machine(machine), rules.judge_driver(cuda, machine))
    )
    numbers = (m.driver or f"{m.effective_driver} (assumed)" for m in target.machines)
    detail = f"{', '.join(dict.fromkeys(numbers))} supports CUDA {cuda}, by NVIDIA's tables"
    return from_verdict("driver", verdict, detail)


def check_gpus_are_known(target: Target) -> Check:
    """All that can be said of the driver where no framework gives a CUDA version."""
    verdict = rules.combined(rules.judge_machine(machine) for machine in target.machines)
    return from_verdict("driver", verdict, "it supports the target's GPUs, by NVIDIA's tables")


def check_files(result: Result, expects_driver: bool) -> Iterator[Check]:
    """``expects_driver`` says that a real one may be there: the machine's, or the engine's gift."""
    name = "driver files"
    if result.status != "passed":
        yield result.as_failure(name)
        return
    files = result.facts_as(_Files).libraries
    stubs = [file for file in files if file.stub]
    if stubs:
        detail = (
            f"{stubs[0].name} leads to the stub {stubs[0].path}, which would hide the driver's "
            "own. Take its folder out of LD_LIBRARY_PATH and ld.so.conf"
        )
        # Every framework opens the driver as libcuda.so.1. Few programs use the other names.
        fatal = stubs[0].name == "libcuda.so.1"
        yield Check(name, "failed" if fatal else "warning", Cause.DRIVER_UNAVAILABLE, detail)
    elif files and not expects_driver:
        detail = (
            f"the image has a driver's library of its own on the loader's path, {files[0].path}"
        )
        yield warning(name, detail, Cause.DRIVER_MISMATCH)


def check_requirements(variables: Mapping[str, str], target: Target) -> Iterator[Check]:
    """NVIDIA's runtime refuses to start an image whose ``NVIDIA_REQUIRE_*`` tests are false.

    In each, a space means "or" and a comma "and" (NVIDIA Container Toolkit, "Constraints").
    """
    if variables.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return
    for name, text in variables.items():
        ways = text.split() if re.match(r"NVIDIA_REQUIRE_(?!JETPACK)", name) else []
        for machine in target.machines if ways else ():
            if not any(all(_holds(test, machine) for test in way.split(",")) for way in ways):
                more = " or an alternative" if len(ways) > 1 else ""
                yield failed(
                    "container start",
                    Cause.ARCH_UNSUPPORTED if ways[0].startswith("arch") else Cause.DRIVER_TOO_OLD,
                    f"docker run --gpus would refuse it on the {machine}: {name} asks for "
                    f"{ways[0]}{more}. NVIDIA_DISABLE_REQUIRE=true turns that test off",
                )
                return


def _holds(test: str, machine: Machine) -> bool:
    """What cannot be known of the machine counts in the image's favour."""
    found = re.fullmatch(r"(cuda|driver|arch)([<>!]?=|[<>])([0-9]+(?:\.[0-9]+)*)", test)
    if not found:
        gpu = known_gpu(machine.gpu or "")
        is_geforce = gpu is not None and gpu.kind == "geforce"
        return not (is_geforce and re.fullmatch(r"brand=(?!geforce|titan)\w+", test))
    branch = drivers.branch_of(machine.effective_driver)
    have = {
        "cuda": branch and branch.max_cuda,
        "driver": machine.effective_driver,
        "arch": machine.compute_capability,
    }[found[1]]
    if not have:
        return True
    left, right = ([int(part) for part in text.split(".")] for text in (have, found[3]))
    length = min(len(left), len(right))
    return bool(_COMPARE[found[2]](left[:length], right[:length]))
