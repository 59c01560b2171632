"""The rules, asked the other way round: which GPUs and drivers does a stack serve?"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby

from msgspec import Struct

from envbuild.compatibility.rules import judge
from envbuild.matrix.tables import GLOBAL
from envbuild.model.stack import Part
from envbuild.model.target import Machine
from envbuild.nvidia import drivers


class Reach(Struct, frozen=True):
    """The compute capabilities and Linux drivers that a stack serves."""

    compute_capabilities: tuple[str, ...]
    min_driver: str
    full_driver: str
    """From this driver on, nothing rests on minor-version compatibility."""

    def __str__(self) -> str:
        if not self.compute_capabilities:
            return "no known GPU"
        rows = GLOBAL.architectures
        spans = []
        for group in capability_spans(self.compute_capabilities):
            names = [f"{rows[capability].name} ({capability})" for capability in group]
            spans.append(names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}")
        text = f"{', '.join(spans)}; driver {self.min_driver} or newer"
        return (
            text if self.full_driver == self.min_driver else f"{text} ({self.full_driver} in full)"
        )


def capability_spans(served: Sequence[str]) -> list[list[str]]:
    """The capabilities in runs with no gap."""
    return [list(run) for wanted, run in groupby(capabilities(), served.__contains__) if wanted]


def reach_where(cuda: str, fits: Callable[[Machine], bool]) -> Reach:
    """The reach of a stack on this CUDA, given a way to try it on one GPU."""
    served = tuple(c for c in capabilities() if fits(Machine(compute_capability=c)))
    return Reach(served, drivers.oldest_driver(cuda), GLOBAL.toolkits[cuda].linux)


def reach_of(parts: Sequence[Part], cuda: str | None, cudnn: str | None) -> Reach | None:
    """A stack's reach according to the matrix. One with no CUDA has none."""
    if cuda is None or not parts:
        return None
    return reach_where(cuda, lambda machine: not judge(parts, cuda, cudnn, [machine]).problems)


@cache
def capabilities() -> list[str]:
    """Those of GPUs that can be had in an x86-64 machine, oldest first."""
    sold = {gpu.capability for gpu in GLOBAL.gpus if gpu.platform is None}
    return [capability for capability in GLOBAL.architectures if capability in sold]
