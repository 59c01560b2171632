#!/bin/bash -p
# Usage: activate COMMAND...   Runs a command in the activated conda environment, /opt/env.
#        activate --print      Prints the shell commands that activate it.
#
# A variable that is already set keeps its value, unless an activation script only adds to it.
# So `docker run -e` and the project's own variables win over the packages' defaults.
# With -p, bash does not read BASH_ENV, which would run this script again.
# The packages' scripts run in this shell, so the names here start with envbuild_.

# The project's variables are set with these two. See envbuild/image/activation.py.
envbuild_default() {
    if [ -z "${!1+set}" ]; then export "$1=$2"; fi
}
envbuild_prepend() {
    if [[ ":${!1-}:" != *":$2:"* ]]; then export "$1=$2${!1:+:${!1}}"; fi
}

# Whether the list $2, of paths or of flags, has all of $1.
envbuild_contains() {
    [[ ":$2:" == *[:\ ]"$1"[:\ ]* ]]
}

# Prints the environment as shell commands. A value in envbuild_chosen wins over a replacement.
envbuild_exports() {
    set +eux
    unset IFS
    # Apptainer's built-in shell would keep the backslash of the usual '\'' in an assignment.
    local name old new quote="'\"'\"'"
    for name in $(compgen -e); do
        # Apptainer's own variables are read-only.
        case $name in _ | PWD | OLDPWD | SHLVL | APPTAINER_* | SINGULARITY_*) continue ;; esac
        old=${envbuild_chosen[$name]-} new=${!name}
        if [ -n "$old" ] && ! envbuild_contains "$old" "$new"; then new=$old; fi
        printf "export %s='%s'\n" "$name" "${new//\'/"$quote"}"
    done
}

# Each script has a subshell, so one that stops on an error loses only its own remaining lines.
envbuild_run_script() (
    exec 3>&1 >&2 </dev/null
    trap 'envbuild_exports >&3' EXIT
    # shellcheck disable=SC1090
    . "$1"
    # The script may have replaced the trap.
    envbuild_exports >&3
)

envbuild_print() (
    export ENVBUILD_ACTIVATED=1 CONDA_PREFIX=/opt/env
    envbuild_prepend PATH /opt/env/bin
    if [ -f /opt/envbuild/layers/activation.txt ]; then . /opt/envbuild/layers/activation.txt; fi

    declare -A envbuild_chosen
    for envbuild_name in $(compgen -e); do
        envbuild_chosen[$envbuild_name]=${!envbuild_name}
    done
    for envbuild_script in /opt/env/etc/conda/activate.d/*.sh; do
        if [ -f "$envbuild_script" ]; then eval "$(envbuild_run_script "$envbuild_script")"; fi
    done
    envbuild_exports
)

if [ "${1-}" = --print ]; then
    envbuild_print
    exit
fi
if [ -z "${ENVBUILD_ACTIVATED-}" ]; then eval "$(envbuild_print)"; fi
exec -- "$@"
