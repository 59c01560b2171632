"""A software bill of materials in CycloneDX: an image's lock, and its Debian packages."""

import re
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any
from urllib.parse import quote

import msgspec

from envbuild.engines.engine import Engine, Image
from envbuild.image.debian_packages import SystemPackage, system_packages
from envbuild.image.render_context import LOCK_IN_IMAGE
from envbuild.indexes.conda_forge import CondaPackage
from envbuild.model.lock import Lock, Wheel, parse_lock
from envbuild.util.errors import BadInputError

Component = dict[str, Any]


def sbom_of(engine: Engine, image: Image) -> bytes:
    """Nothing in the image is run."""
    content = engine.read_file(image.id, LOCK_IN_IMAGE)
    if content is None:
        raise BadInputError(
            f"{image.ref} holds no lock, so envbuild cannot list its packages.",
            "A scanner such as Syft or Trivy writes an SBOM for any image.",
        )
    lock = parse_lock(content, f"The lock in {image.ref}")
    release = (engine.read_file(image.id, "/usr/lib/os-release") or b"").decode(errors="replace")
    document = bill(image, lock, system_packages(engine, image), release)
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def bill(image: Image, lock: Lock, system: list[SystemPackage], release: str) -> dict[str, Any]:
    """``release`` is the text of the image's ``os-release``."""
    facts = dict(re.findall(r"""^(\w+)=["']?([^"'\n]*)""", release, re.MULTILINE))
    vendor, number = facts.get("ID") or "debian", facts.get("VERSION_ID")
    distro = f"{vendor}-{number}" if number else ""
    packages = [
        *map(_wheel, lock.distributions),
        *map(_conda, (*lock.conda, *lock.toolkit, *(lock.compiler if lock.devel else ()))),
        *(_debian(package, vendor, distro) for package in system),
    ]
    components = list({package["bom-ref"]: package for package in packages}.values())
    if number:
        components.append(
            {"type": "operating-system", "bom-ref": distro, "name": vendor, "version": number}
        )
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": datetime.now(UTC).replace(microsecond=0),
            "tools": {"components": [_tool()]},
            "component": {
                "type": "container",
                "bom-ref": image.id,
                "name": image.ref,
                "version": image.id,
                "description": str(lock.stack),
            },
        },
        "components": components,
        "dependencies": [{"ref": image.id, "dependsOn": [c["bom-ref"] for c in components]}],
        # Wheels bundle libraries, and an image built on ours may have added to what is locked.
        "compositions": [{"aggregate": "unknown", "assemblies": [image.id]}],
    }


def _tool() -> Component:
    tool = {"type": "application", "name": "envbuild"}
    # A copy that runs from its folder has no version on record.
    with suppress(metadata.PackageNotFoundError):
        tool["version"] = metadata.version("envbuild")
    return tool


def _wheel(wheel: Wheel) -> Component:
    if wheel.recipe and wheel.recipe.origin != "index":
        # The index may have another package of that name.
        place = {"vcs_url" if wheel.recipe.origin == "git" else "download_url": wheel.url or ""}
        return _library("generic", wheel.name, wheel.version, wheel.sha256, **place)
    return _library("pypi", wheel.name, wheel.version, wheel.sha256, file_name=wheel.file)


def _conda(package: CondaPackage) -> Component:
    kind = "conda" if package.file.endswith(".conda") else "tar.bz2"
    build = package.file.removesuffix(f".{kind}").rpartition("-")[2]
    where = {"build": build, "channel": "conda-forge", "subdir": package.subdir, "type": kind}
    return _library("conda", package.name, package.version, package.sha256, **where)


def _debian(package: SystemPackage, vendor: str, distro: str) -> Component:
    kind = f"deb/{_escaped(vendor)}"
    where = {"arch": package.architecture, "distro": distro}
    return _library(kind, package.name, package.version, None, **where)


def _library(kind: str, name: str, version: str, sha256: str | None, **more: str) -> Component:
    qualifiers = "&".join(f"{key}={_escaped(more[key])}" for key in sorted(more) if more[key])
    purl = f"pkg:{kind}/{_escaped(name)}@{_escaped(version)}?{qualifiers}".removesuffix("?")
    component = {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}
    return {**component, "hashes": [{"alg": "SHA-256", "content": sha256}]} if sha256 else component


def _escaped(text: str) -> str:
    """A package URL leaves the colon of a Debian epoch as it is."""
    return quote(text, safe=":")
