"""Download files from package indexes, either whole or by HTTP range requests."""

import io
import math
import tempfile
import threading
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry
from requests.auth import HTTPBasicAuth

from envbuild.indexes import urls
from envbuild.indexes.download_errors import find_download_hint
from envbuild.indexes.installer_environment import read_http_limits, write_ca_bundle
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.settings import Sources
from envbuild.util.errors import EnvbuildError, UnavailableError
from envbuild.util.paths import cache_dir
from envbuild.util.progress import human_size
from envbuild.util.scratch_folders import scratch_folder

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_RANGE_BUFFER_SIZE = 2**16
_TAIL_SIZE = 2**14
_CHUNK_SIZE = 2**20
_MAX_RETRY_AFTER_SECONDS = 20
_DEFAULT_HINT = "Check the network and the proxy, or name a mirror with --index-url."


class HashMismatchError(EnvbuildError):
    """A downloaded file does not have the expected hash."""


class _CappedRetry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Return the seconds to wait for a ``Retry-After`` header: at most 20, and 0 if invalid."""
        if not retry_after.strip().isdecimal():
            return 0
        return min(int(retry_after), _MAX_RETRY_AFTER_SECONDS)


class _Session(requests.Session):
    """A session that looks up the proxy variables once for each host.

    requests does so for every request, which takes as much CPU time as a small range request.
    """

    def __init__(self) -> None:
        super().__init__()
        self._settings_by_host: dict[tuple[str, str], Any] = {}

    def merge_environment_settings(self, url: Any, *arguments: Any, **options: Any) -> Any:
        host = urlsplit(url)[:2]
        if host not in self._settings_by_host:
            settings = super().merge_environment_settings(url, *arguments, **options)
            self._settings_by_host[host] = settings
        return self._settings_by_host[host]


class HttpClient:
    """An HTTP client with the logins, proxies and CA certificates of the package indexes."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.bytes_received = 0
        self._counter_mutex = threading.Lock()
        self._cancelled = threading.Event()
        self._ca_bundle = write_ca_bundle(sources)
        limits = read_http_limits()
        self._timeout = limits.get("UV_HTTP_TIMEOUT", 60)
        retry = _CappedRetry(
            limits.get("UV_HTTP_RETRIES", 3),
            backoff_factor=0.5,
            status_forcelist=(429, 502, 503, 504),
            raise_on_status=False,
        )
        self._session = _Session()
        self._proxies_by_host: dict[str, dict[str, str]] = {}
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=16))

    def get(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        """Send a GET request, and return the response with its body still unread.

        A 404 response is returned like a successful response. Any other error status raises
        ``UnavailableError``.
        """
        bare_url = urls.without_credentials(url) if "@" in urlsplit(url).netloc else url
        try:
            response = self._session.get(
                bare_url,
                headers={"Accept-Encoding": "identity", **(headers or {})},
                auth=self._find_login(url, bare_url),
                stream=True,
                timeout=self._timeout,
                proxies=self._select_proxies(bare_url),
                verify=self._select_verification(bare_url),
            )
            if response.status_code != 404:
                response.raise_for_status()
        except requests.RequestException as error:
            raise self._make_error(bare_url, error) from error
        return response

    def cancel_transfers(self) -> None:
        """Make all current and future transfers of this client fail, in every thread."""
        self._cancelled.set()

    def read_body(self, response: requests.Response, limit: float = math.inf) -> bytes:
        """Read and return the body of a response from :meth:`get`, of at most ``limit`` bytes."""
        buffer = io.BytesIO()
        self._copy_body(response, buffer, limit)
        return buffer.getvalue()

    def fetch_size(self, url: str) -> int | None:
        """Return the size that the server announces for a file, without downloading the file."""
        with self._get_existing(url) as response:
            length = response.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None

    def download(self, url: str, name: str, sha256: str | None, limit: float = math.inf) -> Path:
        """Download a file of at most ``limit`` bytes into the cache, and return its path.

        A file that is already cached is not downloaded again. For a ``file:`` URL, return the
        file's path without copying it.
        """
        path = urls.local_path(url)
        if path is None and sha256:
            path = find_cached_download(name, sha256)
        if path:
            return path
        with scratch_folder() as scratch:
            path = scratch / "file"
            with path.open("wb") as file:
                self._copy_body(self._get_existing(url), file, limit)
            digest = sha256_of(path)
            if sha256 not in (None, digest):
                raise HashMismatchError(
                    f"{name} has sha256 {digest}, and should have {sha256}.",
                    "If it was damaged on its way, run the same command.",
                )
            path.chmod(0o644)
            return path.replace(cache_dir("files", digest) / name)

    def open(self, url: str, size: int | None = None, limit: float = math.inf) -> IO[bytes]:
        """Open a URL as a seekable file.

        If the server supports range requests, only the parts that are read are downloaded.
        Otherwise the whole file is, and it may have at most ``limit`` bytes. ``size`` is used only
        if the server does not report the file's size.
        """
        path = urls.local_path(url)
        if path:
            return path.open("rb")
        with self._get_existing(url, {"Range": "bytes=0-0"}) as response:
            if response.status_code != 206:
                # The server ignored the range and is sending the whole file, so keep that.
                length = response.headers.get("Content-Length", "")
                if length.isdecimal() and int(length) > limit:
                    raise self._make_error(url, "the server does not answer range requests")
                whole_file = tempfile.TemporaryFile(dir=cache_dir("work"))  # noqa: SIM115
                self._copy_body(response, whole_file, limit)
                whole_file.seek(0)
                return whole_file
            # The connection can be reused only after the body is read.
            self.read_body(response, _RANGE_BUFFER_SIZE)
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
        if total.isdecimal():
            size = int(total)
        if not size:
            raise self._make_error(url, "it answers range requests without the file's size")
        return io.BufferedReader(_RangeReader(self, url, size), _RANGE_BUFFER_SIZE)

    def read_range(self, url: str, start: int, stop: int) -> bytes:
        """Download the bytes of a file from ``start`` up to, but not including, ``stop``."""
        with self._get_existing(url, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            if response.status_code != 206:
                raise self._make_error(url, "it stopped answering range requests")
            return self.read_body(response, stop - start)

    def _get_existing(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        response = self.get(url, headers)
        if response.status_code == 404:
            raise self._make_error(url, "404 Not Found")
        return response

    def _copy_body(
        self, response: requests.Response, file: IO[bytes], limit: float = math.inf
    ) -> None:
        try:
            for chunk in response.iter_content(_CHUNK_SIZE):
                if self._cancelled.is_set():
                    raise self._make_error(response.url, "the download was cancelled")
                if file.tell() + len(chunk) > limit:
                    response.close()
                    raise self._make_error(response.url, f"it sends more than {human_size(limit)}")
                file.write(chunk)
                with self._counter_mutex:
                    self.bytes_received += len(chunk)
        except requests.RequestException as error:
            raise self._make_error(response.url, error) from error

    def _find_login(self, url: str, bare_url: str) -> HTTPBasicAuth | None:
        """Return the login in ``url``, or else the login of a configured URL with the same host.

        ``bare_url`` is ``url`` without its login.
        """
        target = urlsplit(bare_url)
        for known in map(urlsplit, [url, *self.sources.all_urls]):
            # A login that was given for https is never sent over http.
            is_safe = target.scheme in (known.scheme, "https")
            if is_safe and known.netloc.endswith(f"@{target.netloc}"):
                # Given as bytes, because requests encodes text as Latin-1, and uv sends UTF-8.
                user = unquote_to_bytes(known.username or "")
                password = unquote_to_bytes(known.password or "")
                return HTTPBasicAuth(user, password)
        return None

    def _select_proxies(self, url: str) -> dict[str, str]:
        host = urlsplit(url).netloc
        if host not in self._proxies_by_host:
            proxies = {key.removesuffix("_proxy"): to for key, to in self.sources.proxies.items()}
            is_direct = requests.utils.should_bypass_proxies(url, no_proxy=proxies.get("no"))
            self._proxies_by_host[host] = {} if is_direct else proxies
        return self._proxies_by_host[host]

    def _select_verification(self, url: str) -> bool | str:
        """Return how to check a URL's TLS certificate, as the ``verify`` argument of ``requests``.

        This is False for a trusted host. Otherwise it is the CA bundle's path, or True if there is
        no bundle.
        """
        parts = urlsplit(url)
        if {parts.netloc, parts.hostname} & set(self.sources.trusted_hosts):
            return False
        return str(self._ca_bundle) if self._ca_bundle else True

    def _make_error(self, url: str, reason: str | BaseException) -> UnavailableError:
        cause = reason if isinstance(reason, str) else _describe_root_cause(reason)
        message = self.sources.redact(f"Cannot get {url}: {cause}")
        return UnavailableError(message, find_download_hint(f"{reason} {cause}") or _DEFAULT_HINT)


def _describe_root_cause(error: BaseException) -> str:
    """Return the message of the exception that first caused ``error``.

    requests wraps that exception in several others, whose messages are hard to read.
    """
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"{error.response.status_code} {error.response.reason}"
    inner = error.__cause__ or error.__context__
    while inner:
        error = inner
        inner = error.__cause__ or error.__context__
    return str(error)


def find_cached_download(name: str, sha256: str) -> Path | None:
    """Return a file from the download cache, if it is there and still has this hash."""
    # If ENVBUILD_HOME was set, envbuild 0.1.0 stored its files in the second of these folders. It
    # is searched too, because it may hold the only copy of a local package that a lock refers to.
    for folder in (cache_dir("files"), cache_dir() / "files"):
        path = folder / sha256 / name
        if path.is_file() and sha256_of(path) == sha256:
            return path
    return None


class _RangeReader(io.RawIOBase):
    """A read-only file that answers each read with an HTTP range request."""

    def __init__(self, client: HttpClient, url: str, size: int) -> None:
        self._client = client
        self._url = url
        self._size = size
        self._position = 0
        self._tail = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        stop = min(self._position + len(view), self._size)
        if stop <= self._position:
            return 0
        # Opening a zip archive takes several small reads near its end.
        tail_start = max(self._size - _TAIL_SIZE, 0)
        if self._position >= tail_start:
            self._tail = self._tail or self._client.read_range(self._url, tail_start, self._size)
            content = self._tail[self._position - tail_start : stop - tail_start]
        else:
            content = self._client.read_range(self._url, self._position, stop)
        view[: len(content)] = content
        self._position += len(content)
        return len(content)
