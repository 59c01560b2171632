"""Put a ``Lock`` together. New locks, changed locks and locks of an environment all end here."""

from collections.abc import Collection, Iterable, Sequence

import msgspec

from envbuild.matrix.tables import Matrix
from envbuild.model.lock import CondaPackage, Lock, LockedFile, parse_lock
from envbuild.model.request import Request
from envbuild.model.stack import Stack, StackPart
from envbuild.nvidia.packages import is_cudnn_wheel
from envbuild.util.errors import BadInputError

_FROM_INDEXES = "The solution from the indexes"


def assemble_lock(
    *,
    stack: Stack,
    entries: Iterable[LockedFile],
    requested: Iterable[str],
    conda: tuple[CondaPackage, ...],
    toolkit: tuple[CondaPackage, ...],
    variables: dict[str, str],
    apt: tuple[str, ...],
    base: str | None,
    cuda_from_base: bool,
    vendor_variant: str | None,
    cuda_compat: str | None = None,
    notes: Iterable[str] = (),
    devel: bool = False,
    compiler: tuple[CondaPackage, ...] = (),
    origin: str = _FROM_INDEXES,
) -> Lock:
    """Return a validated lock. ``entries`` are its wheels and sdists, in any order.

    ``origin`` says where the values came from, for the error if one is invalid. The other arguments
    are the fields of ``Lock``.
    """
    sorted_entries = sorted(entries, key=lambda entry: entry.name)
    lock = Lock(
        schema=1,
        platform="linux/amd64",
        stack=stack,
        requested=tuple(sorted(requested)),
        conda=conda,
        wheels=tuple(entry for entry in sorted_entries if not entry.is_source),
        sdists=tuple(entry for entry in sorted_entries if entry.is_source),
        toolkit=toolkit,
        apt=apt,
        base=base,
        variables=variables,
        cuda_from_base=cuda_from_base,
        cuda_compat=cuda_compat,
        vendor_variant=vendor_variant,
        notes=tuple(notes),
        compiler=compiler,
        devel=devel,
    )
    return validate_lock(lock, origin)


def validate_lock(lock: Lock, origin: str = _FROM_INDEXES) -> Lock:
    """Check a lock as strictly as an untrusted lock file, since its values go into a Dockerfile."""
    return parse_lock(msgspec.json.encode(lock), origin)


def framework_variables(parts: Sequence[StackPart], requested: Collection[str]) -> dict[str, str]:
    """Return the frameworks' environment variables. If two set the same one, the first wins."""
    variables: dict[str, str] = {}
    for framework, build in reversed(parts):
        variables |= build.variables
        for name in sorted(requested):
            variables |= framework.variables_with.get(name, {})
    return dict(sorted(variables.items()))


def find_vendor_variant(parts: Sequence[StackPart]) -> str | None:
    """Return the variant, such as ``cu126``, of the first build that is from PyTorch's index."""
    return next((build.variant for _, build in parts if build.index == "vendor"), None)


def find_vendor_image(parts: Sequence[StackPart]) -> str | None:
    """Return the base image of the first framework that is distributed as an image."""
    return next((build.image for _, build in parts if build.image), None)


def find_cudnn_version(entries: Iterable[LockedFile], matrix: Matrix) -> str | None:
    """Return the version of cuDNN, without its build number, if one of the entries is its wheel."""
    for entry in entries:
        if is_cudnn_wheel(entry.name, matrix):
            return ".".join(entry.version.split(".")[:3])
    return None


def find_indirect_frameworks(
    packages: Collection[str], stack_frameworks: Collection[str], matrix: Matrix
) -> list[str]:
    """Return those of the packages that are a framework which the stack does not have yet.

    Such a framework came in as a dependency, and must fit the target like a requested one.
    """
    names = []
    for framework in matrix.frameworks.values():
        if framework.name not in stack_frameworks:
            names += sorted(framework.packages.intersection(packages))
    return names


def check_hashes(entries: Iterable[LockedFile], request: Request) -> None:
    """Raise ``BadInputError`` if a file has none of the hashes that the request gives for it."""
    packages_with_hashes = {name for name, _ in request.hashes}
    for entry in entries:
        if entry.name in packages_with_hashes and (entry.name, entry.sha256) not in request.hashes:
            raise BadInputError(
                f"{entry.file} has sha256 {entry.sha256}, which is not among the hashes that the "
                f"requirements give for {entry.name}.",
                "If they were made for another Python, name it with --python.",
            )
