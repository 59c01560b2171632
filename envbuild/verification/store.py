"""Certificates, kept by image id, and reused only for the very same question."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from envbuild import home
from envbuild.compat.matrix import overlay_path
from envbuild.image.render import workload_files
from envbuild.resources import PACKAGE, data_path
from envbuild.verification.certificate import Certificate


def workloads_digest() -> str:
    return _digest(workload_files(""))


def path_for(image_id: str, question: object) -> Path:
    """The file for a question about an image, as these rules and this matrix would judge it."""
    judges = [path for name in ("verification", "compat") for path in (PACKAGE / name).glob("*.py")]
    facts = [*data_path("matrices").rglob("*.*"), overlay_path()]
    files = {"/".join(p.parts[-2:]): p.read_bytes() for p in (*judges, *facts) if p.is_file()}
    files |= {"workloads": workloads_digest().encode(), "question": msgspec.json.encode(question)}
    return folder_for(image_id) / f"{_digest(files)[:16]}.json"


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


def _digest(files: Mapping[str, bytes]) -> str:
    hashed = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()
