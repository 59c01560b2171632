"""Compare ``make`` and ``resolve`` with what people would write themselves.

    python benchmarks/make.py [--runs 3] [ROW ...]

The rows are resolve, embedded, cold, pip, again, added, edit and six; by default, all. It needs
root, dockerd and 75 GB of disk, starts its own engines, and cleans up. It exits 1 if any ratio is
above its limit. docs/reference/measurements.md has the figures and the method.
"""

import argparse
import compileall
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rig import ENVBUILD, BenchmarkRig, cpu_seconds, time_command

import envbuild

ROWS = ("resolve", "embedded", "cold", "pip", "again", "added", "edit", "six")
TORCH_VERSIONS = ["2.8", "2.9", "2.10"]
PYTHONS = ["3.12", "3.13"]
SMALL_PACKAGES = ["tqdm", "colorama", "toolz", "tabulate", "termcolor", "cachetools", "pyparsing"]
MAX_MEMORY = 300e6
JOBS = 3

Measurement = Callable[[int], float]
"""Takes the number of the run, and returns the figure that it measured."""


class Comparison(NamedTuple):
    """One row of the results: envbuild's figures, a peer's, and the highest acceptable ratio."""

    work: str
    peer: str
    ours: list[float]
    theirs: list[float]
    max_ratio: float | None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.theirs)

    def __str__(self) -> str:
        sides = (f"{_format_spread(side)} {self.unit}" for side in (self.ours, self.theirs))
        max_ratio = f"{self.max_ratio}" if self.max_ratio else ""
        return (
            f"| {self.work} | {self.peer} | {' | '.join(sides)} | {self.ratio:.2f} | {max_ratio} |"
        )


class Cost(NamedTuple):
    """The seconds, CPU seconds and gigabytes of disk that some work took."""

    time: list[float]
    cpu: list[float]
    disk: list[float]


def _format_spread(values: list[float]) -> str:
    middle = f"{statistics.median(values):.3g}"
    return f"{middle} ({min(values):.3g}-{max(values):.3g})" if len(values) > 1 else middle


def measure_alternately(runs: int, *sides: Measurement) -> list[list[float]]:
    """Return each side's figures. The sides run in reverse order in every other run."""
    figures: list[list[float]] = [[] for _ in sides]
    for run in range(runs):
        order = list(range(len(sides)))
        if run % 2:
            order.reverse()
        for index in order:
            figures[index].append(sides[index](run))
    return figures


def measure_cold(rig: BenchmarkRig, runs: int, stages: list[str]) -> list[list[float]]:
    """Time ``make torch``, and then each of the peer's stages, on an engine with only the base."""
    lock = rig.create_lock(["torch"])

    def side(stage: str | None) -> Measurement:
        def measure(_: int) -> float:
            rig.reset()
            return rig.time_peer(lock, stage) if stage else rig.time_make("torch")

        return measure

    return measure_alternately(runs, *map(side, [None, *stages]))


def measure_warm(rig: BenchmarkRig, runs: int, wanted: list[str]) -> Iterator[Comparison]:
    """Time a repeated ``make``, one that adds a small package, and one after an edit."""
    lock = rig.create_lock(["torch"])
    rig.reset()
    rig.time_make("torch")
    rig.time_peer(lock, "uv-cached")
    if "again" in wanted:
        sides = measure_alternately(
            runs, lambda _: rig.time_make("torch"), lambda _: rig.time_peer(lock, "uv-cached")
        )
        yield Comparison("`make` again", "cached build, then `import torch`", *sides, 0.5)
    if "added" in wanted:
        # Each run adds a different package, or it would find the previous run's image.
        locks = [rig.create_lock(["torch", name]) for name in SMALL_PACKAGES[:runs]]
        sides = measure_alternately(
            runs,
            lambda run: rig.time_make("torch", SMALL_PACKAGES[run]),
            lambda run: rig.time_peer(locks[run], "uv-cached"),
        )
        yield Comparison("One small package added", "uv, with a cache mount", *sides, 0.15)
    if "edit" in wanted:
        for is_peer in (False, True):
            rig.time_edit(lock, "", is_peer=is_peer)
        sides = measure_alternately(
            runs,
            lambda run: rig.time_edit(lock, f"print({run})\n", is_peer=False),
            lambda run: rig.time_edit(lock, f"print({run})\n", is_peer=True),
        )
        yield Comparison("One line edited", "cached build, then `import torch`", *sides, 1.0)


