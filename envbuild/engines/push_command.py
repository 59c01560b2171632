"""Pushing an image with the engine's own ``push`` command."""

import ipaddress
import re

from envbuild.engines.engine import Engine
from envbuild.indexes.urls import is_loopback
from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, run_streaming
from envbuild.util.progress import Progress
from envbuild.util.scratch_folders import scratch_folder

_DIGEST = re.compile(r"digest: (sha256:[0-9a-f]{64})")


def push_with_engine(engine: Engine, ref: str, progress: Progress) -> str:
    """Push an image, whose name must include a tag, and return the digest of its manifest."""
    with scratch_folder() as folder:
        # Docker prints the digest, but Podman only writes it to a file.
        digest_file = folder / "digest"
        digest_file.touch()
        flags = [] if engine.name == "docker" else [f"--digestfile={digest_file}"]
        command = [*engine.command, "push", *flags, *engine.registry_flags(ref), ref]
        output = ""
        with run_streaming(command, engine.env) as process:
            for line in process.stdout or ():
                output += line
                progress.detail(line.strip()[:60])
            status = process.wait()
        digests = _DIGEST.findall(f"{output} digest: {digest_file.read_text()}")
    if status != 0 or not digests:
        raise UnavailableError(f"Cannot push {ref}: {last_line(output)}")
    return str(digests[-1])


def is_insecure_registry(engine: Engine, host: str) -> bool:
    """Return whether the engine may contact the registry at ``host`` without TLS.

    This is always allowed for a registry on the loopback address.
    """
    registry_config = engine.info.get("RegistryConfig") or {}
    if is_loopback(f"//{host}"):
        return True
    host_config = (registry_config.get("IndexConfigs") or {}).get(host)
    if host_config:
        return not host_config.get("Secure", True)
    networks = registry_config.get("InsecureRegistryCIDRs") or ()
    try:
        address = ipaddress.ip_address(host.partition(":")[0])
        return any(address in ipaddress.ip_network(network) for network in networks)
    except ValueError:
        return False
