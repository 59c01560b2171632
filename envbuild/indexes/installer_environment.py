"""Handing the sources to the installers, on this machine and inside a build."""

import hashlib
import os
import re
import ssl
from pathlib import Path
from urllib.parse import unquote, urlsplit

from envbuild.indexes import urls
from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.errors import BadInputError, quoted

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_PATIENCE = ("UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES")


def patience() -> dict[str, int]:
    """uv's variables for a source that is silent or failing, which every download goes by."""
    given = {name: value for name in _PATIENCE if (value := os.environ.get(name, "").strip())}
    for name, value in given.items():
        least = int(name == "UV_HTTP_TIMEOUT")
        if not re.fullmatch("[0-9]{1,6}", value) or int(value) < least:
            raise BadInputError(f"{name} is {quoted(value)}, not a whole number from {least} up.")
    return {name: int(value) for name, value in given.items()}


def write_ca_bundle(sources: Sources) -> Path | None:
    """One file with every authority that the system, pip or conda trusts."""
    system = (ssl.get_default_verify_paths().cafile, *_SYSTEM_BUNDLES)
    first = next((path for path in system if path and os.path.isfile(path)), None)
    files = dict.fromkeys(path for path in (*sources.ca_files, first) if path)
    found = (block for path in files for block in _CERTIFICATE.findall(Path(path).read_bytes()))
    content = b"".join(block + b"\n" for block in dict.fromkeys(found))
    if not content:
        return None
    path = home.cache_dir("secrets") / f"ca-{hashlib.sha256(content).hexdigest()[:12]}.pem"
    if not path.is_file() or path.read_bytes() != content:
        home.write_atomic(path, content)
    return path


def make_installer_environment(sources: Sources) -> dict[str, str]:
    """The environment for uv and rattler on this machine. Other uv settings stay out of locks."""
    kept = "UV_KEYRING_PROVIDER"
    env = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or k == kept}
    env |= _variables(sources, local=True)
    if bundle := write_ca_bundle(sources):
        env["SSL_CERT_FILE"] = str(bundle)
    return env


def make_sources_secret(sources: Sources, mirror: DebianMirror) -> bytes:
    """The ``sources`` secret: ``NAME=value`` lines that the installers put in their environment.

    A build cannot reach this machine's folders, so their files travel in the context instead.
    """
    variables = _variables(sources, local=False)
    remote = [url for url in sources.extra_index_urls if not urls.local_path(url)]
    links = [url for url in sources.find_links if not urls.local_path(url)]
    if sources.no_index or urls.local_path(sources.index_url or ""):
        variables.pop("UV_INDEX", None)
        if remote and not sources.no_index:
            variables |= {"UV_DEFAULT_INDEX": remote[-1], "UV_INDEX": " ".join(remote[:-1])}
        else:
            variables["NO_INDEX"] = "1"
    logins = (urlsplit(url) for url in sources.wheel_urls if not url.startswith("git+"))
    variables |= {
        "PIP_INDEX_URL": variables.get("UV_DEFAULT_INDEX", ""),
        "PIP_EXTRA_INDEX_URL": variables.get("UV_INDEX", ""),
        "PIP_FIND_LINKS": " ".join(links),
        "PIP_TRUSTED_HOST": variables.get("UV_INSECURE_HOST", ""),
        "PIP_NO_INDEX": variables.get("NO_INDEX", ""),
        "TORCH_INDEX": sources.torch_index or "",
        "APT_MIRROR": mirror.main or "",
        "APT_SECURITY_MIRROR": mirror.security or "",
        "APT_PROXY": mirror.proxy or "",
        "LOGINS": " ".join(
            f"machine {url.hostname} login {unquote(url.username)} password {unquote(url.password)}"
            for url in logins
            if url.username and url.password
        ),
    }
    if broken := next((name for name, value in variables.items() if not value.isprintable()), None):
        raise BadInputError(f"The setting behind {broken} holds a control character.")
    return "".join(f"{name}={value}\n" for name, value in variables.items() if value).encode()


def make_apt_secret(sources_secret: bytes) -> bytes:
    """The ``apt`` secret: those lines of the ``sources`` secret that apt needs."""
    lines = sources_secret.splitlines(keepends=True)
    return b"".join(line for line in lines if re.match(rb"APT_\w+=|(?i:\w+_proxy)=", line))


def _variables(sources: Sources, *, local: bool) -> dict[str, str]:
    def reachable(*found: str | None) -> list[str]:
        return [url for url in found if url and (local or not urls.local_path(url))]

    variables = {
        "UV_DEFAULT_INDEX": "".join(reachable(sources.index_url)),
        "UV_INDEX": " ".join(reachable(*sources.extra_index_urls)),
        "UV_FIND_LINKS": ",".join(reachable(*sources.find_links)),
        "UV_INSECURE_HOST": " ".join(sources.trusted_hosts),
        "CONDA_CHANNEL": "".join(reachable(sources.conda_channel)),
        **{name: str(value) for name, value in patience().items()},
        **sources.proxies,
        **{name.upper(): value for name, value in sources.proxies.items()},
    }
    return {name: value for name, value in variables.items() if value}


host_environment = make_installer_environment  # ALIAS
build_secret = make_sources_secret  # ALIAS
apt_secret = make_apt_secret  # ALIAS
ca_bundle = write_ca_bundle  # ALIAS
