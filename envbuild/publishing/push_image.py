"""Push a verified image to registries, with its certificate attached."""

from collections.abc import Sequence

import msgspec
from msgspec import structs

from envbuild.engines.engine import Engine
from envbuild.engines.push_command import is_insecure_registry, push_with_engine
from envbuild.engines.registry_logins import Repository, find_login, login_hint, use_login
from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate, PushedImage
from envbuild.publishing.public_certificate import redact_certificate
from envbuild.publishing.referrers import Artifact, attach_artifact
from envbuild.publishing.registry import RegistryClient
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress

CERTIFICATE_MEDIA_TYPE = "application/vnd.envbuild.certificate.v1+json"


def select_registry_tags(tags: Sequence[str]) -> list[str]:
    """Return the tags that name a registry, and raise an error if there is none.

    A tag like ``team/app`` names no registry. It is left out because Docker would push it to Docker
    Hub, and Podman to localhost.
    """
    registry_tags = []
    for tag in dict.fromkeys(tags):
        host, slash, _ = tag.partition("/")
        if slash and ("." in host or ":" in host):
            registry_tags.append(tag)
    if not registry_tags:
        raise BadInputError(
            "--push needs a --tag that names a registry.",
            "Write it like registry.example/team/app:1.2, or docker.io/NAME/app:1.2 for Docker "
            "Hub.",
        )
    return registry_tags


def check_push_access(
    tags: Sequence[str], engine: Engine, indexes: Sources, progress: Progress
) -> None:
    """Raise an error unless the user can push to the registry of each tag.

    This runs before the build, so that a wrong login or an unreachable registry is found early.
    """
    repositories = [Repository.from_image_name(tag) for tag in select_registry_tags(tags)]
    for repository in dict.fromkeys(repositories):
        progress.step(f"Checking permission to push to {repository}")
        _create_client(repository, engine, indexes, progress).check_access()


def push_with_certificate(
    certificate: Certificate,
    tags: Sequence[str],
    engine: Engine,
    indexes: Sources,
    progress: Progress,
) -> Certificate:
    """Push each tag that names a registry, and attach a redacted copy of the certificate.

    Return the certificate with the pushed tags and digests in its ``pushed`` field.
    """
    registry_tags = select_registry_tags(tags)
    public_certificate = redact_certificate(certificate, indexes)
    pushed = []
    for tag in registry_tags:
        pushed.append(_push_tag(tag, public_certificate.renamed(tag), engine, indexes, progress))
    warnings = list(certificate.warnings)
    for tag in tags:
        if tag not in registry_tags:
            warnings.append(f"{tag} names no registry, so it was not pushed.")
    return structs.replace(certificate, pushed=tuple(pushed), warnings=tuple(warnings))


def _push_tag(
    tag: str, certificate: Certificate, engine: Engine, indexes: Sources, progress: Progress
) -> PushedImage:
    repository = Repository.from_image_name(tag)
    client = _create_client(repository, engine, indexes, progress)
    progress.step(f"Pushing {tag}")
    # Given a name without a tag, older versions of Docker push every tag of the repository.
    has_tag = ":" in tag.rpartition("/")[2]
    full_tag = tag if has_tag else f"{tag}:latest"
    try:
        with use_login(engine, repository.host, client.login):
            image_digest = push_with_engine(engine, full_tag, progress)
    except UnavailableError as error:
        message = client.login.redact(error.message) if client.login else error.message
        hint = "The image is built. Run the same command again to retry the push."
        # The original error is dropped, since its text may hold the password.
        raise UnavailableError(message, hint) from None
    try:
        certificate_digest = attach_artifact(client, image_digest, _to_artifact(certificate))
    except UnavailableError as error:
        message = f"{tag} was pushed as {image_digest}, but its certificate was not."
        raise UnavailableError(f"{message} {error.message}", error.hint) from error
    return PushedImage(tag, image_digest, certificate_digest)


def _to_artifact(certificate: Certificate) -> Artifact:
    """Convert a certificate to a JSON file that can be attached to an image in a registry.

    The same certificate always gives the same bytes, so pushing again attaches nothing new.
    """
    annotations = {"io.envbuild.level": str(certificate.level)}
    if certificate.observed:
        created = f"{certificate.observed:%Y-%m-%dT%H:%M:%SZ}"
        annotations["org.opencontainers.image.created"] = created
    content = msgspec.json.format(msgspec.json.encode(certificate)) + b"\n"
    return Artifact(CERTIFICATE_MEDIA_TYPE, "certificate.json", content, annotations)


def _create_client(
    repository: Repository, engine: Engine, indexes: Sources, progress: Progress
) -> RegistryClient:
    return RegistryClient(
        repository,
        find_login(engine.name, repository, progress),
        indexes,
        insecure=is_insecure_registry(engine, repository.host),
        login_hint=login_hint(engine.name, repository.host),
    )
