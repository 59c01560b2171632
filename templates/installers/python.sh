#!/bin/sh
# Usage: python.sh LAYER
# Installs a layer's conda packages in /opt/env, and links the CUDA libraries of /opt/cuda into it.
here=$(dirname "$0")
. "$here/sources.sh"

PYTHONPATH="$here/packages" "$here/python/bin/python" -B "$here/conda.py" "$1/conda.txt" /opt/env
compile_bytecode

if [ -d /opt/cuda ]; then
    # Frameworks look for these wheels in site-packages. Everything else uses the dynamic loader.
    site=$(/opt/env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    ln -s /opt/cuda/* "$site"
    mkdir -p /etc/ld.so.conf.d
    find /opt/cuda -type d -name lib | sort >/etc/ld.so.conf.d/00-envbuild-cuda.conf
    ldconfig
    rm -f /var/cache/ldconfig/aux-cache
fi
finish_step
