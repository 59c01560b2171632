"""Explain why conda packages cannot be installed, and name the smallest change that helps."""

import textwrap

from envbuild.indexes.conda_solver import CondaConflictError
from envbuild.locking.conda.environment_solver import Choices, EnvironmentSolver, Foundation
from envbuild.locking.conda.listing import PackageListing
from envbuild.model.conda_spec import CondaSpec

_MAX_EXPLAINED = 5
_MAX_SOLVER_LINES = 12
_MAX_VERSIONS = 6


def make_refusal(
    foundation: Foundation, choices: Choices, solver: EnvironmentSolver, listing: PackageListing
) -> CondaConflictError:
    """Return the error for choices of which some need the user's consent."""
    solved = solver.solve(foundation, choices)
    versions = {record.name: record.version for record in solved.records} if solved else {}
    causes = []
    changes = []
    flags = []
    solver_message = ""
    for position, (wanted, option) in enumerate(choices):
        if not option.flag:
            continue
        spec = wanted.spec
        flags.append(option.flag)
        if option.spec:
            changes.append(f"{spec.name} {versions.get(spec.name, 'in another version')}")
        else:
            changes.append(f"no {spec.name}")
        missing = _describe_missing(spec, listing)
        causes.append(missing or f"{spec.label} conflicts with the other packages or the target.")
        if not missing and not solver_message:
            as_asked = (wanted, next(wanted.list_options()))
            solver_message = solver.explain(foundation, [*choices[:position], as_asked])

    lines = [f"The conda packages cannot be installed. {' '.join(causes[:_MAX_EXPLAINED])}"]
    if len(causes) > _MAX_EXPLAINED:
        lines[0] += f" {len(causes) - _MAX_EXPLAINED} more packages have such problems."
    for line in solver_message.splitlines()[:_MAX_SOLVER_LINES]:
        lines.append("  " + textwrap.shorten(line, 200) if len(line) > 200 else f"  {line}")
    return CondaConflictError(
        "\n".join(lines),
        f"The conda packages can be installed with {', '.join(changes)}. "
        f"For that, add: {' '.join(flags)}",
    )


def _describe_missing(spec: CondaSpec, listing: PackageListing) -> str | None:
    """Say what the channels have in place of a spec, or return None if they have it."""
    channel = "" if spec.channel in listing.channels.closed else spec.channel
    if listing.find_records(spec._replace(channel=channel)):
        return None
    lacks = f"The channel {channel} has no" if channel else "No usable channel has"
    if listing.find_records(CondaSpec(spec.name, spec.version, channel=channel)):
        return f"{lacks} the build {spec.label}.".replace("has no the", "lacks the")
    records = listing.find_records(CondaSpec(spec.name, channel=channel))
    if not records:
        closed = ", ".join(listing.channels.closed)
        return f"{lacks} {spec.name}" + (f" (not usable: {closed})." if closed else ".")
    newest = list(dict.fromkeys(record.version for record in records))[:_MAX_VERSIONS]
    return f"{lacks} {spec.without_build().label} (the newest are {', '.join(newest)})."
