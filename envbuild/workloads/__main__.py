"""Run this folder as a package, wherever it is and whatever it is called."""

import importlib
import os
import sys

if __name__ == "__main__":
    parent, name = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    sys.path[0] = parent
    command_line = importlib.import_module(name + ".command_line")
    # Submodules are found through the package. Nothing else may be imported from its parent.
    del sys.path[0]
    sys.exit(command_line.main(sys.argv[1:]))
