"""List the formats of conda and pixi that ``-r`` reads."""

from envbuild.projects.conda.environment_file import read_environment_yml
from envbuild.projects.documents import MAX_YAML_BYTES
from envbuild.projects.file_format import FileFormat

CONDA_FORMATS = (
    FileFormat(
        ("*.yml", "*.yaml"),
        lambda file: read_environment_yml(file.text, file.matrix),
        max_bytes=MAX_YAML_BYTES,
    ),
)
