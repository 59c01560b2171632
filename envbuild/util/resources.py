"""The data that ships with envbuild."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def data_path(name: str) -> Path:
    """Find ``matrices``, ``templates`` or ``Dockerfile.base``, in a wheel or in a checkout."""
    packaged = PACKAGE / "data"
    return (packaged if packaged.is_dir() else PACKAGE.parent) / name
