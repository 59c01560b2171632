"""Find the frameworks among a request's conda packages, and describe them as pip requirements."""

from msgspec import structs

from envbuild.compatibility.requested_frameworks import find_owning_framework
from envbuild.matrix.schema import Framework
from envbuild.matrix.tables import Matrix
from envbuild.model.conda_spec import CondaSpec, parse_conda_spec
from envbuild.model.request import Request


def find_conda_framework(name: str, matrix: Matrix) -> Framework | None:
    """Return the framework that a conda package belongs to: torch for ``libtorch``."""
    row = matrix.find_conda_framework_package(name)
    return find_owning_framework(row.distribution if row else name, matrix)


def is_framework_part(name: str, matrix: Matrix) -> bool:
    """Return whether a framework installs this conda package by itself, as with ``libtorch``."""
    row = matrix.find_conda_framework_package(name)
    return row is not None and row.role == "part"


def is_conda_cuda_package(name: str, matrix: Matrix) -> bool:
    """Return whether a conda package is a part of CUDA, or another of NVIDIA's libraries."""
    row = matrix.find_naming(name)
    return row is not None and row.kind in ("cuda", "nvidia")


def framework_requirement(spec: CondaSpec, matrix: Matrix) -> str:
    """Return pip's requirement for the same releases: ``torch==2.1.*`` for ``pytorch=2.1``."""
    row = matrix.find_conda_framework_package(spec.name)
    return f"{row.distribution if row else spec.name}{spec.pip_specifier() or ''}"


def read_conda_specs(request: Request) -> dict[str, CondaSpec]:
    """Return a request's conda specs by name. A lock's pin replaces the spec that it came from."""
    pins = {pin.name: pin for pin in map(parse_conda_spec, request.conda_pins)}
    return {spec.name: pins.get(spec.name, spec) for spec in map(parse_conda_spec, request.conda)}


def python_range(spec: CondaSpec) -> str:
    """Return the Python series that conda's spec of ``python`` allows, in pip's syntax."""
    return f"=={spec.series}.*" if spec.series else str(spec.pip_specifier() or "")


def with_conda_frameworks(request: Request, matrix: Matrix) -> Request:
    """Return the request as if its conda frameworks and its Python had been given for pip.

    The compatibility matrix has only wheels. They are what a lock falls back on if conda has no
    build that fits, so they answer whether the request can run on a target.
    """
    if not request.conda:
        return request
    specs = read_conda_specs(request)
    requirements = [
        framework_requirement(spec, matrix)
        for spec in specs.values()
        if find_conda_framework(spec.name, matrix) and not is_framework_part(spec.name, matrix)
    ]
    ranges = [request.requires_python]
    if "python" in specs and not request.python:
        ranges.append(python_range(specs["python"]))
    return structs.replace(
        request,
        requirements=(*request.requirements, *requirements),
        requires_python=",".join(filter(None, ranges)) or None,
        conda=(),
    )
