"""Run in an image, on any Python: prints how many modules it has, and those with no valid bytecode.

It asks Python's own import system wherever that can be asked without running the module.
"""
# ruff: noqa: UP036

import json
import os
import re
import struct
import sys

sys.dont_write_bytecode = True

if sys.version_info[0] == 2:
    import imp

    def is_valid(path):
        header = imp.get_magic() + struct.pack("<I", int(os.stat(path).st_mtime))
        return os.path.exists(path + "c") and open(path + "c", "rb").read(8) == header

else:
    from importlib.machinery import SourceFileLoader

    class Loader(SourceFileLoader):
        def source_to_code(self, *_, **__):
            return None

    def is_valid(path):
        return Loader("module", path).get_code("module") is not None


def compiles(path):
    try:
        with open(path, "rb") as file:
            return bool(compile(file.read(), path, "exec", dont_inherit=True))
    except (SyntaxError, ValueError, TypeError):
        return False


tests = {"test", "tests", "idle_test"}
rare = re.compile(r"/(numpy/f2py|sympy/(physics|polys/benchmarks|stats))(/|$)")
paths = [
    os.path.join(folder, name)
    for folder, _, names in os.walk(os.path.dirname(os.__file__))
    for name in names
    if name.endswith(".py") and not tests & set(folder.split("/")) and not rare.search(folder)
]
print(json.dumps([len(paths), [path for path in paths if not is_valid(path) and compiles(path)]]))
