"""Explain why conda packages cannot be installed, and name the smallest change that helps."""

import re
import shlex
import textwrap
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from envbuild.compatibility.other_hardware import NEVER_MARKER
from envbuild.indexes.conda_solver import CondaConflictError
from envbuild.locking.conda.environment_solver import Choices, EnvironmentSolver, Foundation
from envbuild.locking.conda.listing import PackageListing
from envbuild.locking.solvers.interface import ConflictError
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import format_version_range
from envbuild.model.conda_spec import CondaSpec
from envbuild.model.request import Request
from envbuild.projects.conda.package_names import find_index_name

_MAX_EXPLAINED = 5
_MAX_SOLVER_LINES = 12
_MAX_LINE_LENGTH = 200
_MAX_VERSIONS = 6


class UnsolvableSpecsError(CondaConflictError, ConflictError):
    """The conda specs have no solution. They have one with the ``--override`` values given."""

    def __init__(self, message: str, overrides: tuple[str, ...]) -> None:
        flags = " ".join(f"--override {shlex.quote(override)}" for override in overrides)
        super().__init__(message, f"The conda packages can be installed if you add: {flags}")
        self.overrides = overrides


class WheelsOverCondaError(ConflictError):
    """The wheels conflict with each other or with the conda packages."""

    def __init__(self, message: str, hint: str | None, pip_request: Request) -> None:
        super().__init__(message, hint)
        self.pip_request = pip_request
        """A request for pip alone with the same pins, in which to look for those to change."""


def make_refusal(
    foundation: Foundation,
    choices: Choices,
    solver: EnvironmentSolver,
    listing: PackageListing,
    matrix: Matrix,
) -> UnsolvableSpecsError:
    """Return the error for choices of which some need the user's consent."""
    solved = solver.solve(foundation, choices)
    versions = {record.name: record.version for record in solved.records} if solved else {}
    causes = []
    overrides = []
    solver_message = ""
    for position, (wanted, option) in enumerate(choices):
        if not option.needs_consent:
            continue
        spec = wanted.spec
        name = find_index_name(spec.name, matrix) or canonicalize_name(spec.name).strip("-")
        version = versions.get(spec.name, "")
        if option.spec is None:
            overrides.append(f"{name}; {NEVER_MARKER}")
        else:
            # An override is in pip's syntax, which has no version such as 9e.
            overrides.append(f"{name}=={version}" if re.fullmatch(r"[0-9.]+", version) else name)
        missing = _describe_missing(spec, foundation.pythons, listing)
        causes.append(missing or f"{spec.label} conflicts with the other packages or the target.")
        if not missing and not solver_message:
            as_asked = (wanted, next(wanted.list_options()))
            solver_message = solver.explain(foundation, [*choices[:position], as_asked])

    lines = [f"The conda packages cannot be installed. {' '.join(causes[:_MAX_EXPLAINED])}"]
    if len(causes) > _MAX_EXPLAINED:
        lines[0] += f" {len(causes) - _MAX_EXPLAINED} more packages have such problems."
    for line in solver_message.splitlines()[:_MAX_SOLVER_LINES]:
        is_long = len(line) > _MAX_LINE_LENGTH
        lines.append(f"  {textwrap.shorten(line, _MAX_LINE_LENGTH) if is_long else line}")
    return UnsolvableSpecsError("\n".join(lines), tuple(dict.fromkeys(overrides)))


def _describe_missing(
    spec: CondaSpec, pythons: Sequence[str], listing: PackageListing
) -> str | None:
    """Say what the channels have in place of a spec, or return None if they have it."""
    channel = "" if spec.channel in listing.channels.closed else spec.channel
    if listing.has_build_for_pythons(spec._replace(channel=channel), pythons):
        return None
    lacks = f"The channel {channel} does not have" if channel else "No usable channel has"
    if listing.find_records(spec._replace(channel=channel)):
        return f"{lacks} {spec.label} for Python {format_version_range(pythons)}."
    if listing.find_records(CondaSpec(spec.name, spec.version, channel=channel)):
        return f"{lacks} the build {spec.label}."
    records = listing.find_records(CondaSpec(spec.name, channel=channel))
    if not records:
        closed = ", ".join(listing.channels.closed)
        return f"{lacks} {spec.name}" + (f" (not usable: {closed})." if closed else ".")
    newest = list(dict.fromkeys(record.version for record in records))[:_MAX_VERSIONS]
    return f"{lacks} {spec.without_build().label} (the newest are {', '.join(newest)})."
