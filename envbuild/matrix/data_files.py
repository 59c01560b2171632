"""Read the CSV and TOML files in ``matrices/``, and validate them against their schemas."""

import csv
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from envbuild.matrix.toml_cache import parse_toml_cached
from envbuild.util.errors import BadInputError

T = TypeVar("T")


def read_csv(path: Path, row_type: type[T]) -> list[T]:
    """Return the rows of a CSV file. An empty cell gets its field's default."""
    rows = []
    with path.open(encoding="utf-8", newline="") as file:
        for line_number, cells in enumerate(csv.DictReader(file), start=2):
            fields = {column: value for column, value in cells.items() if value}
            rows.append(_convert_fields(fields, row_type, f"{path}, line {line_number}"))
    return rows


def read_toml(path: Path, schema: type[T]) -> T:
    """Return the content of a TOML file as a value of the type ``schema``."""
    return _convert_fields(parse_toml_cached(path), schema, str(path))


def _convert_fields(fields: dict[str, Any], schema: type[T], location: str) -> T:
    try:
        return msgspec.convert(fields, schema, strict=False)
    except msgspec.ValidationError as error:
        raise BadInputError(f"{location}: {error}.") from error
