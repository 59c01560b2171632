"""What ``certify`` and its workers agree on: addresses, TLS, and the resources declared to Dask."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from envbuild.image.render_context import digest_of
from envbuild.indexes.urls import is_loopback
from envbuild.model.target import Machine
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.progress import Progress
from envbuild.util.resources import PACKAGE, data_path

if TYPE_CHECKING:
    from distributed import Security

_PORT = 8786


class TlsFiles(NamedTuple):
    ca_file: Path | None = None
    cert: Path | None = None
    key: Path | None = None


class SchedulerLink(NamedTuple):
    """The way to a scheduler."""

    address: str
    security: "Security"


def parse_scheduler_link(
    address: str, tls: TlsFiles, progress: Progress, urls: Sequence[str] = ()
) -> SchedulerLink:
    """Without flags, Dask's own TLS settings hold. ``urls`` will be sent to the workers."""
    found = re.fullmatch(
        r"(?:(tcp|tls)://)?([a-z0-9._-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?",
        address.strip().lower(),
    )
    if not found or not 0 < int(found[3] or _PORT) < 65536:
        raise BadInputError(
            f"{quoted(address)} is not a scheduler's address.",
            "Write it as `dask scheduler` prints it, like tcp://10.0.0.5:8786",
        )
    if find_spec("distributed") is None:
        raise UnavailableError("A fleet needs Dask.", 'Install it: pip install "envbuild[fleet]"')
    security = _security(tls)
    # Dask logs every lost connection with a traceback. envbuild says what it means instead.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    has_tls = security.get_tls_config_for_role("client")["ca_file"]
    scheme = found[1] or ("tls" if has_tls else "tcp")
    if scheme == "tls" and not has_tls:
        raise BadInputError("A tls:// address needs --tls-ca-file, --tls-cert and --tls-key.")
    if scheme == "tcp" and security.require_encryption:
        raise BadInputError("TLS is set up, and the address is not encrypted.", "Write tls://")
    if scheme == "tcp" and not is_loopback(f"//{found[2]}"):
        if any(re.match(r"(git\+)?https?://[^/]*@", url) for url in urls):
            raise BadInputError(
                "A package URL holds a login, which would cross the network unencrypted.",
                "Set up TLS, or move the login from the URL to each worker's ~/.netrc.",
            )
        progress.note("Without TLS, whoever reaches the scheduler can run anything on its workers.")
    return SchedulerLink(f"{scheme}://{found[2]}:{found[3] or _PORT}", security)


def _security(tls: TlsFiles) -> "Security":
    from distributed import Security

    if not any(tls):
        return Security()
    if not (tls.ca_file and tls.cert):
        raise BadInputError("TLS needs both --tls-ca-file and --tls-cert.")
    if missing := next((path for path in tls if path and not os.access(path, os.R_OK)), None):
        raise BadInputError(f"Cannot read {missing}.")
    files = {"tls_ca_file": str(tls.ca_file)}
    for role in ("client", "worker"):
        files[f"tls_{role}_cert"] = str(tls.cert)
        files |= {f"tls_{role}_key": str(tls.key)} if tls.key else {}
    security = Security(require_encryption=True, **files)
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise BadInputError(
            f"The TLS files are not a PEM certificate and its key: {error}"
        ) from error
    return security


@cache
def job_resource() -> str:
    """Named after envbuild's own files: other code would build other images from one lock."""
    folders = (PACKAGE, data_path("templates"), data_path("matrices"))
    files = {
        path.relative_to(folder).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for folder in folders
        for path in folder.rglob("*.py" if folder == PACKAGE else "*.*")
        if not {"__pycache__", "data"} & set(path.relative_to(folder).parts)
    }
    return f"envbuild:{digest_of(files)[:12]}"


def declare(jobs: int, gpus: Sequence[Machine]) -> dict[str, float]:
    names = (f"gpu:{gpu.compute_capability}:{gpu.driver}:{gpu.gpu}" for gpu in gpus)
    return {job_resource(): jobs, **Counter(names)}


def declared_gpus(resources: Mapping[str, float]) -> list[Machine]:
    found = (re.fullmatch(r"gpu:([0-9.]+):([0-9.]+):(.+)", name) for name in resources)
    return [Machine(gpu[3], gpu[1], gpu[2]) for gpu in found if gpu]


Tls = TlsFiles  # ALIAS
Link = SchedulerLink  # ALIAS
link_to = parse_scheduler_link  # ALIAS
