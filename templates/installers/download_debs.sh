#!/bin/sh
# Usage: download_debs.sh FOLDER LISTING
# Puts the locked Debian packages that this image lacks into FOLDER. See download_debs.py.
here=$(dirname "$0")
. "$here/sources.sh"

if ! grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    echo "error: the lock's packages are for Debian 12. Name any other base image with --base." >&2
    exit 1
fi
if [ -n "${APT_PROXY:-}" ]; then
    export http_proxy="$APT_PROXY"
fi
# The slim Debian image has no CA certificates.
export SSL_CERT_FILE="${SSL_CERT_FILE:-$here/python/ssl/cacert.pem}"
NO_INDEX=1 PYTHONPATH="$here/packages" "$here/python/bin/python" -B "$here/download_debs.py" "$2" "$1"
finish_step
