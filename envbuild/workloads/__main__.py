"""Start the command line when this folder is run as a program: ``python FOLDER``.

The folder may have been copied to any place, under any name.
"""

import importlib
import os
import sys

if __name__ == "__main__":
    parent, name = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    sys.path[0] = parent
    command_line = importlib.import_module(name + ".command_line")
    # Take the parent folder off the import path, so that its other contents cannot be imported by
    # accident. This package's submodules are still found.
    del sys.path[0]
    sys.exit(command_line.main(sys.argv[1:]))
