"""Load the CUDA libraries, and check that a framework can find every library it needs on a GPU."""

import ctypes
import os
import re
import sys

from . import distributions, elf, library_versions, loader, package_files

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

# The libraries that frameworks link against, and that can report their version.
_CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|nvrtc|nvJitLink|nccl)"
    r"(-[0-9a-f]{8})?\.so\.[0-9.]+$"
)


def load_installed_libraries(toolkit, base_sonames):
    # type: (Optional[str], Sequence[str]) -> List[Dict[str, Any]]
    """Load each installed CUDA library by name, as a framework would, and report the file used.

    The libraries come from wheels, from the conda prefix ``toolkit``, or from the base image, which
    must provide ``base_sonames``. If none of these has CUDA, they come from this Python's own conda
    environment. In the result, ``bundled`` marks a library that is part of a larger package, so
    that the package's version is not the library's version.
    """
    mapped_files = loader.list_mapped_files()
    libraries = []
    # Some builds, such as torch 2.1 from PyTorch's index, have CUDA inside their own wheel.
    vendored = []
    for package, _, dist_info in distributions.list_wheels():
        paths = [path for path, _size in distributions.read_wheel_files(dist_info)]
        for name, path in _select_cuda_libraries(paths):
            real_path = os.path.realpath(os.path.join(os.path.dirname(dist_info), path))
            if distributions.is_nvidia_package(package):
                library = _load_and_describe(name, os.path.basename(path), real_path)
                libraries.append(dict(library, package=package))
            elif real_path in mapped_files:
                vendored.append((name, package, real_path))

    libraries += _load_conda_libraries(toolkit)
    for name, soname in _select_cuda_libraries(base_sonames):
        library = _load_and_describe(name, soname, None)
        libraries.append(dict(library, package="the base", bundled=True))

    # torch 1.13 has NVIDIA's wheel and a vendored copy too, and the loader uses the vendored one.
    vendored_names = {name for name, _package, _path in vendored}
    libraries = [
        library
        for library in libraries
        if library["name"] not in vendored_names or library.get("loaded") != []
    ]
    reported_names = {library["name"] for library in libraries}
    for name, package, real_path in vendored:
        if name not in reported_names:
            library = _load_and_describe(name, real_path, real_path)
            libraries.append(dict(library, package=package, bundled=True))
    if not any(library["name"] in ("cudart", "nvrtc") for library in libraries):
        libraries += _load_conda_libraries(sys.prefix)
    return libraries


def _load_conda_libraries(prefix):
    # type: (Optional[str]) -> List[Dict[str, Any]]
    libraries = {}  # type: Dict[str, Dict[str, Any]]
    for record in distributions.read_conda_records(prefix):
        # A library has several file names. The shortest is its soname, and is the one kept here.
        longest_first = sorted(record["files"], key=len, reverse=True)
        for name, path in dict(_select_cuda_libraries(longest_first)).items():
            real_path = os.path.realpath(os.path.join(prefix or "", path))
            # One package may link to the file of another, as cuda-cudart does.
            if real_path not in libraries:
                library = _load_and_describe(name, os.path.basename(path), real_path)
                is_bundled = not record["name"].endswith(name.lower())
                libraries[real_path] = dict(library, package=record["name"], bundled=is_bundled)
    return [libraries[path] for path in sorted(libraries)]


def describe_loaded_libraries():
    # type: () -> List[Dict[str, Any]]
    """Describe the CUDA libraries that this process has already loaded, from any location."""
    owners = package_files.find_library_owners()
    libraries = []
    for name, path in _select_cuda_libraries(sorted(loader.list_mapped_files())):
        handle = ctypes.CDLL(path)
        libraries.append(
            {
                "name": name,
                "package": package_files.first_owner(owners, path) or "the system",
                "own": None,
                "loaded": [path],
                "version": library_versions.query_version(name, handle),
                "cuda": library_versions.query_cuda_major_of_cudnn(handle)
                if name == "cudnn"
                else None,
            }
        )
    return libraries


def find_load_errors(plugins=(), sonames=(), openers=()):
    # type: (Sequence[str], Sequence[str], Sequence[str]) -> List[str]
    """Return the dynamic loader's errors for the libraries that a framework loads only on a GPU.

    ``sonames`` are the libraries that the framework opens by name. They are loaded with the search
    paths of the ``openers``, which are the framework's binaries that open them.

    ``plugins`` are the framework's own GPU libraries. Some plugins crash if anything but the
    framework loads them. So a plugin is not loaded: its dependencies are listed as ldd would list
    them, and then the CUDA libraries among those are loaded.

    ``plugins`` and ``openers`` are glob patterns, relative to the folders in ``sys.path``.
    """
    opener_paths = []
    for pattern in openers:
        opener_paths.extend(distributions.find_on_import_path(pattern))
    to_load = [(soname, opener_paths) for soname in sonames]

    errors = []
    for pattern in plugins:
        plugin_paths = distributions.find_on_import_path(pattern)
        if not plugin_paths:
            errors.append("%s is absent" % pattern)
        for path in plugin_paths:
            plugin_errors = loader.trace_load_errors(path)
            if plugin_errors:
                errors += ["%s: %s" % (os.path.basename(path), line) for line in plugin_errors]
            else:
                needed = elf.read_dynamic_entries(path)["needed"]
                to_load += [(soname, [path]) for _, soname in _select_cuda_libraries(needed)]

    for soname, loading_paths in to_load:
        try:
            loader.load_library(soname, loading_paths)
        except OSError as error:
            # The message starts with the file that failed. The image need not have a driver.
            failed_file = os.path.basename(str(error).partition(":")[0])
            if not failed_file.startswith(loader.DRIVER_PREFIXES):
                errors.append(str(error))
    return errors


def _select_cuda_libraries(paths):
    # type: (Sequence[str]) -> Iterator[Tuple[str, str]]
    """Yield the short name, such as "cublas", and the path of each CUDA library among the paths."""
    for path in paths:
        match = _CUDA_LIBRARY.match(os.path.basename(path))
        if match:
            yield match.group(1), path


def _load_and_describe(name, soname_or_path, expected_path):
    # type: (str, str, Optional[str]) -> Dict[str, Any]
    """Load a CUDA library, and return its version and the path of each copy that is loaded.

    If loading fails, return the dynamic loader's message as ``error`` instead. ``name`` is a short
    name such as "cublas". ``expected_path`` is where the library's package installed it, if that is
    known.
    """
    try:
        version = library_versions.query_version(name, ctypes.CDLL(soname_or_path))
    except (OSError, AttributeError) as error:
        return {"name": name, "own": expected_path, "error": str(error)}
    # libcudart.so.12 and libcudart.so.12.2.140 are two copies; libcudart.so.13 is another library.
    prefix = os.path.basename(soname_or_path) + "."
    copies = []
    for path in sorted(loader.list_mapped_files()):
        if path == expected_path or (os.path.basename(path) + ".").startswith(prefix):
            copies.append(path)
    return {"name": name, "own": expected_path, "version": version, "loaded": copies}
