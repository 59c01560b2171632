"""Export an image as a tar archive or a ``.sif`` file, or its package list as an SBOM."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from envbuild.engines.apptainer import UNSAFE_IN_APPTAINER_FOLDERS, find_apptainer
from envbuild.engines.engine import Engine
from envbuild.engines.images import Image
from envbuild.indexes.local_folders import sha256_of
from envbuild.model.certificate import ImageName
from envbuild.publishing.image_archive import save_image_archive
from envbuild.publishing.sbom import create_image_sbom
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.output_files import OutputFile
from envbuild.util.paths import cache_dir, require_free_space
from envbuild.util.progress import SILENT, Progress
from envbuild.util.scratch_folders import scratch_folder

ExportFormat = Literal["tar", "sif", "cyclonedx"]

_FORMATS_BY_SUFFIX: dict[str, ExportFormat] = {".tar": "tar", ".sif": "sif", ".json": "cyclonedx"}
# The disk space that a file needs, as a multiple of the image's size.
_SIZE_FACTORS: dict[ExportFormat, float] = {"tar": 1.05, "sif": 0.6, "cyclonedx": 0}
# Converting to .sif keeps three copies for a while: the archive, its layers, and those unpacked.
_CONVERSION_SIZE_FACTOR = 3.3


class ExportDestination(NamedTuple):
    """A file to write, and its format."""

    file: OutputFile
    format: ExportFormat


class ExportedFile(Struct, frozen=True):
    """The path, format, size and checksum of a file that ``envbuild export`` wrote."""

    path: str
    format: ExportFormat
    size: int
    sha256: str


class ExportReport(Struct, frozen=True):
    """The result of an export. ``envbuild export --json`` prints it."""

    image: ImageName
    """The exported image. For a tar archive, this has the name that ``docker load`` gives it."""
    files: tuple[ExportedFile, ...]


def parse_destinations(
    output: Path, sbom: Path | None = None, *, force: bool = False
) -> list[ExportDestination]:
    """Return the files that ``export`` will write, each with the format that its suffix implies.

    ``output`` and ``sbom`` are the values of ``--output`` and ``--sbom``. Raise an error if a file
    may not be written. This needs no container engine, so a bad file name is reported before an
    engine is started.
    """
    output_format = _FORMATS_BY_SUFFIX.get(output.suffix.lower())
    if output_format is None:
        raise BadInputError(
            f"The file name {quoted(str(output))} does not end in a known format.",
            "End it in .tar for Docker and Podman, .sif for Apptainer, or .cdx.json for an SBOM.",
        )
    destinations = [ExportDestination(OutputFile(output, force, "export"), output_format)]
    if sbom:
        if sbom.suffix.lower() != ".json":
            raise BadInputError(f"An SBOM is JSON, and {sbom} is not.", "End its name in .cdx.json")
        if output_format == "cyclonedx":
            raise BadInputError("Both -o and --sbom name an SBOM.", "Leave --sbom out.")
        if os.path.realpath(sbom) == os.path.realpath(output):
            raise BadInputError(f"{output} and {sbom} are the same file.")
        destinations.append(ExportDestination(OutputFile(sbom, force, "SBOM"), "cyclonedx"))
    for destination in destinations:
        destination.file.check()
    return destinations


def export_image(
    image: Image,
    engine: Engine,
    destinations: Sequence[ExportDestination],
    progress: Progress = SILENT,
) -> ExportReport:
    """Write an image to each destination. No file is created or replaced until all are complete."""
    image_name = image.ref
    written = {}
    # The SBOM goes first, because it is quick to write, and fails for an image without a lock.
    sbom_first = sorted(destinations, key=lambda destination: destination.format != "cyclonedx")
    with ExitStack() as replacements:
        for file, file_format in sbom_first:
            partial_path = replacements.enter_context(file.replacing())
            size = image.size * _SIZE_FACTORS[file_format]
            hint = "Free some space, or use another disk."
            _require_space(partial_path.parent.parent, size, f"Writing {file.path}", hint)
            if file_format == "cyclonedx":
                partial_path.write_bytes(create_image_sbom(engine, image))
            elif file_format == "sif":
                _write_sif(image, engine, partial_path, progress)
            else:
                progress.step("Saving the image")
                image_name = save_image_archive(engine, image, partial_path) or image.id
            written[file.path] = ExportedFile(
                # JSON must be valid UTF-8, and a file name need not be.
                path=os.fsencode(file.path).decode(errors="replace"),
                format=file_format,
                size=partial_path.stat().st_size,
                sha256=sha256_of(partial_path),
            )
        # Another program may have created one of the files meanwhile. Then none is replaced.
        for destination in destinations:
            destination.file.check()
    files = tuple(written[destination.file.path] for destination in destinations)
    return ExportReport(ImageName(image_name, image.id), files)


def _write_sif(image: Image, engine: Engine, path: Path, progress: Progress) -> None:
    """Write an image as a ``.sif`` file, by saving a tar archive and converting it in Apptainer."""
    apptainer = find_apptainer(progress)
    work_folder = cache_dir("work")
    parent = Path(apptainer.scratch or work_folder)
    if UNSAFE_IN_APPTAINER_FOLDERS.search(str(parent.resolve())):
        # Apptainer would read part of this path as syntax.
        parent = Path("/var/tmp")
    hint = f"Free some space, or set {apptainer.prefix}_TMPDIR to a folder on another disk."
    _require_space(parent, image.size * _CONVERSION_SIZE_FACTOR, "Converting the image", hint)

    temporary_folder: AbstractContextManager[str | Path]
    if parent == work_folder:
        # If this process is killed, `envbuild prune` finds this folder and removes it.
        temporary_folder = scratch_folder()
    else:
        temporary_folder = tempfile.TemporaryDirectory(prefix="envbuild-", dir=parent)
    with temporary_folder as folder:
        archive = Path(folder, "image.tar")
        progress.step("Saving the image")
        engine.save(image.id, archive)
        progress.step(f"Converting it with {apptainer.description}")
        apptainer.convert_to_sif(archive, path)


def _require_space(folder: Path, size: float, action: str, hint: str) -> None:
    """Raise an error with ``hint`` if the folder's disk has fewer than ``size`` bytes free.

    ``action`` says in the message what needs the space, such as "Converting the image".
    """
    try:
        require_free_space(folder, size, action)
    except UnavailableError as error:
        raise UnavailableError(error.message, hint) from error
