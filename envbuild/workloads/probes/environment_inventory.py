"""List the packages of an environment that has no lock, and guess which ones the user requested."""

import os
import sys

from . import binaries, distributions, extensions, package_files

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional, Sequence, Set

    from .package_files import Owner


def describe_environment(framework_modules):
    # type: (Sequence[Any]) -> Dict[str, Any]
    """List the installed packages with their versions. This is the probe named "census".

    The result also says which packages the user seems to have requested, which have GPU code or a
    framework's extension, and which libraries come from NVIDIA's packages. ``framework_modules``
    has the ``NAME_smoke`` module of each installed framework.
    """
    owners = package_files.find_library_owners()
    existing_paths = [path for path in owners if os.path.isfile(path)]
    compiled_packages = set()  # type: Set[str]
    for library in binaries.read_gpu_libraries(existing_paths):
        package, _ = owners[library["path"]][0]
        compiled_packages.add(package)
    for module in framework_modules:
        compiled_packages.update(extensions.find_extensions(module))

    nvidia_libraries = []
    for path, file_owners in sorted(owners.items()):
        packages = [name for name, _size in file_owners]
        if any(distributions.is_nvidia_package(name) for name in packages):
            writer = _find_owner_by_size(path, file_owners)
            nvidia_libraries.append({"path": path, "packages": packages, "own": writer})

    return {
        "python": "%d.%d" % sys.version_info[:2],
        "versions": _read_package_versions(),
        "conda": _list_conda_packages(),
        "named": _list_requested_packages(),
        "compiled": sorted(compiled_packages),
        "nvidia": nvidia_libraries,
    }


def _read_package_versions():
    # type: () -> Dict[str, str]
    versions = {}
    for record in distributions.read_conda_records(sys.prefix):
        versions[record["name"]] = record.get("version", "")
    # In reverse, so that the first copy on the import path overrides the others.
    for name, version, _ in reversed(list(distributions.list_wheels())):
        versions[name] = version
    return versions


def _list_conda_packages():
    # type: () -> List[str]
    """Return the names of the conda packages, and of the Python distributions in them."""
    names = [record["name"] for record in distributions.read_conda_records(sys.prefix)]
    for name, _version, dist_info in distributions.list_wheels():
        if _read_installer(dist_info) == "conda":
            names.append(name)
    return sorted(set(names))


def _list_requested_packages():
    # type: () -> List[str]
    """Guess which packages the user installed on purpose, and not only as dependencies.

    They are the packages that pip marked with a REQUESTED file, and those that no other package
    requires.
    """
    installed = {name for name, _ in distributions.list_unrecorded_packages()}
    required = set()  # type: Set[str]
    requested = set()
    for name, _version, dist_info in distributions.list_wheels():
        installed.add(name)
        for requirement, _text in distributions.read_wheel_requirements(dist_info):
            required.add(requirement)
        if _was_requested_with_pip(dist_info):
            requested.add(name)
    return sorted(requested | (installed - required))


def _was_requested_with_pip(dist_info):
    # type: (str) -> bool
    # uv writes REQUESTED for every package, so that file means something only from pip.
    is_marked = os.path.exists(os.path.join(dist_info, "REQUESTED"))
    return is_marked and _read_installer(dist_info) == "pip"


def _read_installer(dist_info):
    # type: (str) -> Optional[str]
    try:
        with open(os.path.join(dist_info, "INSTALLER")) as file:
            return file.read().strip()
    except EnvironmentError:
        return None


def _find_owner_by_size(path, file_owners):
    # type: (str, Sequence[Owner]) -> Optional[str]
    """Return which of the packages that install a file wrote the copy that is now at ``path``.

    ``file_owners`` has each package's name, with the size that it records for the file. Return the
    first package whose size matches the file, or None if there is no match.
    """
    if not os.path.isfile(path):
        return None
    size = os.path.getsize(path)
    for name, recorded_size in file_owners:
        if recorded_size == size:
            return name
    return None
