"""Write the notes that say where a conda environment differs from the request, and why."""

from collections.abc import Iterable

from rattler import Version

from envbuild.locking.conda.conda_request import Change
from envbuild.locking.conda.environment_search import EnvironmentSearch
from envbuild.locking.conda.listing import matches_build
from envbuild.locking.conda.wheels_on_top import Layers
from envbuild.matrix.versions import is_in_series

_REFITTED = "These have another build, with CUDA for the target"
_CPU_ONLY = "The frameworks are CUDA builds, so these are left out"
_AS_WHEEL_FOR_PIP = "pip needs other versions of these than conda's, so they come from wheels"


def describe_environment(
    layers: Layers, changes: Iterable[Change], search: EnvironmentSearch, *, is_update: bool
) -> list[str]:
    """Return the notes for a lock. ``changes`` are those that the search does not know of."""
    conda = search.conda
    items: dict[str, list[str]] = {}
    all_changes = [*changes, *conda.changes, *_list_changes(layers, search)]
    for heading, item in all_changes:
        # The pin of CUDA has a note of its own.
        if item != conda.cuda_origin or item.split()[0] not in conda.cuda_packages:
            items.setdefault(heading, []).append(item)
    notes = [f"{heading}: {', '.join(dict.fromkeys(names))}." for heading, names in items.items()]
    notes += _describe_cuda(layers, search)
    if not is_update and not conda.cuda:
        notes += _describe_older_releases(layers, search)
    return notes


def _list_changes(layers: Layers, search: EnvironmentSearch) -> list[Change]:
    conda = search.conda
    records = {record.name: record for record in layers.environment.records}
    changes = []
    for name, spec in conda.frameworks.items():
        record = records.get(name)
        if record and not record.is_stand_in and not matches_build(record.build, spec.build):
            changes.append((_REFITTED, f"{name} {record.version} ({record.build})"))
    if "cpuonly" in conda.named - records.keys():
        changes.append((_CPU_ONLY, "cpuonly"))
    for _, option in layers.found.choices:
        kept = option.preferred and records.get(option.preferred.name)
        if option.change and not (
            kept and option.preferred and kept.version == option.preferred.version
        ):
            changes.append(option.change)
        if option.wheel and option.spec and not option.change and option.spec.name in records:
            changes.append((_AS_WHEEL_FOR_PIP, option.spec.name))
    return changes


def _describe_cuda(layers: Layers, search: EnvironmentSearch) -> list[str]:
    """Return notes on a CUDA pin that is not kept, and on a CUDA that the driver partly runs."""
    conda, environment = search.conda, layers.environment
    conda_cuda = search.fit.find_cuda(environment.records)
    stack = (environment.stack or layers.wheels.choice.candidate).stack(environment.python)
    notes = []
    if conda.cuda and conda.cuda_origin.split()[0] in conda.named:
        is_kept_by_conda = conda_cuda and is_in_series(conda_cuda, conda.cuda)
        is_kept_by_stack = stack.cuda and is_in_series(stack.cuda, conda.cuda)
        cannot = f"The CUDA {conda.cuda} of {conda.cuda_origin} cannot be kept"
        if not any(is_in_series(cuda, conda.cuda) for cuda in search.fit.series):
            cannot += ", since it does not run on the target"
        if stack.cuda and not is_kept_by_stack and is_kept_by_conda:
            notes.append(f"{conda.cuda_origin} does not apply to the wheels, which are {stack}.")
        elif stack.cuda and not is_kept_by_stack:
            notes.append(f"{cannot}. The image has {stack}.")
        elif not stack.cuda and not is_kept_by_conda:
            notes.append(
                f"{cannot}. The image has {f'CUDA {conda_cuda}' if conda_cuda else 'none'}."
            )
    if conda_cuda and conda_cuda != stack.cuda:
        notes += search.fit.judge_driver(conda_cuda).warnings
    return notes


def _describe_older_releases(layers: Layers, search: EnvironmentSearch) -> list[str]:
    """Return a note on the requested packages that would be newer on another GPU or driver."""
    environment = layers.environment
    if search.required_cuda or not search.fit.find_cuda(environment.records):
        return []
    foundation = layers.found.foundation._replace(pythons=(environment.python,))
    unlimited = {
        r.name: r.version for r in search.solver.solve_for_any_gpu(foundation, layers.found.choices)
    }
    older = [
        f"{record.name} {record.version} (not {unlimited[record.name]})"
        for record in environment.records
        if record.name in search.conda.named & unlimited.keys()
        and Version(record.version) < Version(unlimited[record.name])
    ]
    if not older:
        return []
    return [
        f"To suit the target's GPU and driver, these are not conda's choice: {', '.join(older)}."
    ]
