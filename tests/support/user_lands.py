"""Root file systems of other Linux distributions, in which an ordinary account runs envbuild.

The tests use only Debian's and conda-forge's packages. So each Ubuntu is the Debian release that it
was made from, with Ubuntu's identity and its kind of apt sources, and without Debian's keyring.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from envbuild.indexes.debian.mirrors import find_debian_mirror
from envbuild.indexes.settings import Sources
from tests.support import daemons
from tests.support.accounts import REPOSITORY, UID, account_variables
from tests.support.user import User

PYTHON = f"python={sys.version_info.major}.{sys.version_info.minor}"
_NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")


def conda_prefix(folder, *specs):
    daemons.need(shutil.which("micromamba"), "micromamba")
    command = ["micromamba", "create", "--quiet", "--yes", "--no-rc", "--channel=conda-forge"]
    subprocess.run([*command, f"--prefix={folder}", *specs], check=True, capture_output=True)
    return folder


def debian_mirror():
    return find_debian_mirror(Sources.discover()).main


def like_ubuntu(root, version, codename, debian_suite, server):
    """``server`` stands for Ubuntu's archive, and for a vendor's whose URL ends in /debian."""
    daemons.need(shutil.which("mmdebstrap"), "mmdebstrap")
    mirror = debian_mirror()
    command = ["mmdebstrap", "--quiet", "--variant=apt", "--dpkgopt=force-unsafe-io"]
    subprocess.run(
        [*command, "--include=python-apt-common", debian_suite, root, mirror], check=True
    )
    # Ubuntu has this list, which is where envbuild learns of Debian's archive.
    [template] = root.glob("usr/share/python-apt/templates/[Dd]ebian.info")
    template.write_text(re.sub(r"(?m)^BaseURI: .*", f"BaseURI: {mirror}/", template.read_text()))
    (root / "usr/lib/os-release").write_text(
        f'ID=ubuntu\nID_LIKE=debian\nVERSION_ID="{version}"\nVERSION_CODENAME={codename}\n'
    )
    (root / "etc/apt/sources.list").write_text(
        f"deb http://{server}/ubuntu {codename} main\n"
        f"deb http://{server}/vendor/debian stable main\n"
    )
    for folder in ("usr/share/keyrings", "etc/apt/trusted.gpg.d"):
        for keyring in (root / folder).glob("debian-*"):
            keyring.unlink()


def without_apt(root, tools):
    """AlmaLinux 8's glibc, as conda-forge packages it, and a shell. There is no package manager."""
    conda_prefix(tools, "sysroot_linux-64=2.28", "libgcc", "bash", "coreutils")
    shutil.copytree(tools / "x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    shutil.copy(tools / "lib/libgcc_s.so.1", root / "lib64")
    (tools / "bin/sh").symlink_to("bash")
    (root / "etc").mkdir()
    (root / "etc/nsswitch.conf").write_text("hosts: files dns\n")
    (root / "usr").mkdir()
    for name in ("bin", "usr/bin"):
        (root / name).symlink_to(tools / "bin")


def enter(root, home, python_prefix):
    """The account, with ``root`` as its root folder. It sees the folder that contains its home."""
    for file in map(Path, filter(os.path.exists, _NETWORK_FILES)):
        copy = root / file.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    (root / "tmp").mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    script = [f"mount --bind {root} {root}"]
    for folder in ("/dev", "/proc", "/sys", home.parent, REPOSITORY, sys.prefix):
        source, target = shlex.quote(str(folder)), shlex.quote(f"{root}{folder}")
        script.append(f"mkdir -p {target}; mount --rbind {source} {target}")
    # The kernel gives no user namespace to a process in a plain chroot.
    script += [f"cd {root}", "mount --move . /"]
    chroot = f"{shutil.which('chroot')} --userspec={UID}:{UID} --groups={UID}"
    script.append(f'exec {chroot} . /usr/bin/env --chdir={home}/work "$@"')
    libraries = [str(REPOSITORY), *(path for path in sys.path if "site-packages" in path)]
    env = account_variables(home) | {"PATH": "/usr/bin", "PYTHONPATH": os.pathsep.join(libraries)}
    launcher = ("unshare", "--mount", "sh", "-ec", "\n".join(script), "sh")
    return User(env, home / "work", program=(*launcher, python_prefix / "bin/python", "-menvbuild"))
