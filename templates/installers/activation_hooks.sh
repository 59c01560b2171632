#!/bin/sh
# Usage: activation_hooks.sh
# Installs the entry point that activates the conda environment. `docker exec`, `--entrypoint` and
# `apptainer exec` skip an entry point, so bash, Python and Apptainer each get a hook that runs it.
here=$(dirname "$0")
. "$here/sources.sh"

install -m 755 "$here/activate.sh" /opt/envbuild/activate

# BASH_ENV names this file, for scripts and `bash -c`.
cat >/opt/envbuild/activate.sh <<'END'
if [ -z "${ENVBUILD_ACTIVATED:-}" ]; then eval "$(/opt/envbuild/activate --print)"; fi
END
echo '. /opt/envbuild/activate.sh' >>/etc/bash.bashrc
mkdir -p /etc/profile.d /.singularity.d/env
cp /opt/envbuild/activate.sh /.singularity.d/env/85-envbuild.sh
# /etc/profile resets PATH, even in an environment that is already active.
cat >/etc/profile.d/envbuild.sh <<'END'
eval "$(/opt/envbuild/activate --print)"
END

site=$(/opt/env/bin/python -S -c 'import os; print(os.path.dirname(os.__file__))')/site-packages
cp "$here/activate_python.py" "$site/_envbuild_activate.py"
echo 'import os; "ENVBUILD_ACTIVATED" in os.environ or __import__("_envbuild_activate")' \
    >"$site/00-envbuild-activate.pth"
compile_bytecode
finish_step
