"""Writing an image, or the list of what it holds, to files."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from envbuild.engines.apptainer import SPECIAL_IN_OWN_PATHS, find_apptainer
from envbuild.engines.engine import Engine, Image
from envbuild.indexes.local_folders import sha256_of
from envbuild.model.certificate import ImageName
from envbuild.publishing import image_archive
from envbuild.publishing.sbom import sbom_of
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError, quoted
from envbuild.util.output_files import OutputFile
from envbuild.util.progress import SILENT, Progress

Format = Literal["tar", "sif", "cyclonedx"]

_FORMATS: dict[str, Format] = {".tar": "tar", ".sif": "sif", ".json": "cyclonedx"}
# Disk for each byte of the image. Converting holds the archive, its layers, and those unpacked.
_SIZES: dict[Format, float] = {"tar": 1.05, "sif": 0.6, "cyclonedx": 0}
_CONVERTING = 3.3


class Destination(NamedTuple):
    file: OutputFile
    format: Format


class File(Struct, frozen=True):
    path: str
    format: Format
    size: int
    sha256: str


class Exported(Struct, frozen=True):
    image: ImageName
    """Under the name that loading the tar file gives it."""
    files: tuple[File, ...]


def destinations(
    output: Path, sbom: Path | None = None, *, force: bool = False
) -> list[Destination]:
    """What these names ask for. It needs no engine, so a wrong one is refused at once."""
    kind = _FORMATS.get(output.suffix.lower())
    if kind is None:
        raise BadInputError(
            f"The name {quoted(str(output))} does not say what to write.",
            "End it in .tar for Docker and Podman, .sif for Apptainer, or .cdx.json for an SBOM.",
        )
    if sbom and sbom.suffix.lower() != ".json":
        raise BadInputError(f"An SBOM is JSON, and {sbom} is not.", "End its name in .cdx.json")
    if sbom and kind == "cyclonedx":
        raise BadInputError("Both -o and --sbom name an SBOM.", "Leave --sbom out.")
    found = [Destination(OutputFile(output, force, "export"), kind)]
    if sbom:
        if os.path.realpath(sbom) == os.path.realpath(output):
            raise BadInputError(f"{output} and {sbom} are the same file.")
        found.append(Destination(OutputFile(sbom, force, "SBOM"), "cyclonedx"))
    for destination in found:
        destination.file.check()
    return found


def export(
    image: Image, engine: Engine, wanted: Sequence[Destination], progress: Progress = SILENT
) -> Exported:
    """No file is written or replaced until all are whole."""
    name, files = image.ref, {}
    with ExitStack() as stack:
        # The SBOM first: it is quick, and may be refused.
        for file, kind in sorted(wanted, key=lambda item: item.format != "cyclonedx"):
            path = file.path
            partial = stack.enter_context(file.replacing())
            _require_space(partial.parent.parent, image.size * _SIZES[kind], f"Writing {path}")
            if kind == "cyclonedx":
                partial.write_bytes(sbom_of(engine, image))
            elif kind == "sif":
                _write_sif(image, engine, partial, progress)
            else:
                progress.step("Saving the image")
                name = image_archive.save(engine, image, partial) or image.id
            shown = os.fsencode(path).decode(errors="replace")
            files[path] = File(shown, kind, partial.stat().st_size, sha256_of(partial))
        # One of them may have appeared meanwhile, and then none is replaced.
        for file, _ in wanted:
            file.check()
    return Exported(ImageName(name, image.id), tuple(files[file.path] for file, _ in wanted))


def _write_sif(image: Image, engine: Engine, path: Path, progress: Progress) -> None:
    apptainer = find_apptainer(progress)
    own = home.cache_dir("work")
    scratch = Path(apptainer.scratch or own)
    if SPECIAL_IN_OWN_PATHS.search(str(scratch.resolve())):
        scratch = Path("/var/tmp")
    hint = f"Free some space, or set {apptainer.prefix}_TMPDIR to a folder on another disk."
    _require_space(scratch, image.size * _CONVERTING, "Converting the image", hint)
    # After a kill, `prune` finds what is in envbuild's own scratch folder.
    work = (
        home.scratch()
        if scratch == own
        else tempfile.TemporaryDirectory(prefix="envbuild-", dir=scratch)
    )
    with work as folder:
        progress.step("Saving the image")
        engine.save(image.id, Path(folder, "image.tar"))
        progress.step(f"Converting it with {apptainer.description}")
        apptainer.convert(Path(folder, "image.tar"), path)


def _require_space(
    folder: Path, needed: float, what: str, hint: str = "Free some space, or use another disk."
) -> None:
    try:
        home.require_space(folder, needed, what)
    except UnavailableError as error:
        raise UnavailableError(error.message, hint) from error
