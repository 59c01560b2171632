"""List the formats of conda and pixi that ``-r`` reads."""

from envbuild.projects.conda.conda_lock import read_conda_lock
from envbuild.projects.conda.environment_file import read_environment_yml
from envbuild.projects.conda.pixi_lock import read_pixi_lock
from envbuild.projects.conda.pixi_manifest import read_pixi_toml
from envbuild.projects.documents import MAX_YAML_BYTES
from envbuild.projects.file_format import MAX_LOCK_BYTES, FileFormat

_CONDA_LOCK_NAMES = ("conda-lock.yml", "conda-lock.yaml")
# The manifest of a lock with another name is unknown.
_OTHER_CONDA_LOCK_NAMES = ("*conda-lock*.yml", "*conda-lock*.yaml")

CONDA_FORMATS = (
    FileFormat(("pixi.toml",), read_pixi_toml),
    FileFormat(("pixi.lock",), read_pixi_lock, "lock", "pixi.toml", MAX_LOCK_BYTES),
    FileFormat(("pixi.lock",), read_pixi_lock, "lock", "pyproject.toml", MAX_LOCK_BYTES),
    FileFormat(_CONDA_LOCK_NAMES, read_conda_lock, "lock", "environment.yml", MAX_LOCK_BYTES),
    FileFormat(_OTHER_CONDA_LOCK_NAMES, read_conda_lock, "lock", None, MAX_LOCK_BYTES),
    FileFormat(
        ("*.yml", "*.yaml"),
        lambda file: read_environment_yml(file.text),
        max_bytes=MAX_YAML_BYTES,
    ),
)
