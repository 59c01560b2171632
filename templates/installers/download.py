"""Download a layer's files, without unpacking any: download.py LISTING FOLDER [VARIANT]

A step that has the logins for the indexes does nothing else with locked files. LISTING is a layer's
requirements.txt or conda.txt, and a file that is next to it is not downloaded. VARIANT, such as
cu126, adds that part of PyTorch's own index. The indexes come from the environment, which
sources.sh fills from the secret.
"""

import hashlib
import html
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote, unquote_to_bytes, urljoin, urlsplit

import requests

T = TypeVar("T")

THREADS = 12
TIMEOUT = int(os.environ.get("UV_HTTP_TIMEOUT", 120))
RETRIES = int(os.environ.get("UV_HTTP_RETRIES", 3))
ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
# An index may give any of these for a package that it lacks, so the next index is tried.
NOT_FOUND_STATUSES = (401, 403, 404)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class ListedFile(NamedTuple):
    """One line of a layer's listing."""

    name: str
    file: str
    sha256: str
    url: str | None
    """None for a wheel that is looked up in the indexes."""


class DownloadError(Exception):
    """The file cannot be downloaded, and no other index is tried."""


class FileNotOfferedError(DownloadError):
    """This index lacks the file, refuses the login, or has a different file of that name."""


class TransientError(DownloadError):
    """The request failed, but may succeed if it is repeated."""


def without_login(url: str) -> str:
    """Return a URL without its user name and password."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def read_list_variable(name: str, separator: str | None = None) -> list[str]:
    """Return the items of a list in an environment variable."""
    return [value for value in os.environ.get(name, "").split(separator) if value]


def run_uv_offline(*flags: str, requirement: str = "") -> str:
    """Return uv's output for an offline resolution, which names the indexes that it would use."""
    command = [str(Path(__file__).parent / "packages/bin/uv"), "pip", "compile", "--offline"]
    command += ["--no-config", "--no-cache", "--no-header", f"--python={sys.executable}"]
    with tempfile.NamedTemporaryFile("w", buffering=1) as requirements:
        requirements.write(f"{requirement}\n")
        result = subprocess.run(
            [*command, *flags, requirements.name], env={}, capture_output=True, text=True
        )
    return result.stdout + result.stderr


def find_default_index() -> str:
    """Return the URL of the user's default index, or else of uv's."""
    configured_url = os.environ.get("UV_DEFAULT_INDEX")
    if configured_url:
        return configured_url
    return str(re.findall(r"(?m)^--index-url (\S+)", run_uv_offline("--emit-index-url"))[0])


def find_vendor_indexes(variant: str) -> list[str]:
    """Return PyTorch's index for a variant, or its mirror. A local mirror needs no download."""
    mirror = os.environ.get("TORCH_INDEX", "")
    if mirror.startswith("file:"):
        return []
    if mirror:
        return [re.sub(r"/cu[0-9]+$", "", mirror.rstrip("/")) + f"/{variant}"]
    log = run_uv_offline(f"--torch-backend={variant}", "-v", requirement="torch")
    return re.findall(rf"(https://\S+/{variant})/torch/", log)[:1]


def find_channel_url(name: str = "conda-forge") -> str:
    """Return the URL of a conda channel, or of its mirror."""
    from rattler import Channel

    if name == "conda-forge":
        return Channel(os.environ.get("CONDA_CHANNEL") or name).base_url.rstrip("/")
    urls: dict[str, str] = json.loads(os.environ.get("CONDA_CHANNELS_JSON", "{}"))
    # A label, such as nvidia/label/dev, is a folder of its channel.
    for known in sorted(urls, key=len, reverse=True):
        if f"{name}/".startswith(f"{known}/"):
            return urls[known].rstrip("/") + name.removeprefix(known)
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    return f"{alias.rstrip('/')}/{name}" if alias else Channel(name).base_url.rstrip("/")


