"""The options that ``certify`` and ``worker`` share: for running jobs, and for reaching Dask."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.cli.options.common import GpusOption
from envbuild.util.errors import BadInputError, quoted

if TYPE_CHECKING:
    from envbuild.certification.fleet.protocol import TlsFiles
    from envbuild.certification.run.local_executor import LocalExecutorOptions

FLEET_PANEL = "Fleet of Dask workers"
_MACHINE_PANEL = "This machine"

_SIZE = re.compile(r"(?P<number>[0-9]{1,15}(?:\.[0-9]+)?) *(?:(?P<unit>[kmgt])(?P<binary>i?)b?|b)")


@dataclass(frozen=True)
class MachineOptions:
    """The options for parallel jobs, free disk space and GPUs on the machine that builds images."""

    jobs: Annotated[
        int,
        Option(
            "--jobs",
            "-j",
            metavar="N",
            min=1,
            max=256,
            help="Number of images to build and verify at the same time.",
            rich_help_panel=_MACHINE_PANEL,
        ),
    ] = 1
    min_free: Annotated[
        str,
        Option(
            "--min-free",
            metavar="SIZE",
            help="Disk space to keep free, like 20GB. If a build would leave less, envbuild first "
            "removes the images that certify has finished testing.",
            rich_help_panel=_MACHINE_PANEL,
        ),
    ] = "5GB"
    gpus: GpusOption = None

    def to_executor_options(self) -> "LocalExecutorOptions":
        """Validate the options, and convert them to the settings of a ``LocalExecutor``."""
        from envbuild.certification.run.local_executor import LocalExecutorOptions

        return LocalExecutorOptions(jobs=self.jobs, gpus=self.gpus, min_free=self.parse_min_free())

    def parse_min_free(self) -> int:
        """Return ``--min-free`` in bytes."""
        text = self.min_free.strip().lower()
        if text == "0":
            return 0
        # Any other size needs a unit, since people who write 20 usually mean gigabytes.
        match = _SIZE.fullmatch(text)
        if not match:
            raise BadInputError(
                f"--min-free {quoted(self.min_free)} is not a size.", "Write it like 20GB."
            )
        multiple = 1024 if match["binary"] else 1000
        power = "bkmgt".index(match["unit"] or "b")
        return int(float(match["number"]) * multiple**power)


@dataclass(frozen=True)
class ConnectionOptions:
    """How to connect to a Dask scheduler."""

    patience: Annotated[
        int,
        Option(
            "--patience",
            metavar="SECONDS",
            min=1,
            max=86400,
            help="Seconds to wait for the Dask scheduler to answer, or for a worker to join.",
            rich_help_panel=FLEET_PANEL,
        ),
    ] = 30
    tls_ca_file: Annotated[
        Path | None,
        Option(
            "--tls-ca-file",
            metavar="FILE",
            help="CA certificate for TLS connections to the Dask scheduler. Default: from Dask's "
            "configuration.",
            rich_help_panel=FLEET_PANEL,
        ),
    ] = None
    tls_cert: Annotated[
        Path | None,
        Option(
            "--tls-cert",
            metavar="FILE",
            help="TLS certificate that identifies this machine to the Dask scheduler. Default: "
            "from Dask's configuration.",
            rich_help_panel=FLEET_PANEL,
        ),
    ] = None
    tls_key: Annotated[
        Path | None,
        Option(
            "--tls-key",
            metavar="FILE",
            help="Private key of this machine's TLS certificate. Default: from Dask's "
            "configuration.",
            rich_help_panel=FLEET_PANEL,
        ),
    ] = None

    @property
    def tls_files(self) -> "TlsFiles":
        """The paths of the CA certificate, this machine's certificate and its private key."""
        from envbuild.certification.fleet.protocol import TlsFiles

        return TlsFiles(self.tls_ca_file, self.tls_cert, self.tls_key)
