#!/bin/sh
# Usage: pip.sh LAYER
# Installs wheels for Python 2, and source packages, with the image's own pip and hash checking.
# The files are in the layer's folder or among its downloads.
. "$(dirname "$0")/sources.sh"
layer=$1

# The positional parameters collect Python's arguments. pip installs itself from its own wheel.
set -- -m pip install
for wheel in "$layer"/pip-*.whl; do
    if [ -f "$wheel" ]; then set -- "$wheel/pip" install; fi
done
for source in "$layer"/*.tar.gz "$layer"/*.zip; do
    if [ -f "$source" ]; then set -- -m pip install --no-build-isolation; fi
done
if [ -d "$downloads" ]; then set -- "$@" --find-links "$downloads"; fi

export PATH="/opt/env/bin:$PATH" LANG=C.UTF-8 PIP_CONFIG_FILE=/dev/null PIP_ROOT_USER_ACTION=ignore
# Unlike the flag, this variable also reaches any pip that a setup.py starts.
export PIP_NO_INDEX=1
python "$@" --no-deps --require-hashes --find-links "$layer" --no-cache-dir \
    --disable-pip-version-check --progress-bar off --no-compile -r "$layer/requirements.txt"
compile_bytecode
finish_step
