"""Reading files from package sources: whole, or only the parts that are needed."""

import io
import math
import tempfile
import threading
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry
from requests.auth import HTTPBasicAuth

from envbuild.indexes import urls
from envbuild.indexes.download_errors import find_download_hint
from envbuild.indexes.installer_environment import patience, write_ca_bundle
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.settings import Sources
from envbuild.util import home
from envbuild.util.errors import EnvbuildError, UnavailableError
from envbuild.util.progress import human_size

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK = 2**16
_LONGEST_PAUSE = 20
_HINT = "Check the network and the proxy, or name a mirror with --index-url."


class HashMismatchError(EnvbuildError):
    """A download is not the file that was wanted."""


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """A server may ask for an hour, or for nonsense."""
        return min(int(retry_after), _LONGEST_PAUSE) if retry_after.strip().isdecimal() else 0


class HttpClient:
    """HTTP with the sources' logins, proxies and authorities. It counts what it receives."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.received = 0
        self._counting = threading.Lock()
        self._abandoned = threading.Event()
        self._authorities = str(write_ca_bundle(sources) or "")
        self._session = requests.Session()
        self._timeout = patience().get("UV_HTTP_TIMEOUT", 60)
        retry = _Retry(
            patience().get("UV_HTTP_RETRIES", 3),
            backoff_factor=0.5,
            status_forcelist=(429, 502, 503, 504),
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=16))

    def get(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        """An answer whose body is still to be read. Only 404 is an error that is returned."""
        bare = urls.without_credentials(url) if "@" in urlsplit(url).netloc else url
        place = urlsplit(bare)
        # A login that was given for https never goes out in the clear.
        given = map(urlsplit, [url, *self.sources.all_urls])
        known = (u for u in given if place.scheme in (u.scheme, "https"))
        login = next((u for u in known if u.netloc.endswith(f"@{place.netloc}")), None)
        auth = None
        if login:
            # As bytes, since requests would encode text as Latin-1 where uv sends UTF-8.
            name, password = login.username or "", login.password or ""
            auth = HTTPBasicAuth(unquote_to_bytes(name), unquote_to_bytes(password))
        trusted = {place.netloc, place.hostname} & set(self.sources.trusted_hosts)
        try:
            response = self._session.get(
                bare,
                headers={"Accept-Encoding": "identity", **(headers or {})},
                auth=auth,
                stream=True,
                timeout=self._timeout,
                proxies=self._proxies(bare),
                verify=not trusted and (self._authorities or True),
            )
            if response.status_code != 404:
                response.raise_for_status()
        except requests.RequestException as error:
            raise self._failure(bare, error) from error
        return response

    def cancel_transfers(self) -> None:
        """Make the transfers of every thread fail, now and from now on."""
        self._abandoned.set()

    def body(self, response: requests.Response) -> bytes:
        buffer = io.BytesIO()
        self._copy(response, buffer)
        return buffer.getvalue()

    def fetch_size(self, url: str) -> int | None:
        """The size that a file's server announces."""
        with self._found(url) as response:
            length = response.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None

    def download(self, url: str, name: str, sha256: str | None, limit: float = math.inf) -> Path:
        """A file on this machine with that name and content. It is kept, by its hash."""
        if path := urls.local_path(url):
            return path
        if sha256 and (kept := find_cached_download(name, sha256)):
            return kept
        with home.scratch() as folder:
            with (path := folder / "file").open("wb") as file:
                self._copy(self._found(url), file, limit)
            digest = sha256_of(path)
            if sha256 not in (None, digest):
                raise HashMismatchError(
                    f"{name} has sha256 {digest}, and should have {sha256}.",
                    "If it was damaged on its way, run the same command.",
                )
            path.chmod(0o644)
            return path.replace(home.cache_dir("files", digest) / name)

    def open(self, url: str, size: int | None = None) -> IO[bytes]:
        """A file to seek in. Where the server allows it, only what is read is fetched."""
        if path := urls.local_path(url):
            return path.open("rb")
        # A server that ignores the range starts on the whole file, so that is then taken.
        with self._found(url, {"Range": "bytes=0-0"}) as response:
            if response.status_code != 206:
                whole = tempfile.TemporaryFile(dir=home.cache_dir("work"))  # noqa: SIM115
                self._copy(response, whole)
                whole.seek(0)
                return whole
            # Once its body is read, the connection can serve the next range.
            self.body(response)
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
        if not (size := int(total) if total.isdecimal() else size):
            raise self._failure(url, "it answers range requests without the file's size")
        return io.BufferedReader(_Ranges(self, url, size), _BLOCK)

    def read_range(self, url: str, start: int, stop: int) -> bytes:
        with self._found(url, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            if response.status_code != 206:
                raise self._failure(url, "it stopped answering range requests")
            return self.body(response)

    abandon = cancel_transfers  # ALIAS
    size = fetch_size  # ALIAS

    def _found(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        response = self.get(url, headers)
        if response.status_code == 404:
            raise self._failure(url, "404 Not Found")
        return response

    def _copy(self, response: requests.Response, file: IO[bytes], limit: float = math.inf) -> None:
        try:
            for chunk in response.iter_content(2**20):
                if self._abandoned.is_set():
                    raise self._failure(response.url, "it is no longer wanted")
                if file.tell() + len(chunk) > limit:
                    response.close()
                    raise self._failure(response.url, f"it sends more than {human_size(limit)}")
                file.write(chunk)
                with self._counting:
                    self.received += len(chunk)
        except requests.RequestException as error:
            raise self._failure(response.url, error) from error

    def _proxies(self, url: str) -> dict[str, str]:
        proxies = {key.removesuffix("_proxy"): value for key, value in self.sources.proxies.items()}
        return {} if requests.utils.should_bypass_proxies(url, proxies.get("no")) else proxies

    def _failure(self, url: str, reason: object) -> UnavailableError:
        said = _innermost(reason) if isinstance(reason, BaseException) else reason
        message = self.sources.redact(f"Cannot get {url}: {said}")
        return UnavailableError(message, find_download_hint(f"{reason} {said}") or _HINT)


def _innermost(error: BaseException) -> str:
    """requests wraps the cause in the descriptions of several objects."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"{error.response.status_code} {error.response.reason}"
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)


def find_cached_download(name: str, sha256: str) -> Path | None:
    """A file that was downloaded before, if it is still whole."""
    # Release 0.1.0 kept its files in the second place under ENVBUILD_HOME. One may be the only
    # copy of a local folder as a lock names it.
    for folder in (home.cache_dir("files"), home.cache_dir() / "files"):
        path = folder / sha256 / name
        if path.is_file() and sha256_of(path) == sha256:
            return path
    return None


class _Ranges(io.RawIOBase):
    def __init__(self, web: HttpClient, url: str, size: int) -> None:
        self._web, self._url, self._size, self._position = web, url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        stop = min(self._position + len(view), self._size)
        if stop <= self._position:
            return 0
        content = self._web.read_range(self._url, self._position, stop)
        view[: len(content)] = content
        self._position += len(content)
        return len(content)


Web = HttpClient  # ALIAS
cached = find_cached_download  # ALIAS
WrongFileError = HashMismatchError  # ALIAS
