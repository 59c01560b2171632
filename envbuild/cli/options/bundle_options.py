"""What ``repro``, ``replay`` and ``bisect`` share: their options, and opening a bundle."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from envbuild.cli.options import shared
from envbuild.util.errors import BadInputError, quoted

if TYPE_CHECKING:
    from envbuild.bundles.bundle import Bundle
    from envbuild.bundles.replay_bundle import Bench
    from envbuild.bundles.sandbox import Grants
    from envbuild.engines.mounts import Volume

_GIVEN = "What the command is given"
_TRUST = "What you trust"
# Docker's smallest limits, and Linux's largest.
_MIN_MEMORY, _MAX_MEMORY = 6 * 2**20, 2**62
_MIN_CPUS, _MAX_CPUS = 0.01, 8192
_MAX_PIDS = 2**22

Network = Annotated[bool, Option("--network", help="A network.", rich_help_panel=_GIVEN)]
Volumes = Annotated[
    list[str] | None,
    Option("--volume", "-v", metavar="HOST:INSIDE", help="As in Docker.", rich_help_panel=_GIVEN),
]
Variables = Annotated[
    list[str] | None,
    Option("--env", "-e", metavar="NAME=VALUE", help="As in Docker.", rich_help_panel=_GIVEN),
]
TimeLimit = Annotated[
    float | None,
    Option(
        "--time-limit",
        metavar="SECONDS",
        help="After this it counts as hanging. Default: an hour, or the bundle's.",
        rich_help_panel=_GIVEN,
    ),
]


def replaying(
    path: Annotated[Path, Argument(metavar="BUNDLE", help="From repro.", show_default=False)],
    network: Network = False,
    volume: Volumes = None,
    env: Variables = None,
    time_limit: TimeLimit = None,
    memory: Annotated[
        str | None,
        Option(
            "--memory",
            "-m",
            metavar="SIZE",
            help="Memory limit, like 8g. Default: half of the machine's. 0 for no limit.",
            rich_help_panel=_GIVEN,
        ),
    ] = None,
    cpus: Annotated[
        float | None,
        Option(
            "--cpus",
            metavar="NUMBER",
            help="CPU limit, like 1.5. Default: three quarters of the CPUs. 0 for no limit.",
            rich_help_panel=_GIVEN,
        ),
    ] = None,
    pids_limit: Annotated[
        int | None,
        Option(
            "--pids-limit",
            metavar="N",
            min=-1,
            max=_MAX_PIDS,
            help="Limit on processes and threads. Default: 4096, or 64 a CPU. 0 for no limit.",
            rich_help_panel=_GIVEN,
        ),
    ] = None,
    gpus: shared.UseGpus = None,
    base: Annotated[
        str | None,
        Option(
            "--base",
            metavar="IMAGE",
            help="Build on this image. Needed where the bundle names one.",
            rich_help_panel=_TRUST,
        ),
    ] = None,
    fetch_urls: Annotated[
        bool,
        Option(
            "--fetch-urls",
            help="Download the wheels that the bundle names by URL.",
            rich_help_panel=_TRUST,
        ),
    ] = False,
    index_url: shared.IndexUrl = None,
    extra_index_url: shared.ExtraIndexUrls = None,
    find_links: shared.FindLinks = None,
    torch_index: shared.TorchIndex = None,
    mirrors_only: shared.MirrorsOnly = False,
    engine: shared.Engine = None,
) -> None:
    """The parameters of a command that runs a bundle."""


def grants_of(flags: Mapping[str, Any]) -> "Grants":
    from envbuild.bundles.sandbox import Grants
    from envbuild.bundles.variables import parse_variables
    from envbuild.nvidia.host.gpu_selection import Selection

    volumes = [_volume(text) for text in flags["volume"] or ()]
    variables = parse_variables(flags["env"] or ())
    return Grants(Selection.parse(flags["gpus"]), flags["network"], volumes, variables)


def time_limit_of(flags: Mapping[str, Any], default: float) -> float:
    from envbuild.bundles.record import MAX_TIME_LIMIT

    limit = default if flags["time_limit"] is None else float(flags["time_limit"])
    if not 0 < limit <= MAX_TIME_LIMIT:
        raise BadInputError(f"--time-limit must be above 0 and at most {MAX_TIME_LIMIT} seconds.")
    return limit


@contextmanager
def bench_for(
    bundle: "Bundle", flags: Mapping[str, Any], changes: Sequence[str], *, builds: bool
) -> Iterator["Bench"]:
    """All that can be refused is, before an engine is looked for."""
    from msgspec import structs

    from envbuild import pipeline
    from envbuild.bundles.replay_bundle import Bench, trusted_lock, with_enclosed
    from envbuild.cli.options.build_inputs import given_target
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.engines.discovery import find_engine
    from envbuild.engines.resource_limits import Limits
    from envbuild.indexes.settings import Sources
    from envbuild.locking.lock_cache import with_direct_wheels
    from envbuild.model.request import Request

    grants, call = grants_of(flags), bundle.record.call
    call = structs.replace(call, time_limit=time_limit_of(flags, call.time_limit))
    given_limits = _given_limits(flags)
    lock = trusted_lock(bundle, flags["base"]) if builds else bundle.lock
    target = given_target(flags.get("gpu"), flags.get("driver"), flags.get("host"), None)
    sources = Sources.discover(
        index_url=flags["index_url"],
        extra_index_urls=flags["extra_index_url"] or (),
        find_links=flags["find_links"] or (),
        torch_index=flags["torch_index"],
        mirrors_only=flags["mirrors_only"],
    )
    sources = with_direct_wheels(sources, Request.parse(changes))
    with (
        progress_display() as progress,
        find_engine(flags["engine"], sources, progress) as engine,
        with_enclosed(bundle, sources, fetch_urls=flags["fetch_urls"]) as sources,
    ):
        target = pipeline.default_target(target, engine, sources, progress, grants.selection)
        limits = structs.replace(Limits.defaults(engine.info), **given_limits)
        grants = replace(grants, limits=limits)
        yield Bench(bundle, lock, call, grants, target, sources, engine, progress)


def _given_limits(flags: Mapping[str, Any]) -> dict[str, float]:
    """The fields of ``Limits`` that the user has set."""
    given: dict[str, float] = {}
    if flags["memory"] is not None:
        given["memory"] = _parse_memory(flags["memory"])
    if flags["cpus"] is not None:
        if flags["cpus"] != 0 and not _MIN_CPUS <= flags["cpus"] <= _MAX_CPUS:
            raise BadInputError(
                f"--cpus must be from {_MIN_CPUS} to {_MAX_CPUS}, or 0 for no limit."
            )
        given["cpus"] = flags["cpus"]
    if flags["pids_limit"] is not None:
        # Docker also takes -1 for no limit.
        given["pids_limit"] = max(flags["pids_limit"], 0)
    return given


def _parse_memory(text: str) -> int:
    """A size as Docker reads it: bytes, or a number with k, m, g or t, each 1024 times the last."""
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else -1
    is_zero = bool(found and float(found[1]) == 0)
    if not is_zero and not _MIN_MEMORY <= size <= _MAX_MEMORY:
        raise BadInputError(
            f"--memory {quoted(text)} is not a size of 6m or more.",
            "Write it like 512m or 8g, or 0 for no limit.",
        )
    return size


def _volume(text: str) -> "Volume":
    """An engine would create a folder that is missing, or take its name for a volume's."""
    from envbuild.engines.mounts import Volume

    source, inside, mode = [*text.split(":", 2), "", ""][:3]
    if not source or not inside.startswith("/") or mode not in ("", "ro", "rw"):
        raise BadInputError(f"{quoted(text)} is not a mount.", "Write it like -v ./data:/data:ro")
    if not os.path.exists(path := os.path.realpath(os.path.expanduser(source))):
        raise BadInputError(f"{source} does not exist, so it cannot be mounted.")
    return Volume(path, posixpath.normpath("/" + inside.lstrip("/")), mode or "rw")
