"""The CUDA libraries that load here, and whether a framework's GPU code finds those it needs."""

import ctypes
import os
import re

from . import distributions, elf, loader

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

# The libraries that frameworks link against, and that can say which release they are.
_LIBRARY = re.compile(
    r"lib(cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|nvrtc|nvJitLink|nccl)"
    r"(-[0-9a-f]{8})?\.so\.[0-9.]+$"
)


def survey(toolkit, sonames):
    # type: (Optional[str], Sequence[str]) -> List[Dict[str, Any]]
    """Load each library by name, as a framework would, and see which file answers.

    They come from wheels, from the conda prefix ``toolkit``, or from the base, as ``sonames``.
    ``bundled`` marks one whose version is not its package's.
    """
    mapped = loader.mapped()
    found, inside = [], []
    for wheel, _, metadata in distributions.distributions():
        for name, path in _among([path for path, _ in distributions.recorded_files(metadata)]):
            own = os.path.realpath(os.path.join(os.path.dirname(metadata), path))
            if wheel.startswith("nvidia-"):
                found.append(dict(_load(name, os.path.basename(path), own), package=wheel))
            elif own in mapped:
                inside.append((name, wheel, own))
    for record in distributions.conda_records(toolkit):
        # A library is there under several names, and its soname is the shortest.
        for name, path in dict(_among(sorted(record["files"], key=len, reverse=True))).items():
            own = os.path.realpath(os.path.join(toolkit or "", path))
            library = _load(name, os.path.basename(path), own)
            found.append(dict(library, package=record["name"], bundled=record["name"] != name))
    for name, soname in _among(sonames):
        found.append(dict(_load(name, soname, None), package="the base", bundled=True))
    # Some builds, such as torch 2.1's on its own index, carry CUDA inside their own wheel.
    # torch 1.13 has both, and its own copy answers to the name.
    carried = {name for name, _, _ in inside}
    found = [lib for lib in found if lib.get("loaded") != [] or lib["name"] not in carried]
    names = {library["name"] for library in found}
    return found + [
        dict(_load(name, own, own), package=wheel, bundled=True)
        for name, wheel, own in inside
        if name not in names
    ]


def in_use():
    # type: () -> List[Dict[str, Any]]
    """The libraries that this process has loaded, wherever they came from."""
    owners = distributions.owners()
    return [
        {
            "name": name,
            "package": owners.get(path, [("the system", None)])[0][0],
            "own": None,
            "loaded": [path],
            "version": _version(name, ctypes.CDLL(path)),
            "cuda": _cuda_of_cudnn(ctypes.CDLL(path)) if name == "cudnn" else None,
        }
        for name, path in _among(sorted(loader.mapped()))
    ]


def _among(paths):
    # type: (Sequence[str]) -> Iterator[Tuple[str, str]]
    for path in paths:
        match = _LIBRARY.match(os.path.basename(path))
        if match:
            yield match.group(1), path


def _load(name, asked, own):
    # type: (str, str, Optional[str]) -> Dict[str, Any]
    try:
        version = _version(name, ctypes.CDLL(asked))
    except (OSError, AttributeError) as error:
        return {"name": name, "own": own, "error": str(error)}
    # libcudart.so.12 and libcudart.so.12.2.140 are two copies; libcudart.so.13 is another library.
    start = os.path.basename(asked) + "."
    mapped = loader.mapped()
    loaded = [p for p in mapped if p == own or (os.path.basename(p) + ".").startswith(start)]
    return {"name": name, "own": own, "version": version, "loaded": sorted(loaded)}


def _version(name, library):
    # type: (str, ctypes.CDLL) -> Optional[str]
    """As much of its version as the library tells without a driver."""
    first, second = ctypes.c_int(), ctypes.c_int()
    if name == "cudart":
        if library.cudaRuntimeGetVersion(ctypes.byref(first)) != 0:
            return None
        return "%d.%d" % (first.value // 1000, first.value % 1000 // 10)
    if name == "cudnn":
        return cudnn_release(library.cudnnGetVersion())
    if name == "nccl":
        library.ncclGetVersion(ctypes.byref(first))
        return _release(first.value)
    if name in ("nvrtc", "nvJitLink"):
        function = getattr(library, name + "Version", None)
        if function is None or function(ctypes.byref(first), ctypes.byref(second)) != 0:
            return None
        return "%d.%d" % (first.value, second.value)
    # CUDA 7.5's have no such function.
    function, numbers = getattr(library, name + "GetProperty", None), []
    for part in range(3):
        if function is None or function(part, ctypes.byref(first)) != 0:
            return None
        numbers.append(str(first.value))
    return ".".join(numbers)


def _cuda_of_cudnn(library):
    # type: (ctypes.CDLL) -> Optional[str]
    """The major CUDA release that it was built for. Its file has one name for them all."""
    number = library.cudnnGetCudartVersion() if hasattr(library, "cudnnGetCudartVersion") else 0
    return str(number // 1000) if number > 0 else None


def _release(number):
    # type: (int) -> str
    """The minor version has had two digits since cuDNN 9 and NCCL 2.9."""
    major, rest = divmod(number, 10000 if number >= 10000 else 1000)
    return "%d.%d.%d" % (major, rest // 100, rest % 100)


def cudnn_release(number):
    # type: (Optional[int]) -> Optional[str]
    return _release(number) if number else None


def unmet(plugins, sonames, openers=()):
    # type: (Sequence[str], Sequence[str], Sequence[str]) -> List[str]
    """The loader's complaints about what a framework loads only once it has a GPU.

    ``plugins`` and ``openers`` are patterns on the import path. ``sonames`` are loaded as the
    openers would load them, and so are the CUDA libraries that the plug-ins link against. The
    plug-ins themselves are only traced, since some crash unless the framework starts them.
    """
    complaints = []
    opening = [path for pattern in openers for path in distributions.locate(pattern)]
    wanted = [(soname, opening) for soname in sonames]
    for pattern in plugins:
        paths = distributions.locate(pattern)
        if not paths:
            complaints.append("%s is absent" % pattern)
        for path in paths:
            faults = loader.complaints(path)
            complaints += ["%s: %s" % (os.path.basename(path), line) for line in faults]
            needed = () if faults else elf.dynamic(path)["needed"]
            wanted += [(soname, [path]) for _, soname in _among(needed)]
    for soname, files in wanted:
        try:
            loader.load(soname, files)
        except OSError as error:
            if not os.path.basename(str(error).partition(":")[0]).startswith(loader.DRIVER):
                complaints.append(str(error))
    return complaints
