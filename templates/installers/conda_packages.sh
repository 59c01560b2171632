#!/bin/sh
# Usage: conda_packages.sh LAYER [--post-link]
# Adds a layer's conda packages to /opt/env. With --post-link, it then runs the post-link scripts of
# all the packages there, which may need any other package.
here=$(dirname "$0")
. "$here/sources.sh"

PYTHONPATH="$here/packages" "$here/python/bin/python" -B "$here/conda.py" "$1/conda.txt" /opt/env
if [ "${2:-}" = --post-link ]; then
    PYTHONPATH="$here/packages" "$here/python/bin/python" -B "$here/post_link.py" /opt/env
fi
# The CUDA libraries are installed before Python.
if [ -x /opt/env/bin/python ]; then compile_bytecode; fi
finish_step
