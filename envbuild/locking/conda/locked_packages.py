"""Convert a solved conda environment to the entries of a lock."""

from collections.abc import Iterable, Mapping

from msgspec import structs

from envbuild.compatibility.conda_frameworks import is_conda_cuda_package
from envbuild.indexes.conda_solver import CondaRecord
from envbuild.locking.conda.wheels_on_top import Layers, installed_records
from envbuild.matrix.tables import Matrix
from envbuild.model.conda_package import CondaLayer, CondaPackage
from envbuild.util.errors import BadInputError


def make_conda_entries(layers: Layers, matrix: Matrix) -> tuple[CondaPackage, ...]:
    """Return a lock entry for each conda package, with its image layer and its distributions."""
    records = {record.name: record for record in installed_records(layers.environment)}
    foundation = layers.found.foundation
    frameworks = [
        spec.name for spec in (*(b.spec for b in foundation.builds), *foundation.companions)
    ]
    requested = {"python", *frameworks}
    requested.update(o.spec.name for w, o in layers.found.choices if w.install and o.spec)
    of_python = _with_dependencies(["python", "python_abi"], records)
    of_frameworks = _with_dependencies(frameworks, records)

    entries = []
    for name, record in records.items():
        if not record.sha256:
            raise BadInputError(
                f"The channel {record.channel} gives no sha256 for {record.file}.",
                "Index the channel again with a current conda-index or rattler-index.",
            )
        layer: CondaLayer = "packages"
        if name in of_python:
            layer = "python"
        elif is_conda_cuda_package(name, matrix) and "python" not in record.dependency_names:
            layer = "cuda"
        elif name in of_frameworks:
            layer = "framework"
        provides = {
            distribution_name: distribution.installed_version
            for distribution_name, distribution in sorted(layers.distributions.items())
            if distribution.record is record and distribution.installed_version
        }
        entries.append(
            structs.replace(
                record.as_package(), layer=layer, requested=name in requested, provides=provides
            )
        )
    return tuple(entries)


def _with_dependencies(names: Iterable[str], records: Mapping[str, CondaRecord]) -> set[str]:
    found = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in records and name not in found:
            found.add(name)
            pending += records[name].dependency_names
    return found
