"""Running the probes and workloads in an image, and collecting what they report."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from envbuild.compat.causes import Cause
from envbuild.engine.core import GpuRequest
from envbuild.process import last_line
from envbuild.progress import SILENT, Progress
from envbuild.verification.certificate import Check, failed
from envbuild.verification.place import Place

T = TypeVar("T")

# How Python writes a byte of a file's name that is not UTF-8. JSON has no such character.
_STRAY_BYTE = re.compile(r"(?<!\\)(?<!\\ud[89ab]..)\\udc[89a-f][0-9a-f]")

# The first that matches wins.
_SIGNS = (
    (r"WrongResult:", Cause.WRONG_RESULT),
    (r"fell back to the CPU", Cause.DRIVER_UNAVAILABLE),
    (r"no kernel image|invalid device function|gpu-architecture", Cause.ARCH_UNSUPPORTED),
    (r"unsupported toolchain", Cause.PTX_TOO_NEW),
    (r"driver.* (too old|insufficient)|InsufficientDriver|error 35\b", Cause.DRIVER_TOO_OLD),
    (r"unsatisfied condition: cuda>=", Cause.DRIVER_TOO_OLD),
    (r"[Ee]rror 80[34]\b|SystemDriverMismatch|CompatNotSupported", Cause.DRIVER_MISMATCH),
    (r"[Dd]river/library version mismatch", Cause.DRIVER_MISMATCH),
    (r"no NVIDIA driver|No CUDA GPUs|cudaErrorNoDevice|or unavailable", Cause.DRIVER_UNAVAILABLE),
    (r"0 active drivers", Cause.DRIVER_UNAVAILABLE),
    (r"out of memory|lack of memory|MemoryError|STATUS_ALLOC_FAILED", Cause.OUT_OF_MEMORY),
    (r"OUT_OF_MEMORY|RESOURCE_EXHAUSTED|ResourceExhausted", Cause.OUT_OF_MEMORY),
    (r"illegal memory access|ILLEGAL_ADDRESS|IllegalAddress", Cause.ILLEGAL_MEMORY_ACCESS),
    (r"cuDNN version incompatibility|CUDNN_STATUS_\w*VERSION_MISMATCH", Cause.CUDNN_MISMATCH),
    (r"undefined symbol: cudnn|Loaded runtime CuDNN library", Cause.CUDNN_MISMATCH),
    (r"cuDNN was not used", Cause.LIBRARY_MISSING),
    (r"CUDNN_STATUS_BAD_PARAM", Cause.CUDNN_BAD_PARAM),
    (r"Numpy is not available|_ARRAY_API|numpy\.dtype size changed", Cause.NUMPY_ABI),
    (r"compiled using NumPy 1|numpy\.\S*core\.\w+ failed to import", Cause.NUMPY_ABI),
    (r"compiled against (API|ABI) version|removed in the NumPy 2", Cause.NUMPY_ABI),
    (r"module 'numpy[\w.]*' has no attribute|numpy\.ndarray size changed", Cause.NUMPY_ABI),
    (r"compiled with different CUDA|built for another release", Cause.EXTENSION_ABI),
    (r"not compiled with CUDA", Cause.CPU_ONLY_BUILD),
    (r"undefined symbol: (_Z|(aoti_)?torch_)|operator \S+ does not exist", Cause.EXTENSION_ABI),
    (r"cannot open shared object|not found in the system path", Cause.LIBRARY_MISSING),
    (r"file too short|invalid ELF header", Cause.LIBRARY_MISSING),
    (r"undefined symbol", Cause.LIBRARY_CONFLICT),
    (r"cannot compile with cuDNN|ptxas|libdevice", Cause.TOOLCHAIN),
    (r"CompileE|CxxCompiler|C\+\+ compiler|NVRTC", Cause.TOOLCHAIN),
)


def cause_in(text: str) -> Cause | None:
    """The cause that an error message shows, if it shows one."""
    return next((cause for sign, cause in _SIGNS if re.search(sign, text)), None)


class Result(Struct, frozen=True):
    """One job's answer."""

    name: str
    status: Literal["started", "passed", "failed", "skipped"]
    detail: str = ""
    facts: dict[str, Any] = msgspec.field(default_factory=dict)
    output: str = ""
    seconds: float = 0
    peak_memory: int | None = None

    def facts_as(self, kind: type[T]) -> T:
        return msgspec.convert(self.facts, kind)

    def as_failure(self, name: str, cause: Cause = Cause.UNKNOWN) -> Check:
        """A failed check, with the cause that the error shows, or else ``cause``."""
        check = failed(name, cause_in(self.detail) or cause_in(self.output) or cause, self.detail)
        return structs.replace(check, output=self.output or None)


class Observations:
    """Every job's answer by name. A job that never answered has failed."""

    def __init__(self, results: dict[str, Result], ending: str) -> None:
        self.results = results
        self._ending = ending

    def __getitem__(self, name: str) -> Result:
        found = self.results.get(name)
        if found and found.status != "started":
            return found
        return Result(name, "failed", f"it gave no result: {self._ending}")


def observe(
    place: Place,
    plan: dict[str, object],
    options: Sequence[str] = ("--workloads=none",),
    *,
    gpus: GpuRequest | None = None,
    progress: Progress = SILENT,
) -> Observations:
    """Carry out a plan. ``options`` are those of the workloads' own command line."""
    results: dict[str, Result] = {}

    def on_line(line: str) -> None:
        if result := result_in(line):
            results[result.name] = result
            if result.status == "started":
                progress.detail(result.name)

    arguments = [f"--plan={json.dumps(plan)}", f"--device={'gpu' if gpus else 'cpu'}", *options]
    outcome = place.run(arguments, gpus, on_line)
    return Observations(results, f"{last_line(outcome.stderr)} (exit code {outcome.exit_code})")


def result_in(line: str) -> Result | None:
    with suppress(msgspec.MsgspecError, UnicodeError):
        return msgspec.json.decode(_STRAY_BYTE.sub("?", line), type=Result)
    return None
