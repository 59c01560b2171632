"""List the files of this Python and of each framework in it. Usage: MODULES_AS_JSON OUTPUT"""

import json
import os
import re
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec

_CUDA_PACKAGE = re.compile(r"(nvidia|cuda|jax-cuda\d+)-")
_UNNEEDED_FOLDERS = re.compile(r"(site|dist)-packages|tests?|idlelib|ensurepip|config-.*")


def normalize(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def list_python_files():
    files = [sys.executable, os.path.join(sys.prefix, "pyvenv.cfg")]
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if not _UNNEEDED_FOLDERS.fullmatch(name)]
        files += [os.path.join(folder, name) for name in names if ".opt-" not in name]
    # Some distributions keep the compiled modules apart from the others.
    for folder in sys.path:
        if folder.endswith("lib-dynload") and os.path.isdir(folder):
            files += [os.path.join(folder, name) for name in os.listdir(folder)]
    return [path for path in files if os.path.isfile(path)]


def add_with_dependencies(name, packages, found):
    """Add a package to ``found`` with all that it needs. Of its extras, only CUDA's count."""
    if name in found or name not in packages:
        return
    found.add(name)
    for requirement in packages[name].requires or ():
        needed = normalize(re.match(r"[\w.-]+", requirement)[0])
        if "extra" not in requirement.partition(";")[2] or _CUDA_PACKAGE.match(needed):
            add_with_dependencies(needed, packages, found)


def describe_framework(module, packages):
    # The workloads take their answers from NumPy.
    names = {"numpy"} & set(packages)
    for name, package in packages.items():
        if f"\n{module}/__init__.py," in "\n" + (package.read_text("RECORD") or ""):
            add_with_dependencies(name, packages, names)
    files = []
    for name in names:
        files += [os.path.normpath(file.locate()) for file in packages[name].files or ()]
    files = sorted(filter(os.path.isfile, files))
    return {"packages": sorted(names), "files": files, "size": sum(map(os.path.getsize, files))}


def main(modules, output):
    packages = {}
    for package in metadata.distributions():
        packages.setdefault(normalize(package.metadata["Name"] or ""), package)
    frameworks = {}
    for name, module in json.loads(modules).items():
        spec = find_spec(module)
        # A bare folder of that name is no framework.
        if spec and spec.origin:
            frameworks[name] = describe_framework(module, packages)
    with open(output, "w") as file:
        json.dump({"python": list_python_files(), "frameworks": frameworks}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
