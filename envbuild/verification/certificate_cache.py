"""Cache certificates by image id, so that the same verification is not run twice."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from envbuild.diagnosis.logs.signatures import diagnosis_data_folder
from envbuild.image.context_files import hash_files, workload_files
from envbuild.matrix.tables import Matrix
from envbuild.model.certificate import Certificate
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import data_dir
from envbuild.util.resources import PACKAGE_DIR

# The packages that verification never imports to reach a verdict. Every other one is hashed, so a
# new package is covered without being listed.
_UNRELATED_PACKAGES = {"bundles", "certification", "cli", "publishing", "refresh"}
# An installed wheel keeps templates/ and matrices/ in this folder, and a checkout does not.
_DATA_FOLDER = "data"


class CertificateCache:
    """The cached certificates of one image, for one set of options and one verifier."""

    def __init__(self, image_id: str, key: object, matrix: Matrix) -> None:
        """``key`` is whatever all the cases share, and must be encodable as JSON."""
        self._folder = certificates_folder(image_id)
        self._shared_key = {
            "verifier": verifier_digest(matrix).encode(),
            "key": msgspec.json.encode(key),
        }

    def load_certificate(self, case: object) -> Certificate | None:
        """Return the certificate saved for a case, or None if it is missing or damaged."""
        try:
            return msgspec.json.decode(self._path_for(case).read_bytes(), type=Certificate)
        except (OSError, msgspec.MsgspecError, UnicodeError, RecursionError):
            return None

    def save_certificate(self, case: object, certificate: Certificate) -> None:
        """Save a certificate for a case, replacing any earlier one."""
        self._folder.mkdir(exist_ok=True)
        content = msgspec.json.format(msgspec.json.encode(certificate))
        write_atomic(self._path_for(case), content + b"\n")

    def _path_for(self, case: object) -> Path:
        digest = hash_files(self._shared_key | {"case": msgspec.json.encode(case)})
        return self._folder / f"{digest[:16]}.json"


def certificates_folder(image_id: str) -> Path:
    """Return the folder for an image's certificates."""
    return data_dir("certificates") / re.sub(r"\W", "", image_id.removeprefix("sha256:"))


def workloads_digest() -> str:
    """Return the hash of the code that runs inside the image."""
    return hash_files(workload_files(""))


def verifier_digest(matrix: Matrix) -> str:
    """Return a hash of everything that decides a verdict, apart from the image and the machine.

    That is envbuild's code, the workloads, the matrix with its overlay, and the diagnosis data,
    since the cause of a failure can decide whether it is only a warning.
    """
    skipped_folders = {*_UNRELATED_PACKAGES, _DATA_FOLDER}
    files = _read_files("code", PACKAGE_DIR, suffix=".py", skipped_folders=skipped_folders)
    files |= workload_files("workloads")
    files |= _read_files("matrix", matrix.folder)
    files |= _read_files("diagnosis", diagnosis_data_folder())
    files["overlay"] = msgspec.json.encode(matrix.overlay, order="deterministic")
    return hash_files(files)


def _read_files(
    label: str, root: Path, *, suffix: str = "", skipped_folders: Collection[str] = ()
) -> dict[str, bytes]:
    """Return the files under a folder, by keys that do not depend on where it is installed."""
    files = {}
    for folder, subfolders, names in os.walk(root):
        relative_folder = os.path.relpath(folder, root)
        if relative_folder == os.curdir:
            subfolders[:] = [name for name in subfolders if name not in skipped_folders]
        for name in names:
            if name.endswith(suffix) and not name.startswith("."):
                files[f"{label}/{relative_folder}/{name}"] = Path(folder, name).read_bytes()
    return files
