"""Import a framework, and report on it and on the CUDA libraries that it loads."""

from . import binaries, cudnn_parts, loaded_libraries, loader

MYPY = False
if MYPY:
    from typing import Any, Dict


def describe_framework(module, plan, is_stubbed):
    # type: (Any, Dict[str, Any], bool) -> Dict[str, Any]
    """Import a framework, and report its version, its CUDA libraries and any loading errors.

    ``module`` is the framework's ``NAME_smoke`` module, and ``plan`` is the value of ``--plan``.
    ``is_stubbed`` says whether a stub of libcuda was loaded in place of the driver.
    ``envbuild.verification`` reads the result as an ``ImportReport``.
    """
    facts = module.describe()
    # Look for loading errors first. The later steps load more libraries, and a library that is
    # already loaded is found even if the framework could not find it.
    load_errors = loaded_libraries.find_load_errors(
        plugins=facts.get("plugins", ()),
        sonames=facts.get("sonames", ()),
        openers=facts.get("openers", ()),
    )
    if plan.get("locked"):
        toolkit = plan.get("toolkit")
        libraries = loaded_libraries.load_installed_libraries(toolkit, plan.get("sonames", ()))
    else:
        libraries = loaded_libraries.describe_loaded_libraries()

    parts = cudnn_parts.describe_loaded_cudnn_parts()
    part_paths = {part["path"] for part in parts if part["path"]}
    used_paths = sorted(loader.list_mapped_files() | part_paths)
    return dict(
        facts,
        unmet=list(facts.get("unmet", ())) + load_errors,
        libraries=libraries,
        cudnn_parts=parts,
        binaries=binaries.read_gpu_libraries(used_paths),
        stubbed=is_stubbed,
        summary=facts["version"],
    )
