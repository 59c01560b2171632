#!/bin/sh
# Usage: system.sh [--downloaded]
# Adds to the base image what every image needs: a C++ compiler, and folders that any user can write to.
# With --downloaded, the packages are the locked ones from the download stage. Otherwise apt chooses.
here=$(dirname "$0")
if [ "$#" -gt 0 ]; then
    sh "$here/apt.sh" --downloaded || exit
else
    command -v g++ || sh "$here/apt.sh" ca-certificates g++ || exit
fi
. "$here/sources.sh"

mkdir -p /home/user /work
chmod 1777 /home/user /work
finish_step
