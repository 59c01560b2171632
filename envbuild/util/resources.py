"""Find the data files that ship with envbuild."""

from pathlib import Path

PACKAGE_DIR = Path(__file__).resolve().parents[1]


def data_path(name: str) -> Path:
    """Return the path of ``matrices``, ``templates`` or ``Dockerfile.base``."""
    # A wheel has them inside the package, and a checkout has them beside it.
    in_wheel = PACKAGE_DIR / "data"
    if in_wheel.is_dir():
        return in_wheel / name
    return PACKAGE_DIR.parent / name
