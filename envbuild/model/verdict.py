"""The result of applying compatibility rules."""

from collections.abc import Iterable
from typing import NamedTuple

from envbuild.matrix.causes import Problem


class Verdict(NamedTuple):
    """The problems and warnings that the rules found. A stack fits if there is no problem.

    The warnings are kept by kind, because the resolver ranks stacks by the kinds that they have.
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
    """Return one verdict with the problems and warnings of all these, without duplicates."""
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
