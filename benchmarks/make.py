"""``make`` and ``resolve`` beside what people would write themselves.

    python benchmarks/make.py [--runs 3] [ROW ...]

The rows are resolve, embedded, cold, pip, again, added and six; by default, all. It needs root,
dockerd and 75 GB of disk, starts engines of its own, and leaves nothing. Exits 1 unless every ratio
is within its reach. docs/reference/measurements.md has the figures and the method.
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

from rig import ENVBUILD, Rig, cpu_seconds, timed

import envbuild

ROWS = ("resolve", "embedded", "cold", "pip", "again", "added", "six")
TORCHES, PYTHONS = ["2.8", "2.9", "2.10"], ["3.12", "3.13"]
SMALL = ["tqdm", "colorama", "toolz", "tabulate", "termcolor", "cachetools", "pyparsing"]
MEMORY = 300e6
JOBS = 3

Side = Callable[[int], float]


class Row(NamedTuple):
    work: str
    peer: str
    ours: list[float]
    theirs: list[float]
    reach: float | None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.theirs)

    def __str__(self) -> str:
        sides = (f"{_spread(side)} {self.unit}" for side in (self.ours, self.theirs))
        reach = f"{self.reach}" if self.reach else ""
        return f"| {self.work} | {self.peer} | {' | '.join(sides)} | {self.ratio:.2f} | {reach} |"


class Cost(NamedTuple):
    time: list[float]
    cpu: list[float]
    disk: list[float]


def _spread(values: list[float]) -> str:
    middle = f"{statistics.median(values):.3g}"
    return f"{middle} ({min(values):.3g}-{max(values):.3g})" if len(values) > 1 else middle


def in_turns(runs: int, *sides: Side) -> list[list[float]]:
    """Each side's figures. The order is reversed in every other run."""
    figures: list[list[float]] = [[] for _ in sides]
    for run in range(runs):
        for place in range(len(sides))[:: -1 if run % 2 else 1]:
            figures[place].append(sides[place](run))
    return figures


def cold(rig: Rig, runs: int, stages: list[str]) -> list[list[float]]:
    lock = rig.lock(["torch"])

    def side(stage: str | None) -> Side:
        def measure(_: int) -> float:
            rig.reset()
            return rig.peer(lock, stage) if stage else rig.make("torch")

        return measure

    return in_turns(runs, *map(side, [None, *stages]))


def warm(rig: Rig, runs: int, wanted: list[str]) -> Iterator[Row]:
    lock = rig.lock(["torch"])
    rig.reset()
    rig.make("torch")
    rig.peer(lock, "uv-cached")
    if "again" in wanted:
        sides = in_turns(runs, lambda _: rig.make("torch"), lambda _: rig.peer(lock, "uv-cached"))
        yield Row("`make` again", "cached build, then `import torch`", *sides, 0.5)
    if "added" in wanted:
        # Another package in each run, or the second would find the first one's image.
        locks = [rig.lock(["torch", name]) for name in SMALL[:runs]]
        sides = in_turns(
            runs,
            lambda run: rig.make("torch", SMALL[run]),
            lambda run: rig.peer(locks[run], "uv-cached"),
        )
        yield Row("One small package added", "uv, with a cache mount", *sides, 0.4)


def six(rig: Rig) -> Iterator[Row]:
    wanted = [(f"torch=={torch}.*", python) for torch in TORCHES for python in PYTHONS]
    locks = [rig.lock([torch], python) for torch, python in wanted]
    plan = f'requires = ["torch"]\n[matrix]\ntorch = {TORCHES}\npython = {PYTHONS}\n'

    def from_the_base(side: Callable[[], float]) -> Cost:
        rig.reset()
        stored, worked = rig.image_bytes(), cpu_seconds()
        seconds = side()
        return Cost([seconds], [cpu_seconds() - worked], [(rig.image_bytes() - stored) / 1e9])

    ours = from_the_base(lambda: rig.certify(plan, JOBS))
    theirs = from_the_base(lambda: sum(rig.peer(lock, "uv-cached") for lock in locks))
    work = f"Six images, `certify --jobs {JOBS}`"
    yield Row(work, "six uv builds in turn", ours.time, theirs.time, 0.6)
    yield Row("Their disk", "the same", ours.disk, theirs.disk, 0.55, "GB")
    yield Row("Their processor time", "the same", ours.cpu, theirs.cpu, None)
    together = from_the_base(lambda: rig.peers(locks, "uv-cached", JOBS))
    yield Row(work, f"the uv builds, {JOBS} at a time", ours.time, together.time, None)
    makes = from_the_base(lambda: sum(rig.make(t, "--python", py) for t, py in wanted))
    yield Row("Six `make` runs in turn", "six uv builds in turn", makes.time, theirs.time, None)


def measure(wanted: list[str], runs: int, rig: Callable[[str], Rig]) -> Iterator[Row]:
    if "resolve" in wanted:
        ours = [*ENVBUILD, "resolve", "torch", "--gpu", "T4", "--driver", "535"]
        theirs = [sys.executable, "-c", "import typer"]
        sides = in_turns(7 * runs, lambda _: timed(ours)[0], lambda _: timed(theirs)[0])
        yield Row("`resolve`", "`import typer`", *sides, 2.5)
    embedded = None
    if "embedded" in wanted:
        embedded, peer = cold(rig("embedded"), runs, ["uv"])
        rig("embedded").reset()
        yield Row("Cold, on the embedded engine", "uv on that engine", embedded, peer, 1.25)
    if stages := [stage for row, stage in (("cold", "uv"), ("pip", "pip")) if row in wanted]:
        on_docker, *peers = cold(rig("docker"), runs, stages)
        for stage, peer in zip(stages, peers, strict=True):
            reach = 1.25 if stage == "uv" else None
            yield Row("Cold `make torch`", f"{stage}, then `import torch`", on_docker, peer, reach)
        if embedded:
            yield Row("Cold, on the embedded engine", "on Docker", embedded, on_docker, None)
    if {"again", "added"} & set(wanted):
        yield from warm(rig("docker"), runs, wanted)
    if "six" in wanted:
        yield from six(rig("docker"))


def main() -> int:
    # So that the engines are stopped, and their gigabytes removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = argparse.ArgumentParser(description="Time make and resolve beside their peers.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--runs", type=int, default=3, choices=range(1, len(SMALL) + 1))
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    # As an installed copy has it.
    compileall.compile_dir(Path(envbuild.__file__).parent, quiet=1)
    rigs: list[Rig] = []
    with ExitStack() as stack:
        # A socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eb-", dir="/tmp")))

        @cache
        def rig(engine: str) -> Rig:
            rigs.append(Rig(folder / engine, engine))
            stack.callback(rigs[-1].stop)
            rigs[-1].prepare()
            return rigs[-1]

        print("| Work | Peer | envbuild | The peer | Ratio | Reach |\n" + "|---" * 6 + "|")
        is_met = True
        for row in measure(options.rows or list(ROWS), options.runs, rig):
            print(row, flush=True)
            is_met = is_met and (row.reach is None or row.ratio <= row.reach)
    if peak := max((each.peak for each in rigs), default=0):
        print(f"\nenvbuild's own process held at most {peak / 1e6:.0f} MB.")
    return int(not is_met or peak >= MEMORY)


if __name__ == "__main__":
    sys.exit(main())
