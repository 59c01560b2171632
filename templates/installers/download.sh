#!/bin/sh
# Usage: download.sh FOLDER LISTING [VARIANT]
# Downloads a layer's wheels or conda packages into FOLDER. See download.py.
here=$(dirname "$0")
. "$here/sources.sh"
folder=$1 listing=$2
shift 2

# The slim Debian image has no CA certificates.
export SSL_CERT_FILE="${SSL_CERT_FILE:-$here/python/ssl/cacert.pem}"
PYTHONPATH="$here/packages" "$here/python/bin/python" -B "$here/download.py" "$listing" "$folder" "$@"
finish_step
