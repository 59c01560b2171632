#!/bin/sh
# Usage: apt.sh PACKAGE...
# Installs Debian packages, from the user's mirror if there is one, and leaves no lists or logs.
# With DOWNLOAD_TO=FOLDER it only downloads them, with their dependencies, into that folder.
# `apt.sh --downloaded` installs the files of a download stage, and contacts no mirror.
. "$(dirname "$0")/sources.sh"

if ! command -v apt-get >/dev/null; then
    echo "error: the base image has no apt-get, so it must already have these packages: $*" >&2
    exit 1
fi

. /etc/os-release
export APT_CONFIG="$scratch/apt.conf" DEBIAN_FRONTEND=noninteractive
# debconf is written in Perl, which otherwise orders a hash's keys at random.
export PERL_HASH_SEED=0
mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial" "$scratch/log"
cat >"$APT_CONFIG" <<EOF
Dir::State::Lists "$scratch/lists";
Dir::Cache "$scratch/cache";
Dir::Log "$scratch/log";
Acquire::Languages "none";
Acquire::Retries "3";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
APT::Cmd::Pattern-Only "true";
APT::Update::Error-Mode "any";
Dpkg::Options:: "--log=/dev/null";
// An interrupted step is thrown away, so syncing each file to disk protects nothing.
Dpkg::Options:: "--force-unsafe-io";
Dpkg::Options:: "--force-confold";
Dpkg::Use-Pty "false";
EOF
if [ -n "${SSL_CERT_FILE:-}" ]; then
    echo "Acquire::https::CaInfo \"$SSL_CERT_FILE\";" >>"$APT_CONFIG"
fi
if [ -n "${APT_PROXY:-}" ]; then
    export http_proxy="$APT_PROXY"
fi
if [ -n "${APT_MIRROR:-}" ] && [ "$ID" = debian ]; then
    {
        printf 'deb %s %s main\n' "$APT_MIRROR" "$VERSION_CODENAME"
        if [ -n "${APT_SECURITY_MIRROR:-}" ]; then
            printf 'deb %s %s-security main\n' "$APT_SECURITY_MIRROR" "$VERSION_CODENAME"
        fi
    } >"$scratch/sources.list"
    echo "Dir::Etc::SourceList \"$scratch/sources.list\"; Dir::Etc::SourceParts \"-\";" >>"$APT_CONFIG"
fi

if [ "$1" = --downloaded ]; then
    # The folder is empty if the base image already has every package.
    set -- "$downloads"/*.deb
    if [ -f "$1" ]; then apt-get install -q -y --allow-downgrades -- "$@"; fi
elif [ -n "${DOWNLOAD_TO:-}" ]; then
    apt-get update -q
    apt-get install -q -y --download-only -- "$@"
    mkdir -p "$DOWNLOAD_TO"
    find "$scratch/cache/archives" -maxdepth 1 -name '*.deb' -exec mv -t "$DOWNLOAD_TO" {} +
else
    apt-get update -q
    apt-get install -q -y -- "$@"
fi
rm -f /var/cache/ldconfig/aux-cache /var/log/alternatives.log
# When setup.sh calls this script, the installers' Python does not exist yet.
if [ -d "$(dirname "$0")/python" ]; then finish_step; fi
