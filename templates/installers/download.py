"""Download a layer's files, without unpacking any: download.py LISTING FOLDER [VARIANT]

This is all that a step with the index logins does with locked files. LISTING is a layer's
requirements.txt or conda.txt. A file that lies beside it is not downloaded. VARIANT, such as cu126,
adds that part of PyTorch's own index. The package sources are those in the environment, which
sources.sh fills from the secret.
"""

import hashlib
import html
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
# An index may answer in these ways for a package that it lacks, so the next one is asked.
ABSENT = (401, 403, 404)
TRANSIENT = (408, 429, 500, 502, 503, 504)


class LockedFile(NamedTuple):
    name: str
    file: str
    sha256: str
    url: str | None
    """None for a wheel that is looked up in the indexes."""


class DownloadError(Exception):
    """The file cannot be had, and no other source is tried."""


class NotThereError(DownloadError):
    """This source lacks the file, refuses the login, or has another file of that name."""


class TransientError(DownloadError):
    """Asking again may work."""


def without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def setting(name: str, separator: str | None = None) -> list[str]:
    return [value for value in os.environ.get(name, "").split(separator) if value]


def ask_uv(*flags: str, requirement: str = "") -> str:
    """Return what uv prints for an offline solve, which names the indexes that it would use."""
    command = [str(Path(__file__).parent / "packages/bin/uv"), "pip", "compile", "--offline"]
    command += ["--no-config", "--no-cache", "--no-header", f"--python={sys.executable}"]
    with tempfile.NamedTemporaryFile("w", buffering=1) as wanted:
        wanted.write(f"{requirement}\n")
        result = subprocess.run(
            [*command, *flags, wanted.name], env={}, capture_output=True, text=True
        )
    return result.stdout + result.stderr


def default_index() -> str:
    if given := os.environ.get("UV_DEFAULT_INDEX"):
        return given
    return str(re.findall(r"(?m)^--index-url (\S+)", ask_uv("--emit-index-url"))[0])


def vendor_indexes(variant: str) -> list[str]:
    """PyTorch's index for a variant, or its mirror. A local mirror's files are in the context."""
    mirror = os.environ.get("TORCH_INDEX", "")
    if mirror.startswith("file:"):
        return []
    if mirror:
        return [re.sub(r"/cu[0-9]+$", "", mirror.rstrip("/")) + f"/{variant}"]
    log = ask_uv(f"--torch-backend={variant}", "-v", requirement="torch")
    return re.findall(rf"(https://\S+/{variant})/torch/", log)[:1]


def conda_channel() -> str:
    from rattler import Channel

    return Channel(os.environ.get("CONDA_CHANNEL") or "conda-forge").base_url.rstrip("/")


def read_listing(listing: Path) -> Iterator[LockedFile]:
    lines = [line for line in listing.read_text().splitlines() if line and line[0] != "#"]
    if listing.name == "conda.txt":
        channel = conda_channel()
        for sha256, path in map(str.split, lines):
            file = path.partition("/")[2]
            yield LockedFile(file.rsplit("-", 2)[0], file, sha256, f"{channel}/{path}")
        return
    for line in lines:
        found = re.fullmatch(r"([\w-]+)===\S+ --hash=sha256:(\w+) +# (\S+) ?(\S+)?", line)
        if not found:
            raise DownloadError(f"Not NAME===VERSION --hash=sha256:HASH  # FILE [URL]: {line}")
        name, sha256, file, url = found.groups()
        yield LockedFile(name, file, sha256, url)


