#!/bin/sh
# Usage: wheels.sh LAYER PLACE
# Installs exactly a layer's wheels, each checked against its hash. PLACE is /opt/env, the image's
# Python, or a plain folder. The wheels lie in the layer's folder or among the downloads.
here=$(dirname "$0")
. "$here/sources.sh"
layer=$1 place=$2

if [ -x "$place/bin/python" ]; then
    set -- --python "$place/bin/python"
    site=$("$place/bin/python" -S -c 'import os; print(os.path.dirname(os.__file__))')/site-packages
else
    set -- --python "$here/python/bin/python" --target "$place"
    site=$place
fi
if [ -d "$downloads" ]; then set -- "$@" --find-links "$downloads"; fi

install() {
    "$here/packages/bin/uv" pip install "$@" --no-config --cache-dir "$scratch/uv" --color never \
        --no-deps --require-hashes --only-binary :all: --no-index --find-links "$layer"
}
install "$@" -r "$layer/requirements.txt"

# Where wheels hold the same file, the last by name wins.
"$here/python/bin/python" -S "$here/overlaps.py" "$layer/requirements.txt" "$site" >"$scratch/again"
while IFS= read -r line; do
    printf '%s\n' "$line" | install "$@" --reinstall -r -
done <"$scratch/again"

# A package that opens cuBLAS by name finds NVIDIA's wheels only through the loader.
# The framework's own are listed in 00-envbuild-cuda.conf, and so come first.
if [ "$site" != "$place" ] && grep -q '^nvidia-' "$layer/requirements.txt" && [ -d "$site/nvidia" ]; then
    mkdir -p /etc/ld.so.conf.d
    find "$(realpath "$site/nvidia")" -type d -name lib | sort >/etc/ld.so.conf.d/01-envbuild-packages.conf
    ldconfig
    rm -f /var/cache/ldconfig/aux-cache
fi

if [ "$site" != "$place" ]; then compile_bytecode; fi
settle
