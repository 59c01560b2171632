"""Pushing an image through the engine's own command."""

import ipaddress
import re
from contextlib import suppress

from envbuild.engines.engine import Engine
from envbuild.indexes.urls import is_loopback
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.process import last_line, streamed
from envbuild.util.progress import Progress

_DIGEST = re.compile(r"digest: (sha256:[0-9a-f]{64})")


def push(engine: Engine, ref: str, progress: Progress) -> str:
    """Returns the digest of the manifest. ``ref`` has a tag."""
    with home.scratch() as folder:
        # Docker prints the digest, and Podman only writes it.
        (written := folder / "digest").touch()
        flags = [] if engine.name == "docker" else [f"--digestfile={written}"]
        command = [*engine.command, "push", *flags, *engine.registry_flags(ref), ref]
        output = ""
        with streamed(command, engine.env) as process:
            for line in process.stdout or ():
                output += line
                progress.detail(line.strip()[:60])
            status = process.wait()
        digests = _DIGEST.findall(f"{output} digest: {written.read_text()}")
    if status != 0 or not digests:
        raise UnavailableError(f"Cannot push {ref}: {last_line(output)}")
    return str(digests[-1])


def is_insecure(engine: Engine, host: str) -> bool:
    """Whether the engine is set to do without TLS for this registry, as it is on loopback."""
    settings = engine.info.get("RegistryConfig") or {}
    if is_loopback(f"//{host}"):
        return True
    if listed := (settings.get("IndexConfigs") or {}).get(host):
        return not listed.get("Secure", True)
    with suppress(ValueError):
        address = ipaddress.ip_address(host.partition(":")[0])
        networks = settings.get("InsecureRegistryCIDRs") or ()
        return any(address in ipaddress.ip_network(network) for network in networks)
    return False
