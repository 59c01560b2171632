"""Certificates, kept by image id, and reused only for the very same question."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from envbuild.image.render_context import digest_of, workload_files
from envbuild.matrix.tables import GLOBAL, Matrix, overlay_path
from envbuild.model.certificate import Certificate
from envbuild.util import home
from envbuild.util.resources import PACKAGE, data_path


def workloads_digest() -> str:
    return digest_of(workload_files(""))


def verifier_digest(matrix: Matrix = GLOBAL) -> str:
    """Of the rules, the matrix and the workloads: all that decides an answer but the image."""
    # A failure's cause, which comes from the diagnosis, decides whether it is only a warning.
    folders = ("verification", "compatibility", "diagnosis/logs", "nvidia", "model", "matrix")
    judges = [path for name in folders for path in (PACKAGE / name).rglob("*.py")]
    facts = [*data_path("matrices").rglob("*.*"), overlay_path()]
    files = {"/".join(p.parts[-2:]): p.read_bytes() for p in (*judges, *facts) if p.is_file()}
    return digest_of(files | workload_files("workloads"))


def path_for(image_id: str, question: object) -> Path:
    """The file for a question about an image, as these rules and this matrix would judge it."""
    parts = {"judges": verifier_digest().encode(), "question": msgspec.json.encode(question)}
    return folder_for(image_id) / f"{digest_of(parts)[:16]}.json"


def folder_for(image_id: str) -> Path:
    return home.data_dir("certificates") / re.sub(r"\W", "", image_id.removeprefix("sha256:"))


def keep(path: Path, certificate: Certificate) -> None:
    path.parent.mkdir(exist_ok=True)
    home.write_atomic(path, msgspec.json.format(msgspec.json.encode(certificate)) + b"\n")


def kept(path: Path) -> Certificate | None:
    """A damaged file counts as none."""
    with suppress(OSError, msgspec.MsgspecError, UnicodeError, RecursionError):
        return msgspec.json.decode(path.read_bytes(), type=Certificate)
    return None


judges_digest = verifier_digest  # ALIAS