class Downloader:
    def __init__(self, folder: Path, variant: str | None) -> None:
        self.folder = folder
        has_indexes = not os.environ.get("NO_INDEX")
        self.indexes = [*setting("UV_INDEX"), default_index()] if has_indexes else []
        self.vendor = vendor_indexes(variant) if variant and has_indexes else []
        self.link_pages = setting("UV_FIND_LINKS", ",")
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=THREADS))

    def download(self, wanted: LockedFile) -> None:
        """Take the file from the first source that has it with the locked hash."""
        if wanted.url:
            return with_retries(self.save, wanted, wanted.url, wanted.url)
        refusals = []
        for page in self.pages_for(wanted):
            try:
                for url in with_retries(self.find_links, wanted, page):
                    return with_retries(self.save, wanted, url, page)
            except NotThereError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        raise NotThereError(f"No matching distribution: no source lists {wanted.file}")

    def pages_for(self, wanted: LockedFile) -> list[str]:
        # Only the vendor's index has a version such as 2.7.1+cu126.
        is_variant = "+" in wanted.file
        indexes = self.vendor + self.indexes if is_variant else self.indexes + self.vendor
        return [*self.link_pages, *(f"{root.rstrip('/')}/{wanted.name}/" for root in indexes)]

    def find_links(self, wanted: LockedFile, page: str) -> list[str]:
        """Return a page's URLs for the file, but for those that state another hash."""
        with self.get(page, page, {"Accept": ACCEPT}) as response:
            if response.status_code == 404:
                return []
            check_status(response)
            if "json" in response.headers.get("Content-Type", ""):
                entries = response.json()["files"]
                listed = [e for e in entries if e["filename"] == wanted.file]
                links = [(e["url"], e.get("hashes", {}).get("sha256")) for e in listed]
            else:
                links = list(html_links(response.content.decode(errors="replace"), wanted.file))
        return [urljoin(response.url, url) for url, hash in links if hash in (None, wanted.sha256)]

    def save(self, wanted: LockedFile, url: str, page: str) -> None:
        digest, size = hashlib.sha256(), 0
        with self.get(url, page, {"Accept-Encoding": "identity"}) as response:
            check_status(response)
            with (self.folder / wanted.file).open("wb") as file:
                for chunk in response.iter_content(2**20):
                    digest.update(chunk)
                    size += file.write(chunk)
        if digest.hexdigest() == wanted.sha256:
            return
        if size < int(response.headers.get("Content-Length", 0)):
            raise TransientError(
                f"Failed to download {wanted.file}: connection closed before its end"
            )
        raise NotThereError(
            f"Hash mismatch for {wanted.file}: expected {wanted.sha256}, got {digest.hexdigest()}"
        )

    def login_for(self, url: str, page: str) -> tuple[str, str] | None:
        """Return the login that a source gives for the URL's host. That of ``page`` comes first."""
        place = urlsplit(without_login(url))
        for source in map(urlsplit, (url, page, *self.indexes, *self.vendor, *self.link_pages)):
            # A login that was given for https never goes out in the clear.
            is_safe = place.scheme in (source.scheme, "https")
            if is_safe and source.netloc.endswith(f"@{place.netloc}"):
                # requests encodes a login as Latin-1, so this sends the URL's own bytes.
                user = unquote_to_bytes(source.username or "").decode("latin-1")
                return user, unquote_to_bytes(source.password or "").decode("latin-1")
        return None

    def get(self, url: str, page: str, headers: dict[str, str]) -> requests.Response:
        place = urlsplit(without_login(url))
        is_trusted = {place.netloc, place.hostname} & set(setting("UV_INSECURE_HOST"))
        return self.session.get(
            place.geturl(),
            headers=headers,
            auth=self.login_for(url, page),
            stream=True,
            timeout=TIMEOUT,
            verify=False if is_trusted else os.environ["SSL_CERT_FILE"],
        )


def html_links(page: str, file: str) -> Iterator[tuple[str, str | None]]:
    """Yield the links to a file, each with the sha256 that it states."""
    for quoted in re.findall(r"""(?i)\bhref\s*=\s*("[^"]*"|'[^']*'|[^\s>]+)""", page):
        url, _, fragment = html.unescape(quoted.strip("\"'")).partition("#")
        if unquote(url.partition("?")[0]).rpartition("/")[2] == file:
            yield url, fragment[7:] if fragment.startswith("sha256=") else None


def check_status(response: requests.Response) -> None:
    if response.ok:
        return
    status = response.status_code
    # A query is most often a token.
    message = f"Failed to fetch {response.url.partition('?')[0]}: {status} {response.reason}"
    if status in ABSENT:
        raise NotThereError(message)
    raise TransientError(message) if status in TRANSIENT else DownloadError(message)


def with_retries(request: Callable[..., T], wanted: LockedFile, *urls: str) -> T:
    attempt = 0
    while True:
        try:
            return request(wanted, *urls)
        except TransientError:
            if attempt == RETRIES:
                raise
        except requests.RequestException as error:
            if attempt == RETRIES:
                place = without_login(urls[0]).partition("?")[0]
                raise DownloadError(f"Failed to fetch {place}: {root_cause(error)}") from error
        time.sleep(min(2**attempt / 2, 20))
        attempt += 1


def root_cause(error: BaseException) -> str:
    """requests wraps the cause in the descriptions of several objects."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)


def main() -> None:
    listing, folder = Path(sys.argv[1]), Path(sys.argv[2])
    folder.mkdir(parents=True)
    wanted = [item for item in read_listing(listing) if not (listing.parent / item.file).exists()]
    if not wanted:
        return
    # urllib3 would warn of every request to a host that the user has chosen to trust.
    warnings.simplefilter("ignore")
    print(f"Downloading {len(wanted)} files", flush=True)
    downloader = Downloader(folder, sys.argv[3] if len(sys.argv) > 3 else None)
    pool = ThreadPoolExecutor(THREADS)
    jobs = {pool.submit(downloader.download, item): item for item in wanted}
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