def read_listing(listing: Path) -> Iterator[ListedFile]:
    """Yield the files in a layer's requirements.txt or conda.txt."""
    lines = [line for line in listing.read_text().splitlines() if line and line[0] != "#"]
    if listing.name == "conda.txt":
        for sha256, path, *channel in map(str.split, lines):
            file = path.partition("/")[2]
            url = f"{find_channel_url(*channel)}/{path}"
            yield ListedFile(file.rsplit("-", 2)[0], file, sha256, url)
        return
    for line in lines:
        match = re.fullmatch(r"([\w-]+)===\S+ --hash=sha256:(\w+) +# (\S+) ?(\S+)?", line)
        if not match:
            raise DownloadError(f"Not NAME===VERSION --hash=sha256:HASH  # FILE [URL]: {line}")
        name, sha256, file, url = match.groups()
        yield ListedFile(name, file, sha256, url)


class Downloader:
    """Downloads files into a folder from the indexes that the environment names."""

    def __init__(self, folder: Path, variant: str | None) -> None:
        self.folder = folder
        has_indexes = not os.environ.get("NO_INDEX")
        self.indexes = (
            [*read_list_variable("UV_INDEX"), find_default_index()] if has_indexes else []
        )
        self.vendor_indexes = find_vendor_indexes(variant) if variant and has_indexes else []
        self.link_pages = read_list_variable("UV_FIND_LINKS", ",")
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=THREADS))

    def download_file(self, locked: ListedFile) -> None:
        """Download a file from the first index that has it with the locked hash."""
        if locked.url:
            return with_retries(self.save_file, locked, locked.url, locked.url)
        errors = []
        for page in self.list_pages(locked):
            try:
                for url in with_retries(self.find_links, locked, page):
                    return with_retries(self.save_file, locked, url, page)
            except FileNotOfferedError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        raise FileNotOfferedError(f"No matching distribution: no index lists {locked.file}")

    def list_pages(self, locked: ListedFile) -> list[str]:
        """Return the pages that may link to a file, in the order in which to try them."""
        # Only the vendor's index has a version such as 2.7.1+cu126.
        is_variant = "+" in locked.file
        if is_variant:
            indexes = self.vendor_indexes + self.indexes
        else:
            indexes = self.indexes + self.vendor_indexes
        return [*self.link_pages, *(f"{root.rstrip('/')}/{locked.name}/" for root in indexes)]

    def find_links(self, locked: ListedFile, page: str) -> list[str]:
        """Return a page's URLs for a file, except those that state a different hash."""
        with self.send_request(page, page, {"Accept": ACCEPT}) as response:
            if response.status_code == 404:
                return []
            check_status(response)
            if "json" in response.headers.get("Content-Type", ""):
                links = [
                    (entry["url"], entry.get("hashes", {}).get("sha256"))
                    for entry in response.json()["files"]
                    if entry["filename"] == locked.file
                ]
            else:
                links = list(
                    find_html_links(response.content.decode(errors="replace"), locked.file)
                )
        return [
            urljoin(response.url, url) for url, sha256 in links if sha256 in (None, locked.sha256)
        ]

    def save_file(self, locked: ListedFile, url: str, page: str) -> None:
        """Download one URL and check its hash. ``page`` is the page that linked to it."""
        digest = hashlib.sha256()
        size = 0
        with self.send_request(url, page, {"Accept-Encoding": "identity"}) as response:
            check_status(response)
            with (self.folder / locked.file).open("wb") as file:
                for chunk in response.iter_content(2**20):
                    digest.update(chunk)
                    size += file.write(chunk)
        if digest.hexdigest() == locked.sha256:
            return
        if size < int(response.headers.get("Content-Length", 0)):
            raise TransientError(
                f"Failed to download {locked.file}: connection closed before its end"
            )
        raise FileNotOfferedError(
            f"Hash mismatch for {locked.file}: expected {locked.sha256}, got {digest.hexdigest()}"
        )

    def find_login(self, url: str, page: str) -> tuple[str, str] | None:
        """Return the login for a URL's host from the configured URLs, preferring ``page``."""
        parts = urlsplit(without_login(url))
        configured_urls = (url, page, *self.indexes, *self.vendor_indexes, *self.link_pages)
        for source in map(urlsplit, configured_urls):
            # A login that was given for https is never sent over plain http.
            is_safe = parts.scheme in (source.scheme, "https")
            if is_safe and source.netloc.endswith(f"@{parts.netloc}"):
                # requests encodes a login as Latin-1, so this sends the URL's own bytes.
                user = unquote_to_bytes(source.username or "").decode("latin-1")
                return user, unquote_to_bytes(source.password or "").decode("latin-1")
        return None

    def send_request(self, url: str, page: str, headers: dict[str, str]) -> requests.Response:
        """Start a GET request with the right login and CA certificates."""
        parts = urlsplit(without_login(url))
        is_trusted = {parts.netloc, parts.hostname} & set(read_list_variable("UV_INSECURE_HOST"))
        return self.session.get(
            parts.geturl(),
            headers=headers,
            auth=self.find_login(url, page),
            stream=True,
            timeout=TIMEOUT,
            verify=False if is_trusted else os.environ["SSL_CERT_FILE"],
        )


