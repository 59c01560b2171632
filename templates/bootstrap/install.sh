#!/bin/sh
# Installs the packages in this folder with dpkg, and removes the folder. Their files are already
# unpacked, so that dpkg and their scripts can run. The same packages give the same files.
set -eu
umask 022
here=$(dirname "$0")
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive LC_ALL=C TZ=UTC
export SOURCE_DATE_EPOCH=1686355200
# debconf is written in Perl, which otherwise orders a hash's keys at random.
export PERL_HASH_SEED=0

# An interrupted bootstrap is thrown away, so syncing files to disk protects nothing.
run_dpkg() { dpkg --force-unsafe-io --log=/dev/null "$@"; }

# As in Debian's own images, installing a package starts no service.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

# The packages' scripts need awk, the system's users and its folders before anything is installed.
ln -s mawk /usr/bin/awk
: >/var/lib/dpkg/status
for name in base-passwd base-files dpkg libc6 perl-base; do
    run_dpkg --force-depends --install "$here/${name}"_*.deb
done
rm /usr/bin/awk
for name in mawk debconf; do
    run_dpkg --force-depends --install "$here/${name}"_*.deb
done
run_dpkg --force-depends --skip-same-version --unpack "$here"/*.deb
run_dpkg --configure --pending
apt-get check -qq -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=

# The image must not name this machine's mirror. apt's example names Debian's own servers.
grep '^deb ' /usr/share/doc/apt/examples/sources.list >/etc/apt/sources.list
rm -rf "$here" /usr/share/locale/*/ /var/cache/debconf/*-old /var/lib/dpkg/*-old
rm -f /var/cache/ldconfig/aux-cache /var/log/alternatives.log
# The engine mounts some files and folders, whose times cannot be set.
find / -xdev -newermt "@$SOURCE_DATE_EPOCH" -exec touch -h -d "@$SOURCE_DATE_EPOCH" {} + 2>/dev/null || :
