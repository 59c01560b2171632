"""Pushing an image that passed, with its certificate attached."""

from collections.abc import Sequence

import msgspec
from msgspec import structs

from envbuild.engines import push_command as engines
from envbuild.engines.engine import Engine
from envbuild.engines.registry_logins import Repository, find_login, how_to_log_in, lent
from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate, Pushed
from envbuild.publishing.public_certificate import public
from envbuild.publishing.referrers import Artifact, attach
from envbuild.publishing.registry import Registry
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.progress import Progress

MEDIA_TYPE = "application/vnd.envbuild.certificate.v1+json"


def to_push(tags: Sequence[str]) -> list[str]:
    """The tags that name a registry. There must be one.

    ``team/app`` does not: Docker would publish it on Docker Hub, and Podman look on localhost.
    """
    hosts = {tag: tag.partition("/")[0] for tag in tags if "/" in tag}
    if found := [tag for tag, host in hosts.items() if "." in host or ":" in host]:
        return found
    raise BadInputError(
        "--push needs a --tag that names a registry.",
        "Write it like registry.example/team/app:1.2, or docker.io/NAME/app:1.2 for Docker Hub.",
    )


def check_access(tags: Sequence[str], engine: Engine, sources: Sources, progress: Progress) -> None:
    """Find a wrong login or a registry that is down before the build, and not after it."""
    for repository in dict.fromkeys(map(Repository.of, to_push(tags))):
        progress.step(f"Checking the right to push to {repository}")
        _registry(repository, engine, sources, progress).check_access()


def push(
    certificate: Certificate,
    tags: Sequence[str],
    engine: Engine,
    sources: Sources,
    progress: Progress,
) -> Certificate:
    """Push the image that has these tags. The certificate returned says where it went."""
    wanted, shown = to_push(tags), public(certificate, sources)
    pushed = tuple(_push(shown.renamed(tag), engine, sources, progress) for tag in wanted)
    kept = [f"{tag} names no registry, so it was not pushed." for tag in tags if tag not in wanted]
    return structs.replace(certificate, pushed=pushed, warnings=(*certificate.warnings, *kept))


def _push(certificate: Certificate, engine: Engine, sources: Sources, progress: Progress) -> Pushed:
    ref = certificate.image.ref
    repository = Repository.of(ref)
    registry = _registry(repository, engine, sources, progress)
    progress.step(f"Pushing {ref}")
    # Older Dockers take a name with no tag for all the repository's tags.
    tagged = ref if ":" in ref.rpartition("/")[2] else f"{ref}:latest"
    try:
        with lent(engine, repository.host, registry.login):
            digest = engines.push(engine, tagged, progress)
    except UnavailableError as error:
        message = registry.login.redact(error.message) if registry.login else error.message
        raise UnavailableError(message, "The image is kept: the same command goes on.") from None
    try:
        return Pushed(ref, digest, attach(registry, digest, _artifact(certificate)))
    except UnavailableError as error:
        problem = f"{ref} was pushed as {digest}, but its certificate was not. {error.message}"
        raise UnavailableError(problem, error.hint) from error


def _artifact(certificate: Certificate) -> Artifact:
    """The same certificate gives the same bytes, so pushing again attaches nothing new."""
    notes = {"io.envbuild.level": str(certificate.level)}
    if certificate.observed:
        notes["org.opencontainers.image.created"] = f"{certificate.observed:%Y-%m-%dT%H:%M:%SZ}"
    content = msgspec.json.format(msgspec.json.encode(certificate)) + b"\n"
    return Artifact(MEDIA_TYPE, "certificate.json", content, notes)


def _registry(
    repository: Repository, engine: Engine, sources: Sources, progress: Progress
) -> Registry:
    return Registry(
        repository,
        find_login(engine.name, repository, progress),
        sources,
        insecure=engines.is_insecure(engine, repository.host),
        login_hint=how_to_log_in(engine.name, repository.host),
    )
