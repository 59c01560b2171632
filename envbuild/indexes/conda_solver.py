"""Search conda channels and solve conda specs, with the conda library rattler.

rattler runs in a child process, for two reasons: it takes its proxy and CA certificates from
environment variables, and its memory and threads are freed when the process ends.
"""

import datetime
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from subprocess import CompletedProcess, Popen
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct, structs

from envbuild.indexes import urls
from envbuild.indexes.cache_recovery import run_with_cache_recovery
from envbuild.indexes.download_errors import make_download_error, reports_no_solution
from envbuild.indexes.installer_environment import make_installer_environment
from envbuild.indexes.settings import Sources
from envbuild.model.conda_package import CONDA_FORGE, CondaPackage
from envbuild.model.conda_spec import CondaSpec
from envbuild.model.image_system import ImageSystem
from envbuild.model.platform import LINUX_ARM64
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.paths import cache_dir
from envbuild.util.process import run_streaming

MIRROR_HINT = "Check the network, or name a mirror of conda-forge in ~/.condarc (channel_alias)."
# conda-forge has two builds of CUDA for Arm. The other, "tegra", needs JetPack's own libraries.
_NOT_FOR_JETPACK = "arm-variant * sbsa"


class CondaRecord(Struct, frozen=True):
    """A package as its channel lists it. ``channel`` is the channel's name."""

    name: str
    version: str
    build: str
    subdir: str
    file: str
    channel: str
    sha256: str
    md5: str
    size: int
    depends: tuple[str, ...]
    date: datetime.date | None

    @property
    def is_stand_in(self) -> bool:
        """Whether this record only stands for a wheel (see ``CondaQuery.stand_ins``)."""
        return not self.channel

    @property
    def dependency_names(self) -> list[str]:
        """The names of the packages that this one depends on."""
        return [text.replace("[", " ").split()[0].lower() for text in self.depends]

    def as_package(self) -> CondaPackage:
        """Return the record's entry for a lock. The lock validates its values."""
        subdir: Any = self.subdir
        return CondaPackage(
            self.name, self.version, subdir, self.file, self.sha256, self.size, self.channel
        )


class CondaQuery(NamedTuple):
    """The input to a solve. A spec's channel must be one of the solver's, given by name."""

    specs: Sequence[CondaSpec | str]
    constraints: Sequence[CondaSpec | str] = ()
    cuda: str | None = None
    """The CUDA version that the driver supports, which conda calls ``__cuda``."""
    stand_ins: Mapping[str, Sequence[str]] = MappingProxyType({})
    """Packages that wheels provide, each with its possible versions.

    The solver gets an empty package of each version, and may use no other package of that name.
    """
    preferred: Sequence[CondaPackage] = ()
    """Packages to keep if they satisfy the specs, even if there are newer ones."""
    strict_priority: bool = True
    """Whether a package may come only from the first channel that has its name."""
    as_of: datetime.date | None = None


class CondaConflictError(BadInputError):
    """No set of conda packages satisfies all the specs."""


