"""Attaching a file to an image, as version 1.1 of the OCI distribution specification has it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from envbuild.publishing.registry import Registry
from envbuild.util.errors import UnavailableError

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_INDEX = "application/vnd.oci.image.index.v1+json"
_EMPTY = "application/vnd.oci.empty.v1+json"
_DOCKER = "application/vnd.docker.distribution.manifest"
_ANY = {"Accept": f"{_MANIFEST}, {_INDEX}, {_DOCKER}.v2+json, {_DOCKER}.list.v2+json"}

Descriptor = dict[str, Any]


class Artifact(NamedTuple):
    media_type: str
    file_name: str
    content: bytes
    annotations: Mapping[str, str]


def attach(registry: Registry, digest: str, artifact: Artifact) -> str:
    """Attach it to the manifest with this digest, and return the digest of its own."""
    image = registry.ask("GET", f"manifests/{digest}", expect=(200,), headers=_ANY)
    kind = image.headers.get("Content-Type", _MANIFEST).partition(";")[0]
    title = {"annotations": {"org.opencontainers.image.title": artifact.file_name}}
    about = {"artifactType": artifact.media_type, "annotations": dict(artifact.annotations)}
    manifest = {
        "schemaVersion": 2,
        "mediaType": _MANIFEST,
        "config": _upload(registry, _EMPTY, b"{}"),
        "layers": [_upload(registry, artifact.media_type, artifact.content) | title],
        "subject": {"mediaType": kind, "digest": digest, "size": len(image.content)},
    }
    content = json.dumps(manifest | about).encode()
    own: Descriptor = _describe(_MANIFEST, content) | about
    if "OCI-Subject" not in _put(registry, own["digest"], _MANIFEST, content):
        _list_under_tag(registry, digest.replace(":", "-"), own)
    return str(own["digest"])


def _list_under_tag(registry: Registry, tag: str, own: Descriptor) -> None:
    """Where the registry keeps no list of an image's referrers, its clients keep one."""
    answer = registry.ask("GET", f"manifests/{tag}", expect=(200, 404), headers=_ANY)
    try:
        empty: dict[str, Any] = {"schemaVersion": 2, "mediaType": _INDEX, "manifests": []}
        index = empty if answer.status_code == 404 else answer.json()
        listed = [entry["digest"] for entry in index["manifests"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UnavailableError(
            f"The tag {tag} is taken by what is no list of referrers."
        ) from error
    if own["digest"] not in listed:
        longer = index | {"manifests": [*index["manifests"], own]}
        _put(registry, tag, _INDEX, json.dumps(longer).encode())


def _put(registry: Registry, name: str, kind: str, content: bytes) -> Mapping[str, str]:
    headers = {"Content-Type": kind}
    return registry.ask(
        "PUT", f"manifests/{name}", expect=(200, 201), headers=headers, data=content
    ).headers


def _upload(registry: Registry, kind: str, content: bytes) -> Descriptor:
    blob, url = _describe(kind, content), registry.begin_upload()
    url += f"{'&' if '?' in url else '?'}digest={blob['digest']}"
    headers = {"Content-Type": "application/octet-stream"}
    registry.ask("PUT", url, expect=(201,), headers=headers, data=content)
    return blob


def _describe(kind: str, content: bytes) -> Descriptor:
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    return {"mediaType": kind, "digest": digest, "size": len(content)}
