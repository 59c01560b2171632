#!/bin/sh
# Usage: wheels.sh LAYER PLACE [VARIANT]
# Installs exactly a layer's wheels, each checked against its hash. PLACE is /opt/env, the image's
# Python, or a plain folder. VARIANT, such as cu126, adds that part of PyTorch's own index.
# A wheel that lies in the layer's folder is not downloaded.
here=$(dirname "$0")
. "$here/sources.sh"
layer=$1 place=$2 variant=${3:-}

if [ -x "$place/bin/python" ]; then
    # Compiled now, because a container's user cannot write bytecode there later.
    set -- --python "$place/bin/python"
    if [ -d "$place/lib/python3.6" ]; then
        # uv's way of compiling needs 3.7.
        uncompiled=$place/lib/python3.6/site-packages
    else
        set -- "$@" --compile-bytecode
    fi
else
    set -- --python "$here/python/bin/python" --target "$place"
fi
if [ -n "${NO_INDEX:-}" ]; then
    set -- "$@" --no-index
elif [ -n "$variant" ] && [ -z "${TORCH_INDEX:-}" ]; then
    set -- "$@" --torch-backend "$variant"
elif [ -n "$variant" ] && [ "${TORCH_INDEX#file:}" = "$TORCH_INDEX" ]; then
    root=${TORCH_INDEX%/}
    export UV_INDEX="${UV_INDEX:+$UV_INDEX }${root%/"$variant"}/$variant"
fi

export UV_FIND_LINKS="$layer${UV_FIND_LINKS:+,$UV_FIND_LINKS}" UV_HTTP_TIMEOUT=120
"$here/packages/bin/uv" pip install "$@" --no-config --cache-dir "$scratch/uv" --color never \
    --no-deps --require-hashes --only-binary :all: --index-strategy unsafe-best-match \
    -r "$layer/requirements.txt"
if [ -n "${uncompiled:-}" ]; then
    # Like pip, this passes over files that a package ships for other Pythons.
    "$place/bin/python" -m compileall -qq "$uncompiled" || true
fi