class CondaSolver:
    """A rattler process for some channels. Use it in a ``with`` block, and from one thread.

    It solves for an image with the given ``system``, or with None for this machine.
    """

    def __init__(self, sources: Sources, system: ImageSystem | None) -> None:
        self.channels = {CONDA_FORGE: sources.conda_channel_url(CONDA_FORGE)}
        """The URL of each channel to use, by name, with the highest priority first."""
        self._sources = sources
        self._system = system
        self.subdir = system.platform.conda_subdir if system else ""
        """The platform as conda names it, or nothing for this machine's."""
        self._running = ExitStack()
        self._processes: dict[Path, Popen[str]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def preload(self) -> None:
        """Have the child process start to read the channels' indexes, and do not wait for it.

        If that fails, the next call reports the error.
        """
        arguments = {"channels": list(self.channels.values()), "subdir": self.subdir}
        self._send(json.dumps(["preload", arguments]), cache_dir("conda"))

    def check_channel(self, name: str, url: str) -> None:
        """Raise ``UnavailableError`` if the channel at ``url`` cannot be read."""
        arguments = {"channels": [url], "subdir": self.subdir, "specs": ["python"]}
        self._call("search", arguments, f"the conda channel {name}")

    def search(self, specs: Iterable[CondaSpec | str]) -> list[CondaRecord]:
        """Return the packages of every channel that match any of the specs."""
        arguments = {
            "channels": list(self.channels.values()),
            "subdir": self.subdir,
            "specs": [self._format_spec(spec) for spec in specs],
        }
        return self._parse_records(self._call("search", arguments))

    def solve(self, query: CondaQuery) -> list[CondaRecord]:
        """Return a solution, sorted by name. Raise ``CondaConflictError`` if there is none."""
        glibc = self._system.glibc if self._system else None
        virtual_packages = {"__unix": "0", "__linux": "4.18", "__glibc": glibc}
        virtual_packages["__cuda"] = query.cuda
        constraints = list(query.constraints)
        if self._system and self._system.platform == LINUX_ARM64:
            constraints.append(_NOT_FOR_JETPACK)
        preferred = [p for p in query.preferred if p.channel in self.channels]
        arguments = {
            "channels": list(self.channels.values()),
            "subdir": self.subdir,
            "specs": [self._format_spec(spec) for spec in query.specs],
            "constraints": [self._format_spec(spec) for spec in constraints],
            "virtual_packages": {name: value for name, value in virtual_packages.items() if value},
            "stand_ins": dict(query.stand_ins),
            "preferred": [f"{package.name}[sha256={package.sha256}]" for package in preferred],
            "strict_priority": query.strict_priority,
            "as_of": query.as_of and query.as_of.isoformat(),
        }
        records = self._parse_records(self._call("solve", arguments))
        return sorted(records, key=lambda record: record.name)

    def list_metadata_files(self, records: Sequence[CondaRecord]) -> list[list[str]]:
        """Return the paths of the Python metadata files, such as ``METADATA``, in each package."""
        arguments = {"urls": [self._download_url(record) for record in records]}
        paths: list[list[str]] = self._call("list_metadata_files", arguments)
        return paths

    def read_file(self, record: CondaRecord, path: str) -> str:
        """Return the text of one file in a package."""
        return str(self._call("read_file", {"url": self._download_url(record), "path": path}))

    def _download_url(self, record: CondaRecord) -> str:
        return f"{self.channels[record.channel]}/{record.subdir}/{record.file}"

    def _format_spec(self, spec: CondaSpec | str) -> str:
        if isinstance(spec, CondaSpec) and spec.channel:
            spec = spec._replace(channel=self.channels[spec.channel])
        return str(spec)

    def _parse_records(self, described: object) -> list[CondaRecord]:
        names = {_comparable_url(url): name for name, url in reversed(self.channels.items())}
        return [
            structs.replace(r, channel=r.channel and names[_comparable_url(r.channel)])
            for r in msgspec.convert(described, list[CondaRecord])
        ]

    def _call(self, method: str, arguments: Mapping[str, object], server: str = "") -> Any:
        """Run a method in the child process, and return its result. ``server`` is for errors."""
        request = json.dumps([method, arguments])
        result = run_with_cache_recovery("conda", lambda folder: self._exchange(request, folder))
        if result.returncode == 0:
            return json.loads(result.stdout)["result"]
        if result.returncode < 0:
            raise UnavailableError(
                f"Solving the conda packages was ended by signal {-result.returncode}.",
                "The memory or the disk may be full. Free some, and run the same command.",
            )
        reason = self._sources.redact(result.stderr)
        if reports_no_solution(reason):
            raise CondaConflictError(reason)
        if "cancelled" in reason:
            raise CondaConflictError("The solver gave up after two minutes.")
        server = server or " or ".join(self.channels)
        raise make_download_error(f"Cannot reach {server}", " ".join(reason.split()), MIRROR_HINT)

    def _send(self, request: str, folder: Path) -> Popen[str]:
        """Send one request, and return the process that got it. That uses the cache ``folder``."""
        if folder not in self._processes:
            # -P keeps the script's folder off the import path, where http.py would hide Python's.
            command: list[str | Path] = [
                sys.executable,
                "-P",
                Path(__file__).with_name("rattler_process.py"),
                folder,
            ]
            environment = make_installer_environment(self._sources)
            started = self._running.enter_context(run_streaming(command, environment, fed=True))
            self._processes[folder] = started
        process = self._processes[folder]
        assert process.stdin
        try:
            print(request, file=process.stdin, flush=True)
        except BrokenPipeError:
            # The process has died. Closing the pipe later would try to send the request again.
            with suppress(BrokenPipeError):
                process.stdin.close()
        return process

    def _exchange(self, request: str, folder: Path) -> CompletedProcess[str]:
        """Send one request, and return its answer."""
        process = self._send(request, folder)
        assert process.stdout
        other_output = ""
        for line in process.stdout:
            if line.startswith('{"result":'):
                return CompletedProcess("rattler", 0, line, "")
            if line.startswith('{"error":'):
                return CompletedProcess("rattler", 1, "", json.loads(line)["error"])
            other_output = line
        del self._processes[folder]
        return CompletedProcess("rattler", process.wait() or 1, "", other_output)


@cache
def _comparable_url(url: str) -> str:
    """Return a channel's URL in one spelling, whether rattler or the user wrote it."""
    # Imported here, because rattler is slow to load.
    from rattler import Channel

    return re.sub(r"/t/[^/]+", "", urls.without_credentials(Channel(url).base_url))
