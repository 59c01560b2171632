"""Pass the index, proxy and CA settings to uv, pip, rattler and apt, on the host or in a build."""

import hashlib
import json
import os
import re
import ssl
from pathlib import Path
from urllib.parse import unquote, urlsplit

from envbuild.indexes import urls
from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.settings import Sources
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.file_writing import write_atomic
from envbuild.util.paths import cache_dir

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_MINIMUM_HTTP_LIMITS = {"UV_HTTP_TIMEOUT": 1, "UV_HTTP_RETRIES": 0}


def read_http_limits() -> dict[str, int]:
    """Return ``{name: value}`` for ``UV_HTTP_TIMEOUT`` and ``UV_HTTP_RETRIES``, if they are set.

    envbuild applies these limits to all downloads, and not only to uv's.
    """
    limits = {}
    for name, minimum in _MINIMUM_HTTP_LIMITS.items():
        value = os.environ.get(name, "").strip()
        if not value:
            continue
        if not re.fullmatch("[0-9]{1,6}", value) or int(value) < minimum:
            message = f"{name} is {quoted(value)}, and must be a whole number, at least {minimum}."
            raise BadInputError(message)
        limits[name] = int(value)
    return limits


def write_ca_bundle(sources: Sources) -> Path | None:
    """Write one file with every CA certificate that the system, pip or conda trusts.

    Return its path, or None if there are no certificates.
    """
    files = list(sources.ca_files)
    for system_bundle in (ssl.get_default_verify_paths().cafile, *_SYSTEM_BUNDLES):
        if system_bundle and os.path.isfile(system_bundle):
            files.append(system_bundle)
            break
    # Only the certificates are copied, because such a file may also contain a private key.
    certificates = []
    for file in dict.fromkeys(files):
        certificates += _CERTIFICATE.findall(Path(file).read_bytes())
    if not certificates:
        return None
    content = b"\n".join(dict.fromkeys(certificates)) + b"\n"
    path = cache_dir("secrets") / f"ca-{hashlib.sha256(content).hexdigest()[:12]}.pem"
    if not path.is_file() or path.read_bytes() != content:
        write_atomic(path, content)
    return path


def make_installer_environment(sources: Sources) -> dict[str, str]:
    """Return the environment variables for running uv or rattler on this machine."""
    environment = {}
    for name, value in os.environ.items():
        # Other settings of uv, such as UV_PRERELEASE, must not change a lock unnoticed.
        if not name.startswith("UV_") or name == "UV_KEYRING_PROVIDER":
            environment[name] = value
    environment |= _make_index_variables(sources, allow_local=True)
    ca_bundle_path = write_ca_bundle(sources)
    if ca_bundle_path:
        environment["SSL_CERT_FILE"] = str(ca_bundle_path)
    return environment


def make_sources_secret(sources: Sources, mirror: DebianMirror) -> bytes:
    """Return the content of the build secret ``sources``, which tells a build where to download.

    It has one ``NAME=value`` line for each environment variable of the installers. Indexes that are
    local folders are left out: a build cannot read them, so their files are copied into the build
    context.
    """
    variables = _make_index_variables(sources, allow_local=False)
    if sources.no_index or urls.local_path(sources.index_url or ""):
        # With no default index set, the installers would fall back to the public one.
        remote_indexes = variables.pop("UV_INDEX", "").split()
        if remote_indexes and not sources.no_index:
            variables["UV_DEFAULT_INDEX"] = remote_indexes[-1]
            variables["UV_INDEX"] = " ".join(remote_indexes[:-1])
        else:
            variables["NO_INDEX"] = "1"
    remote_links = [url for url in sources.find_links if not urls.local_path(url)]
    alias = sources.other_channels.alias or ""
    channels = {
        name: url for name, url in reversed(sources.other_channels.urls) if not urls.local_path(url)
    }
    variables |= {
        "PIP_INDEX_URL": variables.get("UV_DEFAULT_INDEX", ""),
        "PIP_EXTRA_INDEX_URL": variables.get("UV_INDEX", ""),
        "PIP_FIND_LINKS": " ".join(remote_links),
        "PIP_TRUSTED_HOST": variables.get("UV_INSECURE_HOST", ""),
        "PIP_NO_INDEX": variables.get("NO_INDEX", ""),
        "TORCH_INDEX": sources.torch_index or "",
        "CONDA_CHANNELS_JSON": json.dumps(channels) if channels else "",
        "CONDA_CHANNEL_ALIAS": "" if urls.local_path(alias) else alias,
        "APT_MIRROR": mirror.main or "",
        "APT_SECURITY_MIRROR": mirror.security or "",
        "APT_SNAPSHOT": mirror.snapshot or "",
        "APT_PROXY": mirror.proxy or "",
        "LOGINS": _format_netrc(sources.wheel_urls),
    }
    lines = []
    for name, value in variables.items():
        # A line break in a password would otherwise add a variable.
        if not value.isprintable():
            raise BadInputError(f"The setting for {name} contains a control character.")
        if value:
            lines.append(f"{name}={value}\n")
    return "".join(lines).encode()


def make_apt_secret(sources_secret: bytes) -> bytes:
    """Return the content of the build secret ``apt``, which has only apt's mirrors and the proxies.

    These lines are copied from ``sources_secret``. The logins for package indexes are left out.
    """
    lines = sources_secret.splitlines(keepends=True)
    return b"".join(line for line in lines if re.match(rb"APT_\w+=|(?i:\w+_proxy)=", line))


def _format_netrc(direct_urls: tuple[str, ...]) -> str:
    """Return the logins in these URLs as one line in ``.netrc`` syntax."""
    entries = []
    for url in direct_urls:
        if url.startswith("git+"):
            continue
        parts = urlsplit(url)
        if parts.username and parts.password:
            user, password = unquote(parts.username), unquote(parts.password)
            entries.append(f"machine {parts.hostname} login {user} password {password}")
    return " ".join(entries)


def _make_index_variables(sources: Sources, *, allow_local: bool) -> dict[str, str]:
    """Return the environment variables that set the indexes and proxies for uv and rattler."""

    def select_usable(*candidates: str | None) -> list[str]:
        return [url for url in candidates if url and (allow_local or not urls.local_path(url))]

    variables = {
        "UV_DEFAULT_INDEX": "".join(select_usable(sources.index_url)),
        "UV_INDEX": " ".join(select_usable(*sources.extra_index_urls)),
        "UV_FIND_LINKS": ",".join(select_usable(*sources.find_links)),
        "UV_INSECURE_HOST": " ".join(sources.trusted_hosts),
        "CONDA_CHANNEL": "".join(select_usable(sources.conda_channel)),
    }
    for name, limit in read_http_limits().items():
        variables[name] = str(limit)
    # Some tools read the proxy variables in lower case, and others in upper case.
    variables |= sources.proxies
    for name, proxy in sources.proxies.items():
        variables[name.upper()] = proxy
    return {name: value for name, value in variables.items() if value}
