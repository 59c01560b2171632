"""The user's logins to container registries, wherever Docker and Podman keep them."""

import base64
import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct

from envbuild.engines.engine import Engine
from envbuild.util import home
from envbuild.util.errors import BadInputError, EnvbuildError
from envbuild.util.progress import Progress
from envbuild.util.textfile import read_text

VARIABLE = "ENVBUILD_REGISTRY_LOGIN"
HUB = "docker.io"

_HUB_KEY = "https://index.docker.io/v1/"
# A helper may be waiting for its keychain to be unlocked.
_PATIENCE = 120


class Repository(NamedTuple):
    host: str
    path: str

    @classmethod
    def of(cls, ref: str) -> Self:
        """As Docker reads a name: its first part is a registry if it looks like a host."""
        name = re.sub(r"(:[^/@]*)?(@.*)?$", "", ref, count=1)
        first, _, rest = name.partition("/")
        is_host = rest and (first == "localhost" or re.search(r"[.:]", first))
        host, path = (_normal(first), rest) if is_host else (HUB, name)
        return cls(host, f"library/{path}" if host == HUB and "/" not in path else path)

    def __str__(self) -> str:
        return f"{self.host}/{self.path}"


@dataclass(frozen=True)
class Login:
    origin: str
    """The file or the variable that gave it."""
    user: str = field(repr=False)
    secret: str = field(repr=False)
    is_token: bool = False
    """Whether the secret is an OAuth refresh token, as Azure's registry gives."""

    @property
    def basic(self) -> str:
        return base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()

    def redact(self, text: str) -> str:
        # A short one could be a piece of any word, and hiding that would name it.
        hidden = text.replace(self.basic, "****")
        return hidden.replace(self.secret, "****") if len(self.secret) >= 8 else hidden


class _Entry(Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _Settings(Struct, rename="camel"):
    auths: dict[str, _Entry] | None = None
    creds_store: str | None = None
    cred_helpers: dict[str, str] | None = None


class _Answer(Struct, rename="pascal"):
    username: str = ""
    secret: str = ""


def find_login(engine_name: str, repository: Repository, progress: Progress) -> Login | None:
    """From the variable, or else from the engine's own files, or else from the other engine's."""
    if login := _from_variable(repository.host):
        return login
    docker, podman = [_docker_folder() / "config.json"], _podman_files()
    for path in filter(
        os.path.isfile, docker + podman if engine_name == "docker" else podman + docker
    ):
        try:
            if login := _from_file(path, repository):
                return login
        except EnvbuildError as error:
            # The registry may need no login.
            progress.note(f"{error.message} Going on without it.")
    return None


def how_to_log_in(engine_name: str, host: str) -> str:
    program = "podman" if engine_name == "podman" else "docker"
    return f"Run `{program} login {host}`, or set {VARIABLE} to USER:PASSWORD@{host}"


@contextmanager
def lent(engine: Engine, host: str, login: Login | None) -> Iterator[None]:
    """Give the engine's command a login that it would not find by itself.

    It goes in a file that only the user can read, since anyone can read a command line.
    """
    is_docker, before = engine.name == "docker", engine.env
    own = [_docker_folder() / "config.json"] if is_docker else _podman_files()
    if login is None or login.origin in map(str, own):
        yield
        return
    entry = {"auth": login.basic}
    if login.is_token:
        entry = {"auth": Login("", login.user, "").basic, "identitytoken": login.secret}
    with home.scratch() as folder:
        settings = _rest_of_docker_folder(folder) if is_docker else {}
        settings["auths"] = {_HUB_KEY if host == HUB else host: entry}
        home.write_atomic(file := folder / "config.json", json.dumps(settings).encode(), 0o600)
        name, place = ("DOCKER_CONFIG", folder) if is_docker else ("REGISTRY_AUTH_FILE", file)
        engine.env = before | {name: str(place)}
        try:
            yield
        finally:
            engine.env = before


def _rest_of_docker_folder(folder: Path) -> dict[str, object]:
    """Link what leads Docker to its daemon: the contexts and the TLS files."""
    for path in _docker_folder().glob("*"):
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    with suppress(OSError, ValueError, LookupError, TypeError):
        settings = json.loads((_docker_folder() / "config.json").read_bytes())
        return {"currentContext": settings["currentContext"]}
    return {}


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker").absolute()


def _podman_files() -> list[Path]:
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(named)]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    until_reboot = (
        Path(runtime, "containers") if runtime else Path(f"/run/containers/{os.getuid()}")
    )
    lasting = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers")
    return [until_reboot / "auth.json", lasting / "auth.json"]


def _from_variable(host: str) -> Login | None:
    """It names its registry, so that no other is ever sent the password."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return None
    found = re.fullmatch(r"([^:]+):(.+)@([A-Za-z0-9.-]+(?::[0-9]+)?)/?", text, re.DOTALL)
    if not found:
        raise BadInputError(f"{VARIABLE} is not of the form USER:PASSWORD@REGISTRY.")
    return Login(VARIABLE, found[1], found[2]) if _normal(found[3]) == host else None


def _from_file(path: Path, repository: Repository) -> Login | None:
    try:
        settings = msgspec.json.decode(read_text(path, typed=False) or "{}", type=_Settings)
        helpers = {_normal(key): name for key, name in (settings.cred_helpers or {}).items()}
        helper = helpers.get(repository.host, settings.creds_store)
        entries = {_normal(key): entry for key, entry in (settings.auths or {}).items()}
        # Podman keeps logins for parts of a registry too, and takes the narrowest.
        scopes = [key for key in entries if f"{repository}/".startswith(f"{key}/")]
        written = _written(entries[max(scopes, key=len)], path) if scopes else None
    except (msgspec.MsgspecError, ValueError, RecursionError):
        # The parser's own words could quote a password.
        raise BadInputError(f"{path} is not a valid file of logins.") from None
    return (_from_helper(helper, repository.host, path) if helper else None) or written


def _written(entry: _Entry, path: Path) -> Login | None:
    user, _, password = base64.b64decode(entry.auth).decode().partition(":")
    secret = entry.identitytoken or password or entry.password
    user = user or entry.username
    return Login(str(path), user, secret, bool(entry.identitytoken)) if secret else None


def _from_helper(name: str, host: str, path: Path) -> Login | None:
    program = f"docker-credential-{name}"
    question = (_HUB_KEY if host == HUB else host).encode()
    try:
        result = subprocess.run(
            [program, "get"], input=question, capture_output=True, timeout=_PATIENCE
        )
        if result.returncode and b"credentials not found" in result.stdout + result.stderr:
            return None
        answer = msgspec.json.decode(result.stdout, type=_Answer)
    except (OSError, subprocess.TimeoutExpired, msgspec.MsgspecError, UnicodeError) as error:
        fault = "is not on PATH" if isinstance(error, FileNotFoundError) else "fails"
        raise BadInputError(f"{path} keeps its logins in {program}, which {fault}.") from None
    login = Login(str(path), answer.username, answer.secret, answer.username == "<token>")
    return login if login.secret else None


def _normal(key: str) -> str:
    """Older files name a registry by a URL, and Docker Hub has three names."""
    if "://" in key:
        key = key.partition("://")[2].partition("/")[0]
    host, slash, rest = key.rstrip("/").partition("/")
    return re.sub(r"^(index|registry-1)\.(?=docker\.io$)", "", host.lower()) + slash + rest
