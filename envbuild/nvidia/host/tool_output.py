"""Finding GPUs and versions in the output of each tool.

The text has single spaces, and may have lost its line breaks. Every repetition in a pattern is
bounded, so the time taken grows only with the text's length.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from envbuild.nvidia.gpus import looks_like_gpu

DRIVER = r"[1-9][0-9]{2}(?:\.[0-9]{1,3}){1,2}(?![0-9]|\.[0-9])"
BUS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9]"
_CAPABILITY = r"([1-9][0-9]?\.[0-9])(?![0-9])"
_MODE = r"(?:On|Off|N/A|ERR!|WDDM|TCC|MCDM)"
# A device's own properties follow its name closely.
_NEAR = 600


class Mention(NamedTuple):
    """A GPU in one tool's output."""

    place: str
    """Its index or address, by which a repeated listing is told from a second GPU."""
    name: str
    capability: str | None = None


_ROW = re.compile(
    r"(?:^|\|) ?([0-9]{1,2})\.? (?!N/A)([A-Za-z][^|\n]{1,50}?)"
    rf"(?:(?: ?{_MODE})?[ |\n]{{1,3}}{BUS}|(?: |(?<=\.)){_MODE} ?(?:\||$))",
    re.MULTILINE,
)


def table(text: str) -> Iterator[Mention]:
    """``nvidia-smi``."""
    for row in _ROW.finditer(text):
        if ":" in row[0] or "|" in row[0] or looks_like_gpu(row[2]):
            yield Mention(row[1], row[2].strip())


_LISTED = re.compile(
    r"GPU (?:([0-9]{1,2})|models and configuration|type) ?: ?(?!GPU [0-9])([A-Za-z][^\n]{1,70}?)"
    r"(?=( ?\((?:UUID|S/N))| GPU [0-9]{1,2} ?:| MIG [0-9]| (?i:nvidia driver)| ?[,;|]| ?$)",
    re.MULTILINE,
)


def listing(text: str) -> Iterator[Mention]:
    """``nvidia-smi -L``, and PyTorch's ``collect_env``, which quotes it."""
    for line in _LISTED.finditer(text):
        if line[3] or looks_like_gpu(line[2]):
            yield Mention(line[1] or "0", line[2])


_PRODUCT = re.compile(
    rf"(?:GPU |<gpu id=\")({BUS})"
    r"|(?:Product Name ?: ?|<product_name>\s?)([^\n<]{2,70}?)(?= Product | Display |\s?<| ?$)",
    re.MULTILINE,
)


def report(text: str) -> Iterator[Mention]:
    """``nvidia-smi -q``, as text or XML."""
    address = None
    for found in _PRODUCT.finditer(text):
        if found[1]:
            address = found[1]
        # A virtual GPU's licence has a product name too, and so has a motherboard.
        elif address or looks_like_gpu(found[2]):
            yield Mention(address or str(found.start()), found[2])
            address = None


_DEVICE = re.compile(r"Device ([0-9]{1,2}) ?: ?\"([^\"\n]{2,70})\"")
_DEVICE_SUMMARY = re.compile(r"Device([0-9]{0,2}) = ([^,\n]{2,70}?)(?=,| Result| ?$)", re.MULTILINE)


def device_query(text: str) -> Iterator[Mention]:
    """CUDA's ``deviceQuery`` sample."""
    for device, rest in _sections(_DEVICE, text):
        joined = re.search(rf"(?:version number ?:|compute capability) ?{_CAPABILITY}", rest)
        apart = re.search(
            r"Major revision number: ([0-9])\s.{0,20}Minor revision number: ([0-9])\b", rest
        )
        # Emulation on the CPU, which old releases list as a device.
        if "Emulation" not in device[2]:
            stated = joined or apart
            yield Mention(device[1], device[2], ".".join(stated.groups()) if stated else None)
    for device in _DEVICE_SUMMARY.finditer(text):
        if looks_like_gpu(device[2]):
            yield Mention(device[1] or "0", device[2])


_MATLAB_NAME = re.compile(r"\bName ?: ?['\"]([^'\"\n]{2,70})['\"]")
_MATLAB_ROW = re.compile(rf"\b([0-9]{{1,2}}) \"([^\"\n]{{2,70}})\"(?: \"{_CAPABILITY}\")?")


def matlab(text: str) -> Iterator[Mention]:
    """MATLAB's ``gpuDevice`` and ``gpuDeviceTable``."""
    for row in _MATLAB_ROW.finditer(text):
        if row[3] or looks_like_gpu(row[2]):
            yield Mention(row[1], row[2], row[3])
    for device, rest in _sections(_MATLAB_NAME, text):
        stated = re.search(rf"ComputeCapability ?: ?['\"]{_CAPABILITY}", rest)
        index = re.search(r"\bIndex ?: ?([0-9]{1,2})", rest)
        if stated or looks_like_gpu(device[1]):
            yield Mention(index[1] if index else "1", device[1], stated[1] if stated else None)


_PCI = re.compile(
    r"([0-9a-f]{2}:[0-9a-f]{2}\.[0-9]) (?:VGA compatible|3D) controller(?: \[[0-9]{4}\])?: "
    r"NVIDIA Corporation (?:\w{1,12} \[(?!10de)([^]\n]{2,70})\]|(\w{1,12}(?: [0-9a-f]{4})?))"
)


def lspci(text: str) -> Iterator[Mention]:
    return (Mention(line[1], line[2] or line[3]) for line in _PCI.finditer(text))


def _sections(heading: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], str]]:
    for found in heading.finditer(text):
        rest = text[found.end() : found.end() + _NEAR]
        yield found, heading.split(rest, maxsplit=1)[0]


# Best evidence first. The number after NVIDIA-SMI is the program's own, so it is none.
_DRIVERS = (
    r"(?i:(?<!host )(?<!guest )(?:driver[ _]?version|kmd[ _]version))"
    rf"(?: ?[:=]|>)?\s?['\"]?({DRIVER})",
    rf"(?:Kernel Module(?: for \w{{1,10}})?|kernel module has the version) ({DRIVER})",
)
_CUDAS = (
    r"(?:CUDA UMD [Vv]ersion ?: ?|<cuda(?:_umd)?_version>)",
    # Alone, "CUDA Version" is as often a toolkit's, so it counts only after the driver's.
    rf"(?:Driver Version ?: ?(?:{DRIVER}|N/A)\sCUDA Version ?: ?)",
    r"(?:CUDA Driver Version(?: / Runtime Version)? ?[:=]? ?|\bDriverVersion ?: ?)",
)


def drivers(text: str) -> list[str]:
    """Every driver version that the text states."""
    return next((found for sign in _DRIVERS if (found := re.findall(sign, text))), [])


def driver_cuda(text: str) -> str | None:
    """The newest CUDA that the driver supports. MATLAB writes 10.1 as 10.1000, and 9.0 as 9."""
    for sign in _CUDAS:
        if found := re.search(sign + r"([1-9][0-9]?)(?:[.,]([0-9])0{0,3})?(?![0-9]|\.[0-9])", text):
            return f"{found[1]}.{found[2] or 0}"
    return None
