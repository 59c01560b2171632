#!/bin/sh
# Usage: toolkit.sh LAYER
# Installs a layer's conda packages in /opt/cudatoolkit, and registers their libraries with ldconfig.
here=$(dirname "$0")
. "$here/sources.sh"

PYTHONPATH="$here/packages" "$here/python/bin/python" -B "$here/conda.py" "$1/conda.txt" /opt/cudatoolkit

if [ -d /opt/cudatoolkit/cuda-compat ]; then
    # NVIDIA's container toolkit looks here, and uses this driver only if the host's is older.
    mkdir -p /usr/local/cuda/compat
    cp -a /opt/cudatoolkit/cuda-compat/. /usr/local/cuda/compat
fi
if [ -d /opt/cudatoolkit/lib ]; then
    mkdir -p /etc/ld.so.conf.d
    echo /opt/cudatoolkit/lib >/etc/ld.so.conf.d/00-envbuild-cudatoolkit.conf
    ldconfig
    rm -f /var/cache/ldconfig/aux-cache
fi
finish_step
