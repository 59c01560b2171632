"""A ``.sif`` file, and containers of it that see as little of this machine as an engine's do."""

import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from envbuild.engines.apptainer import LIMITED_ROOT, complaint, find_apptainer
from envbuild.engines.mounts import CSV_CHARACTERS, plain_path
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.process import capture
from envbuild.util.progress import Progress

SPECIAL_IN_PATHS = f"{CSV_CHARACTERS}:"
"""Apptainer splits ``--home`` at colons, and reads ``--mount`` as CSV."""

# After a line for the shell: the magic, the architecture, and where the data start and how long.
_HEADER = struct.Struct("<32x10s3x2sx64xqq")
_AMD64, _UNSTATED = b"02", b"00"
_UNPACKED = 3
_PATIENCE = 1800
# These would add variables, folders and devices unasked.
_SETTING = re.compile(r"(APPTAINER|SINGULARITY)(ENV_|_(?!(TMP|CONFIG|CACHE)DIR$))")


class Launch(NamedTuple):
    """A container that is ready to start."""

    command: list[str]
    env: dict[str, str]
    tmp: Path
    """Its ``/tmp``, on this machine."""


class _Way(NamedTuple):
    """How this machine starts the file."""

    root: Path
    flags: tuple[str, ...] = ()


def is_sif(ref: str) -> bool:
    return ref.lower().endswith(".sif")


class Sif:
    """Use it in a ``with`` block."""

    def __init__(self, ref: str, progress: Progress) -> None:
        self.ref = os.fsencode(ref).decode(errors="replace")
        self.path = Path(ref).expanduser().absolute()
        _check(self.path, self.ref)
        self.apptainer = find_apptainer(progress)
        self._progress = progress
        self._kept = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kept.close()

    @cached_property
    def labels(self) -> dict[str, str]:
        command = [self.apptainer.program, "inspect", "--json", "--labels", str(self.path)]
        with suppress(msgspec.MsgspecError, LookupError, TypeError):
            described = msgspec.json.decode(capture(command, self.apptainer.env).stdout)
            return dict(described["data"]["attributes"]["labels"])
        return {}

    @cached_property
    def variables(self) -> dict[str, str]:
        """Those that a program in it starts with."""
        entries = (self.read_text("/proc/self/environ") or "").split("\0")
        return dict(entry.partition("=")[::2] for entry in entries if entry)

    def read_text(self, path: str) -> str | None:
        result = self.capture(["cat", path])
        return result.stdout if result.returncode == 0 else None

    def capture(
        self, command: Sequence[str], variables: Mapping[str, str] = {}, *, gpus: bool = False
    ) -> subprocess.CompletedProcess[str]:
        with self.launch(command, variables, gpus=gpus) as launch:
            return capture(launch.command, launch.env, timeout=_PATIENCE)

    @contextmanager
    def launch(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] = {},
        *,
        gpus: bool = False,
        flags: Sequence[str] | None = None,
        way: _Way | None = None,
    ) -> Iterator[Launch]:
        """Without ``flags`` it gets no network, and a home that is thrown away."""
        root, own_flags = way or self._way
        env = {k: v for k, v in self.apptainer.env.items() if not _SETTING.match(k)}
        env |= {f"{self.apptainer.prefix}ENV_{name}": value for name, value in variables.items()}
        with self._scratch() as name, plain_path(Path(name), SPECIAL_IN_PATHS) as folder:
            # Not over /home or /root, where an image may keep its Python.
            (own_home := Path(folder, "tmp/home")).mkdir(parents=True)
            apart = ["--net", "--network=none", f"--home={own_home}:/tmp/home"]
            start = [self.apptainer.program, "--quiet", "exec", "--containall", "--no-eval"]
            start += [f"--workdir={folder}", "--nv" if gpus else "--no-nv", *own_flags]
            start += apart if flags is None else flags
            yield Launch([*start, str(root), *command], env, own_home.parent)

    @cached_property
    def _way(self) -> _Way:
        way = _Way(self.path)
        refusal = self._refusal(way)
        if LIMITED_ROOT in refusal:
            # Such a root can still start it the way that any user does.
            refusal = self._refusal(way := way._replace(flags=("--userns",)))
        if re.search(r"/dev/fuse|fusermount|squashfuse|fuse: |loop device", refusal):
            refusal = self._refusal(way := way._replace(root=self._unpacked()))
        if refusal:
            raise UnavailableError(
                f"{self.apptainer.description} cannot start {self.ref}: {complaint(refusal)}",
                "It needs user namespaces, or an installation by root. On a cluster, try "
                "`module load apptainer`.",
            )
        return way

    def _refusal(self, way: _Way) -> str:
        with self.launch(["true"], way=way) as launch:
            result = capture(launch.command, launch.env, timeout=_PATIENCE)
        # The program is looked for last, when the container stands.
        started = result.returncode == 0 or "executable file not found" in result.stderr
        return "" if started else result.stderr or "no message"

    def _unpacked(self) -> Path:
        """Once for all its containers. Apptainer's --unsquash would do it for each."""
        folder = Path(self._kept.enter_context(self._scratch()))
        what = f"Unpacking {self.ref}, which this machine does not let Apptainer mount"
        try:
            home.require_space(folder, self.path.stat().st_size * _UNPACKED, f"{what},")
        except UnavailableError as error:
            raise UnavailableError(error.message, "Set TMPDIR to a larger disk.") from error
        self._progress.step(what)
        self.apptainer.unpack(self.path, folder / "root")
        return folder / "root"

    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        # Not in envbuild's own folders: on a cluster those are on a small and distant disk.
        return tempfile.TemporaryDirectory(
            prefix="envbuild-", dir=self.apptainer.scratch, ignore_cleanup_errors=True
        )


def _check(path: Path, ref: str) -> None:
    """Before Apptainer is looked for, or installed."""
    hint = "`envbuild export IMAGE -o FILE.sif` writes one."
    if not path.is_file():
        raise BadInputError(f"There is no file {ref}.", hint)
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    except OSError as error:
        raise BadInputError(f"Cannot read {ref}: {error.strerror}.") from error
    magic, architecture, start, length = _HEADER.unpack(header)
    if magic != b"SIF_MAGIC\0":
        raise BadInputError(f"{ref} is not in Apptainer's format.", hint)
    if architecture not in (_AMD64, _UNSTATED):
        raise BadInputError(f"{ref} is not for x86-64, the only platform so far.")
    if (size := path.stat().st_size) < max(start + length, _HEADER.size):
        raise BadInputError(f"{ref} is cut short, after {size} bytes.", "Copy it again.")
