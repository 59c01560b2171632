"""Read the files in ``matrices/packages/``."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import structs

from envbuild.matrix.data_files import read_toml
from envbuild.matrix.package_schema import GpuPackage, PackageRelease
from envbuild.util.errors import BadInputError


def read_packages(folder: Path) -> Iterator[GpuPackage]:
    """Yield the packages that the TOML files describe. A file with ``siblings`` gives several."""
    for path in sorted(folder.glob("*.toml")):
        family = read_toml(path, GpuPackage)
        for name in (family.name, *family.siblings):
            variants = tuple(
                structs.replace(row, distribution=row.distribution.format(name=name))
                for row in family.variants
            )
            yield structs.replace(family, name=name, siblings=(), variants=variants)


def releases_path(folder: Path, distribution: str) -> Path:
    """Return the path of the file with a distribution's derived rows, one JSON object a line."""
    return folder / "releases" / f"{distribution}.jsonl"


def read_releases(folder: Path, distribution: str) -> list[PackageRelease]:
    """Return a distribution's derived rows, or an empty list if it has none."""
    path = releases_path(folder, distribution)
    if not path.is_file():
        return []
    try:
        return msgspec.json.Decoder(PackageRelease).decode_lines(path.read_bytes())
    except msgspec.MsgspecError as error:
        raise BadInputError(f"{path}: {error}.") from error
