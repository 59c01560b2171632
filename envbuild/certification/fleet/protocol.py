"""Validate a Dask scheduler's address and the TLS settings, for ``certify`` and for workers.

This module imports Dask only after it has checked that Dask is installed.
"""

import logging
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from envbuild.indexes.urls import is_loopback
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.progress import Progress

if TYPE_CHECKING:
    from distributed import Security

_DEFAULT_PORT = 8786
_ADDRESS = re.compile(
    r"(?:(?P<scheme>tcp|tls)://)?(?P<host>[a-z0-9._-]+|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{1,5}))?/?"
)
# A conda channel can have a token in its path, after /t/.
_URL_WITH_LOGIN = re.compile(r"(git\+)?https?://([^/]*@|[^/]*/t/)")


class TlsFiles(NamedTuple):
    """The CA certificate, and this machine's certificate and private key."""

    ca_file: Path | None = None
    cert: Path | None = None
    key: Path | None = None


class SchedulerLink(NamedTuple):
    """A scheduler's full address, and Dask's security settings for connecting to it."""

    address: str
    security: "Security"


def parse_scheduler_link(
    address: str, tls: TlsFiles, progress: Progress, urls: Sequence[str] = ()
) -> SchedulerLink:
    """Validate a scheduler's address and the TLS files, without connecting.

    If no TLS file is given, Dask's own security configuration applies. ``urls`` are the package
    URLs that will be sent to the workers. If one of them contains a login, raise an error unless
    the connection uses TLS or the scheduler is on this machine.
    """
    match = _ADDRESS.fullmatch(address.strip().lower())
    if not match or not 0 < int(match["port"] or _DEFAULT_PORT) < 65536:
        raise BadInputError(
            f"{quoted(address)} is not a scheduler's address.",
            "Write it as `dask scheduler` prints it, like tcp://10.0.0.5:8786",
        )
    if find_spec("distributed") is None:
        raise UnavailableError("A fleet needs Dask.", 'Install it: pip install "envbuild[fleet]"')
    security = _load_security(tls)
    # Dask logs every lost connection with a traceback. envbuild reports what it means instead.
    for logger in ("distributed", "distributed.client"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)

    has_tls = security.get_tls_config_for_role("client")["ca_file"]
    scheme = match["scheme"] or ("tls" if has_tls else "tcp")
    if scheme == "tls" and not has_tls:
        raise BadInputError("A tls:// address needs --tls-ca-file, --tls-cert and --tls-key.")
    if scheme == "tcp" and security.require_encryption:
        raise BadInputError(
            "TLS is configured, but a tcp:// address is not encrypted.",
            "Start the address with tls://",
        )
    if scheme == "tcp" and not is_loopback(f"//{match['host']}"):
        if any(_URL_WITH_LOGIN.match(url) for url in urls):
            raise BadInputError(
                "A package URL contains a login, which would cross the network unencrypted.",
                "Set up TLS, or move the login from the URL to each worker's ~/.netrc.",
            )
        progress.note("Without TLS, anyone who reaches the scheduler can run code on its workers.")
    return SchedulerLink(f"{scheme}://{match['host']}:{match['port'] or _DEFAULT_PORT}", security)


def _load_security(tls: TlsFiles) -> "Security":
    from distributed import Security

    if not any(tls):
        return Security()
    if not (tls.ca_file and tls.cert):
        raise BadInputError("TLS needs both --tls-ca-file and --tls-cert.")
    for path in tls:
        if path and not os.access(path, os.R_OK):
            raise BadInputError(f"Cannot read {path}.")
    files = {"tls_ca_file": str(tls.ca_file)}
    for role in ("client", "worker"):
        files[f"tls_{role}_cert"] = str(tls.cert)
        if tls.key:
            files[f"tls_{role}_key"] = str(tls.key)
    security = Security(require_encryption=True, **files)
    try:
        # This loads the files, so a wrong one is reported before any connection is tried.
        security.get_connection_args("client")
    except OSError as error:
        raise BadInputError(
            f"The TLS files are not a PEM certificate and its key: {error}"
        ) from error
    return security