def measure_six_images(rig: BenchmarkRig) -> Iterator[Comparison]:
    """Measure the time, CPU and disk that building six images takes."""
    wanted = [(f"torch=={torch}.*", python) for torch in TORCH_VERSIONS for python in PYTHONS]
    locks = [rig.create_lock([torch], python) for torch, python in wanted]
    plan = f'requires = ["torch"]\n[matrix]\ntorch = {TORCH_VERSIONS}\npython = {PYTHONS}\n'

    def measure_from_base(side: Callable[[], float]) -> Cost:
        rig.reset()
        bytes_before = rig.image_bytes()
        cpu_before = cpu_seconds()
        seconds = side()
        return Cost(
            [seconds], [cpu_seconds() - cpu_before], [(rig.image_bytes() - bytes_before) / 1e9]
        )

    ours = measure_from_base(lambda: rig.time_certify(plan, JOBS))
    theirs = measure_from_base(lambda: sum(rig.time_peer(lock, "uv-cached") for lock in locks))
    work = f"Six images, `certify --jobs {JOBS}`"
    yield Comparison(work, "six uv builds in turn", ours.time, theirs.time, 0.55)
    yield Comparison("Their disk", "the same", ours.disk, theirs.disk, 0.55, "GB")
    yield Comparison("Their processor time", "the same", ours.cpu, theirs.cpu, None)
    together = measure_from_base(lambda: rig.time_peers(locks, "uv-cached", JOBS))
    yield Comparison(work, f"the uv builds, {JOBS} at a time", ours.time, together.time, None)
    makes = measure_from_base(lambda: sum(rig.time_make(t, "--python", py) for t, py in wanted))
    yield Comparison(
        "Six `make` runs in turn", "six uv builds in turn", makes.time, theirs.time, None
    )


def measure_rows(
    wanted: list[str], runs: int, rig: Callable[[str], BenchmarkRig]
) -> Iterator[Comparison]:
    """Yield the comparisons for the chosen rows. ``rig`` returns the rig for an engine."""
    if "resolve" in wanted:
        ours = [*ENVBUILD, "resolve", "torch", "--gpu", "T4", "--driver", "535"]
        theirs = [sys.executable, "-c", "import typer"]
        sides = measure_alternately(
            7 * runs, lambda _: time_command(ours)[0], lambda _: time_command(theirs)[0]
        )
        yield Comparison("`resolve`", "`import typer`", *sides, 2.5)
    embedded = None
    if "embedded" in wanted:
        embedded, peer = measure_cold(rig("embedded"), runs, ["uv"])
        rig("embedded").reset()
        yield Comparison("Cold, on the embedded engine", "uv on that engine", embedded, peer, None)
    stages = [stage for row, stage in (("cold", "uv"), ("pip", "pip")) if row in wanted]
    if stages:
        on_docker, *peers = measure_cold(rig("docker"), runs, stages)
        for stage, peer in zip(stages, peers, strict=True):
            max_ratio = 1.05 if stage == "uv" else None
            yield Comparison(
                "Cold `make torch`", f"{stage}, then `import torch`", on_docker, peer, max_ratio
            )
        if embedded:
            yield Comparison("Cold, on the embedded engine", "on Docker", embedded, on_docker, 1.3)
    if {"again", "added", "edit"} & set(wanted):
        yield from measure_warm(rig("docker"), runs, wanted)
    if "six" in wanted:
        yield from measure_six_images(rig("docker"))


def main() -> int:
    # Treat SIGTERM like Ctrl-C, so that the engines are stopped and their files removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = argparse.ArgumentParser(description="Time make and resolve against their peers.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--runs", type=int, default=3, choices=range(1, len(SMALL_PACKAGES) + 1))
    options = parser.parse_args()
    unknown = set(options.rows) - set(ROWS)
    if unknown:
        parser.error(f"there is no row {min(unknown)}")
    # An installed copy has bytecode, so the measured one must too.
    compileall.compile_dir(Path(envbuild.__file__).parent, quiet=1)
    rigs: list[BenchmarkRig] = []
    with ExitStack() as stack:
        # A socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eb-", dir="/tmp")))

        @cache
        def rig(engine: str) -> BenchmarkRig:
            rigs.append(BenchmarkRig(folder / engine, engine))
            stack.callback(rigs[-1].stop)
            rigs[-1].prepare()
            return rigs[-1]

        print("| Work | Peer | envbuild | The peer | Ratio | Limit |\n" + "|---" * 6 + "|")
        all_met = True
        for row in measure_rows(options.rows or list(ROWS), options.runs, rig):
            print(row, flush=True)
            all_met = all_met and (row.max_ratio is None or row.ratio <= row.max_ratio)
    peak = max((each.peak for each in rigs), default=0)
    if peak:
        print(f"\nenvbuild's own process used at most {peak / 1e6:.0f} MB.")
    return 0 if all_met and peak < MAX_MEMORY else 1


if __name__ == "__main__":
    sys.exit(main())
