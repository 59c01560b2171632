#!/bin/sh
# Usage: wheels.sh LAYER PREFIX
# Installs exactly a layer's wheels, each checked against its hash. PREFIX is /opt/env, the image's
# Python, or a plain folder. The wheels are in the layer's folder or among its downloads.
here=$(dirname "$0")
. "$here/sources.sh"
layer=$1 prefix=$2

if [ -x "$prefix/bin/python" ]; then
    set -- --python "$prefix/bin/python"
    site=$("$prefix/bin/python" -S -c 'import os; print(os.path.dirname(os.__file__))')/site-packages
else
    set -- --python "$here/python/bin/python" --target "$prefix"
    site=$prefix
fi
if [ -d "$downloads" ]; then set -- "$@" --find-links "$downloads"; fi

install() {
    "$here/packages/bin/uv" pip install "$@" --no-config --cache-dir "$scratch/uv" --color never \
        --no-deps --require-hashes --only-binary :all: --no-index --find-links "$layer"
}
install "$@" -r "$layer/requirements.txt"

# If several wheels contain the same path, reinstall them in order of name, so that the last wins.
"$here/python/bin/python" -S "$here/overlaps.py" "$layer/requirements.txt" "$site" >"$scratch/overlapping"
while IFS= read -r line; do
    printf '%s\n' "$line" | install "$@" --reinstall -r -
done <"$scratch/overlapping"

# A package that opens cuBLAS by name finds NVIDIA's wheels only through the dynamic loader.
# The framework's own libraries are listed in 00-envbuild-cuda.conf, and so come first.
if [ "$site" != "$prefix" ] && grep -q '^nvidia-' "$layer/requirements.txt" && [ -d "$site/nvidia" ]; then
    mkdir -p /etc/ld.so.conf.d
    find "$(realpath "$site/nvidia")" -type d -name lib | sort >/etc/ld.so.conf.d/01-envbuild-packages.conf
    ldconfig
    rm -f /var/cache/ldconfig/aux-cache
fi

if [ "$site" != "$prefix" ]; then compile_bytecode; fi
finish_step
