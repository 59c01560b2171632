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

# These packages of envbuild cannot affect a certificate, so they are not hashed. All other packages
# are hashed, so a new package is covered without being listed.
_UNRELATED_PACKAGES = {"bundles", "certification", "cli", "publishing", "refresh"}
# An installed wheel keeps templates/ and matrices/ in this folder, and a checkout does not.
_DATA_FOLDER = "data"


class CertificateCache:
    """The cached certificates of one image, for one set of options.

    Each certificate is stored under a "case": a target, together with the host's GPUs. A change to
    envbuild's code or data invalidates the cache (see ``verifier_digest``).
    """

    def __init__(self, image_id: str, key: object, matrix: Matrix) -> None:
        """Open the cache of an image.

        ``key`` has the settings that apply to every certificate, such as the options and the
        engine's version. It must be encodable as JSON.
        """
        self._folder = certificates_folder(image_id)
        self._shared_key = {
            "verifier": verifier_digest(matrix).encode(),
            "key": msgspec.json.encode(key),
        }

    def load_certificate(self, case: object) -> Certificate | None:
        """Return the certificate saved under the key ``case``, or None if missing or damaged."""
        try:
            return msgspec.json.decode(self._path_for(case).read_bytes(), type=Certificate)
        except (OSError, msgspec.MsgspecError, UnicodeError, RecursionError):
            return None

    def save_certificate(self, case: object, certificate: Certificate) -> None:
        """Save a certificate under the key ``case``, replacing any earlier certificate."""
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
    """Return a hash of the files in ``envbuild.workloads``, the code that runs inside an image."""
    return hash_files(workload_files(""))


def verifier_digest(matrix: Matrix) -> str:
    """Return a hash of all the code and data in envbuild that can affect a certificate.

    The hash covers envbuild's code, the workloads, the compatibility matrix with the rows that
    ``refresh`` added, and the diagnosis data. The diagnosis data matters because it gives a failure
    its cause, and some causes turn a failure into a warning.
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
    """Read the files under ``root`` whose names end in ``suffix``, and return their contents.

    Each key is ``label`` followed by the file's path relative to ``root``, so the keys are the same
    wherever envbuild is installed. The top-level folders in ``skipped_folders`` are not read.
    """
    files = {}
    for folder, subfolders, names in os.walk(root):
        relative_folder = os.path.relpath(folder, root)
        if relative_folder == os.curdir:
            subfolders[:] = [name for name in subfolders if name not in skipped_folders]
        for name in names:
            if name.endswith(suffix) and not name.startswith("."):
                files[f"{label}/{relative_folder}/{name}"] = Path(folder, name).read_bytes()
    return files
