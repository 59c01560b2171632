"""Debian's root filesystem from its packages, with an mmdebstrap that need not be installed."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from envbuild.engines.build_spec import EPOCH
from envbuild.indexes.apt_mirror import debian_mirror
from envbuild.indexes.download_errors import advice
from envbuild.indexes.installer_environment import ca_bundle
from envbuild.indexes.settings import Sources
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture, last_line, streamed

SUITE = "bookworm"
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
_HINT = "Check apt's sources or set ENVBUILD_APT_MIRROR, or name a base in ENVBUILD_BASE_IMAGE."

# The result names neither this machine nor its mirror: it gets the sources that apt ships as an
# example, which are Debian's own.
_TIDY = (
    'grep "^deb " "$1/usr/share/doc/apt/examples/sources.list" > "$1/etc/apt/sources.list"',
    'rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap" "$1/etc/hostname" "$1/etc/resolv.conf"',
    'rm -f "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"',
    'rm -rf "$1"/usr/share/locale/*/',
)


def bootstrap(folder: Path, sources: Sources) -> Path:
    """Write the filesystem as a tar file in ``folder``."""
    if not shutil.which("apt-get"):
        raise UnavailableError(
            "No registry offers the base image, and bootstrapping it needs a machine with apt.",
            "Set ENVBUILD_BASE_IMAGE to a copy of debian:bookworm-slim that the engine can get.",
        )
    archive = folder / "base.tar"
    # apt's settings cannot escape a quote or a newline, and mmdebstrap resolves links.
    parent = "/tmp" if re.search(r'["\n]', str(folder.resolve())) else folder
    with tempfile.TemporaryDirectory(prefix="envbuild-", dir=parent) as work:
        _run_mmdebstrap(archive, Path(work), sources)
    # Podman takes this for the time of the image, which goes into its id.
    os.utime(archive, (EPOCH, EPOCH))
    return archive


def _run_mmdebstrap(archive: Path, folder: Path, sources: Sources) -> None:
    mirror = debian_mirror()
    env = {**os.environ, **sources.proxies, "SOURCE_DATE_EPOCH": str(EPOCH), "LC_ALL": "C"}
    if mirror.proxy:
        env["http_proxy"] = mirror.proxy
    tools = _fetch_tools(folder, env, sources)
    command = [
        *("perl", str(tools / "usr/bin/mmdebstrap"), "--variant=apt", "--architectures=amd64"),
        *("--include=ca-certificates", f"--keyring={tools / _KEYRING}"),
        # A bootstrap that is cut short is thrown away whole, so syncing files protects nothing.
        "--dpkgopt=force-unsafe-io",
        *(f"--customize-hook={hook}" for hook in _TIDY),
    ]
    if bundle := ca_bundle(sources):
        authorities = shutil.copyfile(bundle, folder / "ca.pem")
        command.append(f'--aptopt=Acquire::https::CaInfo "{authorities}"')
    command += [SUITE, str(archive)]
    # With no mirror named, mmdebstrap uses Debian's own.
    command += [f"deb {mirror.main} {SUITE} main"] if mirror.main else []
    command += [f"deb {mirror.security} {SUITE}-security main"] if mirror.security else []
    with streamed(command, env) as process:
        output = process.communicate()[0]
    if process.returncode != 0:
        raise _failure(output, sources)


def _fetch_tools(folder: Path, env: dict[str, str], sources: Sources) -> Path:
    """Unpack mmdebstrap and Debian's keys, leaving the machine's own apt state as it is."""
    tools = folder / "tools"
    for name in ("lists/partial", "cache/archives/partial"):
        (folder / name).mkdir(parents=True)
    (folder / "apt.conf").write_text(
        f'Dir::State::Lists "{folder}/lists"; Dir::Cache "{folder}/cache";\n'
        'APT::Sandbox::User "root"; Acquire::Languages "none";\n'
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    apt = ["apt-get", "-q", "-c", str(folder / "apt.conf")]
    # One broken third-party source fails the update, and leaves the others usable.
    update = capture([*apt, "update"], env)
    download = capture([*apt, "download", "mmdebstrap", "debian-archive-keyring"], env, cwd=folder)
    if download.returncode != 0:
        raise _failure(update.stderr + download.stderr, sources)
    for package in folder.glob("*.deb"):
        if (unpacked := capture(["dpkg-deb", "-x", package, tools])).returncode != 0:
            raise _failure(unpacked.stderr, sources)
    return tools


def _failure(output: str, sources: Sources) -> UnavailableError:
    if "unable to pick chroot mode" in output:
        return UnavailableError(
            "Without root, bootstrapping the base needs newuidmap and a range in /etc/subuid.",
            "Ask for the uidmap package, or for `envbuild base` to be run once as root on this "
            "Docker. Or name a base in ENVBUILD_BASE_IMAGE.",
        )
    complaints = [line for line in output.splitlines() if line.startswith(("E:", "W: Failed"))]
    reason = sources.redact(complaints[0] if complaints else last_line(output))
    return UnavailableError(f"Cannot bootstrap the base image: {reason}", advice(output) or _HINT)
