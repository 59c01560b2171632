"""Define ``Verdict``: the problems and warnings that the compatibility rules found in a stack."""

from collections.abc import Iterable
from typing import NamedTuple

from envbuild.matrix.causes import Problem


class Verdict(NamedTuple):
    """The problems and warnings that compatibility rules found. A stack fits if it has no problems.

    Each kind of warning has a separate field, because the resolver uses the kinds to rank stacks.
    """

    problems: tuple[Problem, ...] = ()
    ptx_warnings: tuple[str, ...] = ()
    driver_warnings: tuple[str, ...] = ()
    fault_warnings: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings of every kind."""
        return self.ptx_warnings + self.driver_warnings + self.fault_warnings


FITS = Verdict()
"""The verdict with no problem and no warning."""


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Merge several verdicts into one that has all their problems and warnings, each only once."""
    combined = FITS
    for verdict in verdicts:
        if verdict != FITS:
            combined = Verdict(
                tuple(dict.fromkeys(combined.problems + verdict.problems)),
                tuple(dict.fromkeys(combined.ptx_warnings + verdict.ptx_warnings)),
                tuple(dict.fromkeys(combined.driver_warnings + verdict.driver_warnings)),
                tuple(dict.fromkeys(combined.fault_warnings + verdict.fault_warnings)),
            )
    return combined