def find_html_links(page: str, file: str) -> Iterator[tuple[str, str | None]]:
    """Yield a page's links to a file, each with the SHA-256 hash that it states, if any."""
    for quoted in re.findall(r"""(?i)\bhref\s*=\s*("[^"]*"|'[^']*'|[^\s>]+)""", page):
        url, _, fragment = html.unescape(quoted.strip("\"'")).partition("#")
        if unquote(url.partition("?")[0]).rpartition("/")[2] == file:
            sha256 = fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else None
            yield url, sha256


def check_status(response: requests.Response) -> None:
    """Raise the matching kind of ``DownloadError`` if a response's status is an error."""
    if response.ok:
        return
    status = response.status_code
    # The URL's query is left out, since it often contains a token.
    message = f"Failed to fetch {response.url.partition('?')[0]}: {status} {response.reason}"
    if status in NOT_FOUND_STATUSES:
        raise FileNotOfferedError(message)
    if status in TRANSIENT_STATUSES:
        raise TransientError(message)
    raise DownloadError(message)


def with_retries(request: Callable[..., T], locked: ListedFile, *urls: str) -> T:
    """Call ``request(locked, *urls)``, and retry with growing pauses after transient errors."""
    attempt = 0
    while True:
        try:
            return request(locked, *urls)
        except TransientError:
            if attempt == RETRIES:
                raise
        except requests.RequestException as error:
            if attempt == RETRIES:
                shown_url = without_login(urls[0]).partition("?")[0]
                raise DownloadError(f"Failed to fetch {shown_url}: {root_cause(error)}") from error
        time.sleep(min(2**attempt / 2, 20))
        attempt += 1


def root_cause(error: BaseException) -> str:
    """Return the message of the innermost exception, which requests wraps in several others."""
    inner = error.__cause__ or error.__context__
    return root_cause(inner) if inner else str(error)


def main() -> None:
    listing, folder = Path(sys.argv[1]), Path(sys.argv[2])
    folder.mkdir(parents=True)
    missing = [item for item in read_listing(listing) if not (listing.parent / item.file).exists()]
    if not missing:
        return
    # urllib3 would warn of every request to a host that the user has chosen to trust.
    warnings.simplefilter("ignore")
    print(f"Downloading {len(missing)} files", flush=True)
    variant = sys.argv[3] if len(sys.argv) > 3 else None
    downloader = Downloader(folder, variant)
    pool = ThreadPoolExecutor(THREADS)
    jobs = {pool.submit(downloader.download_file, item): item for item in missing}
    for job in as_completed(jobs):
        job.result()
        print(f"Downloaded {jobs[job].name}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (DownloadError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        # An ordinary exit would wait for the other downloads.
        os._exit(1)
