"""As much of the OCI distribution API as attaching a file to an image takes.

The oras package lacks the fallback for registries without the referrers API.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from envbuild.engines.registry_logins import HUB, Login, Repository
from envbuild.indexes.installer_environment import ca_bundle
from envbuild.indexes.settings import Sources
from envbuild.indexes.urls import is_loopback
from envbuild.util.errors import UnavailableError

_TIMEOUT = (10, 60)
_REFUSED = (401, 403)
# Where Docker and Podman look for a registry's own authority, and for a client's certificate.
_CERTS = (
    "~/.config/containers/certs.d",
    "~/.config/docker/certs.d",
    "~/.docker/certs.d",
    "/etc/containers/certs.d",
    "/etc/docker/certs.d",
)
_CAUSES = re.compile(r"certificate verify failed[^(]*|\[Errno -?\d+\] ([^'\")]+)|timed out")


class Registry:
    """One repository of a registry, with the right to push to it."""

    def __init__(
        self,
        repository: Repository,
        login: Login | None,
        sources: Sources,
        *,
        insecure: bool,
        login_hint: str,
    ) -> None:
        self.repository, self.login = repository, login
        self._insecure, self._login_hint = insecure, login_hint
        self._authorization: str | None = None
        self._session = requests.Session()
        self._session.trust_env = not is_loopback(f"//{repository.host}")
        files = [f for d in _CERTS for f in Path(d, repository.host).expanduser().glob("*")]
        own = [str(file) for file in files if file.suffix == ".crt"]
        bundle = ca_bundle(replace(sources, ca_files=(*sources.ca_files, *own)))
        self._verify = not insecure and (str(bundle) if bundle else True)
        if client := next((file for file in files if file.suffix == ".cert"), None):
            self._session.cert = (str(client), str(client.with_suffix(".key")))
        if insecure:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)

    def check_access(self) -> None:
        """Begin an upload and give it up, since a login that may pull need not be one to push."""
        upload = self.begin_upload()
        with suppress(UnavailableError):
            self.ask("DELETE", upload, expect=(204,))

    def begin_upload(self) -> str:
        """The URL to send a blob to."""
        answer = self.ask("POST", "blobs/uploads/", expect=(202,))
        return urljoin(answer.url, answer.headers.get("Location", ""))

    def ask(
        self,
        method: str,
        place: str,
        *,
        expect: Collection[int],
        headers: Mapping[str, str] | None = None,
        data: bytes | None = None,
    ) -> requests.Response:
        """``place`` is a path within the repository, or a URL that the registry gave."""
        url = urljoin(f"{self._root}{self.repository.path}/", place)
        # An upload may go to a storage service, which is not to see the login.
        is_own = _origin(url) == _origin(self._root)
        known = self._authorization if is_own else None
        answer = self._send(method, url, known, headers=headers, data=data)
        if answer.status_code == 401 and is_own:
            # Also when a token has run out, as one does during a build.
            self._authorization = self._answer(answer.headers.get("WWW-Authenticate", ""))
            answer = self._send(method, url, self._authorization, headers=headers, data=data)
        if answer.status_code not in expect:
            raise self._refusal(answer)
        return answer

    @cached_property
    def _root(self) -> str:
        host = "registry-1.docker.io" if self.repository.host == HUB else self.repository.host
        if self._insecure:
            try:
                self._send("GET", f"https://{host}/v2/", None)
            except UnavailableError:
                return f"http://{host}/v2/"
        return f"https://{host}/v2/"

    def _answer(self, challenge: str) -> str | None:
        """The ``Authorization`` header that a challenge asks for."""
        basic = f"Basic {self.login.basic}" if self.login else None
        if not challenge.lower().startswith("bearer"):
            return basic
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', challenge)
        terms = {name.lower(): quoted or bare for name, quoted, bare in pairs}
        realm = terms.get("realm", "")
        if not realm.startswith(("https://", "http://") if self._insecure else "https://"):
            raise UnavailableError(f"{self.repository.host} asks for the login without TLS.")
        wish = {
            "service": terms.get("service"),
            "scope": f"repository:{self.repository.path}:pull,push",
        }
        if self.login and self.login.is_token:
            grant = {"grant_type": "refresh_token", "refresh_token": self.login.secret}
            answer = self._send("POST", realm, None, data=wish | grant | {"client_id": "envbuild"})
        else:
            answer = self._send("GET", realm, basic, params=wish)
        with suppress(ValueError, LookupError, AttributeError):
            body = answer.json()
            if answer.ok and re.fullmatch(
                r"[!-~]+", token := str(body.get("token") or body["access_token"])
            ):
                return f"Bearer {token}"
        raise self._refusal(answer)

    def _send(
        self, method: str, url: str, authorization: str | None, **more: Any
    ) -> requests.Response:
        # As a function, since requests would put a login from .netrc over a plain header.
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization:
                request.headers["Authorization"] = authorization
            return request

        try:
            return self._session.request(
                method, url, auth=sign, timeout=_TIMEOUT, verify=self._verify, **more
            )
        except OSError as error:
            found = _CAUSES.search(str(error))
            reason = (found[1] or found[0]).strip() if found else type(error).__name__
            hint = "Check its name, the network and the proxy."
            if isinstance(error, requests.exceptions.SSLError):
                hint = (
                    f"Put its authority in /etc/docker/certs.d/{self.repository.host}/ca.crt or "
                    "~/.config/containers/certs.d, or list it in the engine as insecure."
                )
            raise UnavailableError(
                f"Cannot reach the registry {self.repository.host}: {reason}.", hint
            ) from None

    def _refusal(self, answer: requests.Response) -> UnavailableError:
        said = f"{answer.status_code} {answer.reason}"
        with suppress(ValueError, LookupError, TypeError):
            said += f", {answer.json()['errors'][0]['message']}"
        said = (self.login.redact(said) if self.login else said)[:300].rstrip(".")
        if answer.status_code not in _REFUSED:
            return UnavailableError(f"The registry refuses a push to {self.repository}: {said}.")
        if self.login is None:
            problem = f"Pushing to {self.repository} takes a login, and none was found."
        else:
            problem = (
                f"The login from {self.login.origin} may not push to {self.repository}: {said}."
            )
        return UnavailableError(problem, self._login_hint)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443")
