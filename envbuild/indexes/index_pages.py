"""Parse a package's page on a Python index, in the HTML or the JSON form of the simple API."""

from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin

import msgspec
from msgspec import Struct

from envbuild.indexes import urls


class PageEntry(Struct, rename="kebab", gc=False):
    """One file on an index page, with the fields of PEP 691. Its ``url`` is absolute."""

    filename: str
    url: str
    hashes: dict[str, str | None] | None = None
    size: int | None = None
    upload_time: str | None = None
    requires_python: str | None = None
    yanked: bool | str | None = None
    """A string gives the reason."""

    @property
    def sha256(self) -> str | None:
        """The file's SHA-256 digest, if the page gives it."""
        return self.hashes.get("sha256") if self.hashes else None


class _JsonPage(Struct):
    files: list[PageEntry]


def parse_json_page(content: bytes, page_url: str) -> list[PageEntry]:
    """Return the files on a JSON page. Raise ``ValueError`` if the document has another shape."""
    try:
        entries = msgspec.json.decode(content, type=_JsonPage, strict=False).files
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
    for entry in entries:
        # A page may have thousands of links, and urljoin is the slowest part of reading it.
        if not entry.url.startswith("https://"):
            entry.url = urljoin(page_url, entry.url)
    return entries


def parse_html_page(content: bytes, page_url: str) -> list[PageEntry]:
    """Return the files that an HTML page links to."""
    parser = _LinkParser(page_url)
    parser.feed(content.decode("utf-8", "replace"))
    return parser.entries


class _LinkParser(HTMLParser):
    def __init__(self, page_url: str) -> None:
        super().__init__()
        self._page_url = page_url
        self.entries: list[PageEntry] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        link = attributes.get("href")
        if tag != "a" or not link:
            return
        url, fragment = urldefrag(urljoin(self._page_url, link))
        algorithm, equals, digest = fragment.partition("=")
        self.entries.append(
            PageEntry(
                filename=urls.file_name(url),
                url=url,
                hashes={algorithm: digest} if equals else None,
                upload_time=attributes.get("data-upload-time"),
                requires_python=attributes.get("data-requires-python"),
                yanked="data-yanked" in attributes,
            )
        )
