"""Creating Debian's root filesystem from its packages, with a temporary copy of mmdebstrap."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from envbuild.engines.build_spec import BUILD_TIMESTAMP
from envbuild.indexes.apt_mirror import find_debian_mirror
from envbuild.indexes.download_errors import find_download_hint
from envbuild.indexes.installer_environment import write_ca_bundle
from envbuild.indexes.settings import Sources
from envbuild.model.platform import DEFAULT_PLATFORM
from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, run_captured, run_streaming

_SUITE = "bookworm"
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
_DEFAULT_HINT = (
    "Check apt's sources or set ENVBUILD_APT_MIRROR, or name a base in ENVBUILD_BASE_IMAGE."
)

# The base image must not contain this machine's name or its apt mirror. So it gets apt's example
# sources.list, which names Debian's own servers.
_CLEANUP_HOOKS = (
    'grep "^deb " "$1/usr/share/doc/apt/examples/sources.list" > "$1/etc/apt/sources.list"',
    'rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap" "$1/etc/hostname" "$1/etc/resolv.conf"',
    'rm -f "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"',
    'rm -rf "$1"/usr/share/locale/*/',
)


def bootstrap_debian(folder: Path, sources: Sources) -> Path:
    """Write a minimal Debian root filesystem as a tar file in a folder, and return its path."""
    if not shutil.which("apt-get"):
        raise UnavailableError(
            "No registry offers the base image, and bootstrapping it needs a machine with apt.",
            "Set ENVBUILD_BASE_IMAGE to a copy of debian:bookworm-slim that the engine can get.",
        )
    archive = folder / "base.tar"
    # apt's config cannot escape a quote or a newline. A link is no help: mmdebstrap resolves it.
    parent = "/tmp" if re.search(r'["\n]', str(folder.resolve())) else folder
    with tempfile.TemporaryDirectory(prefix="envbuild-", dir=parent) as work:
        _run_mmdebstrap(archive, Path(work), sources)
    # Podman uses this as the image's creation time, which affects the image's id.
    os.utime(archive, (BUILD_TIMESTAMP, BUILD_TIMESTAMP))
    return archive


def _run_mmdebstrap(archive: Path, folder: Path, sources: Sources) -> None:
    mirror = find_debian_mirror()
    env = {
        **os.environ,
        **sources.proxies,
        "SOURCE_DATE_EPOCH": str(BUILD_TIMESTAMP),
        "LC_ALL": "C",
    }
    if mirror.proxy:
        env["http_proxy"] = mirror.proxy
    tools = _download_mmdebstrap(folder, env, sources)
    command = [
        "perl",
        str(tools / "usr/bin/mmdebstrap"),
        "--variant=apt",
        f"--architectures={DEFAULT_PLATFORM.architecture}",
        "--include=ca-certificates",
        f"--keyring={tools / _KEYRING}",
        # An interrupted bootstrap is thrown away, so syncing files to disk protects nothing.
        "--dpkgopt=force-unsafe-io",
        *(f"--customize-hook={hook}" for hook in _CLEANUP_HOOKS),
    ]
    ca_bundle = write_ca_bundle(sources)
    if ca_bundle:
        ca_file = shutil.copyfile(ca_bundle, folder / "ca.pem")
        command.append(f'--aptopt=Acquire::https::CaInfo "{ca_file}"')
    command += [_SUITE, str(archive)]
    # With no mirror named, mmdebstrap uses Debian's own.
    if mirror.main:
        command.append(f"deb {mirror.main} {_SUITE} main")
    if mirror.security:
        command.append(f"deb {mirror.security} {_SUITE}-security main")
    with run_streaming(command, env) as process:
        output = process.communicate()[0]
    if process.returncode != 0:
        raise _bootstrap_error(output, sources)


def _download_mmdebstrap(folder: Path, env: dict[str, str], sources: Sources) -> Path:
    """Download and unpack mmdebstrap and Debian's keyring, and return the folder that has them.

    Nothing is installed on this machine, and its apt package lists are not changed.
    """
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
    # The update may fail: one broken third-party repository leaves the others usable.
    update = run_captured([*apt, "update"], env)
    download = run_captured(
        [*apt, "download", "mmdebstrap", "debian-archive-keyring"], env, cwd=folder
    )
    if download.returncode != 0:
        raise _bootstrap_error(update.stderr + download.stderr, sources)
    for package in folder.glob("*.deb"):
        unpacked = run_captured(["dpkg-deb", "-x", package, tools])
        if unpacked.returncode != 0:
            raise _bootstrap_error(unpacked.stderr, sources)
    return tools


def _bootstrap_error(output: str, sources: Sources) -> UnavailableError:
    if "unable to pick chroot mode" in output:
        return UnavailableError(
            "Without root, bootstrapping the base needs newuidmap and a range in /etc/subuid.",
            "Ask for the uidmap package, or for `envbuild base` to be run once as root on this "
            "Docker. Or name a base in ENVBUILD_BASE_IMAGE.",
        )
    error_lines = [line for line in output.splitlines() if line.startswith(("E:", "W: Failed"))]
    reason = sources.redact(error_lines[0] if error_lines else last_line(output))
    hint = find_download_hint(output) or _DEFAULT_HINT
    return UnavailableError(f"Cannot bootstrap the base image: {reason}", hint)
