"""Check that an installed conda package can be used: its programs and CUDA plugins must load."""

import os
import re
import sys

from . import distributions, elf, loader

MYPY = False
if MYPY:
    from typing import Any, Dict, List

_NVIDIA_LIBRARY = re.compile(r"lib(cu(?!rl|ps)|nv|nccl|npp)")


def find_conda_records(package):
    # type: (str) -> List[Dict[str, Any]]
    """Return the records that hold a conda package's files, or none if it is not installed.

    A package with no files stands for its dependencies of a similar name, as ``matplotlib`` does
    for ``matplotlib-base``, and ``opencv`` for ``py-opencv``.
    """
    records = {}
    for record in distributions.read_conda_records(sys.prefix):
        records[distributions.normalise_name(record["name"])] = record
    package = distributions.normalise_name(package)
    if package not in records:
        return []
    found = [records[package]]
    if not records[package]["files"]:
        for dependency in records[package].get("depends", ()):
            name = distributions.normalise_name(dependency.split()[0])
            if name in records and package in name:
                found.append(records[name])
    return found


def check_conda_binaries(records):
    # type: (List[Dict[str, Any]]) -> Dict[str, Any]
    """Check that the dynamic loader finds all that the packages' programs and CUDA plugins need.

    Nothing is run. Return the ``programs`` that would start, and the loader's errors about the
    others as ``unloadable``. Raise OSError if no program would start, or if a post-link script
    failed in the build.
    """
    programs = []
    program_errors = []
    plugin_errors = []
    for record in records:
        if record.get("post_link_status"):
            raise OSError(
                "the post-link script of %s failed in the build, where it has no network"
                % record["name"]
            )
        for file in record["files"]:
            is_program = os.path.dirname(file) == "bin"
            if not is_program and not distributions.is_shared_library(file):
                continue
            path = os.path.realpath(os.path.join(sys.prefix, file))
            # A script or a static program needs no library.
            needed = elf.read_dynamic_entries(path)["needed"]
            if not needed or not (is_program or any(map(_NVIDIA_LIBRARY.match, needed))):
                continue
            name = os.path.basename(file)
            errors = loader.trace_load_errors(path)
            if not is_program:
                plugin_errors += [
                    "%s: %s" % (name, error) for error in errors if _NVIDIA_LIBRARY.match(error)
                ]
            elif errors:
                program_errors.append("%s: %s" % (name, errors[0]))
            else:
                programs.append(name)
    if program_errors and not programs:
        raise OSError(program_errors[0])
    return {"programs": sorted(programs), "unloadable": program_errors + plugin_errors}
