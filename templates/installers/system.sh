#!/bin/sh
# Usage: system.sh
# Adds to the base image what every image needs: a C++ compiler, and folders that any user can write to.
here=$(dirname "$0")
command -v g++ || sh "$here/apt.sh" ca-certificates g++ || exit
. "$here/sources.sh"

mkdir -p /home/user /work
chmod 1777 /home/user /work
finish_step
