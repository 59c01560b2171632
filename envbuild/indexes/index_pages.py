"""Parse a package's page on a Python index, in the HTML or the JSON form of the simple API."""

import json
from html.parser import HTMLParser
from typing import Any
from urllib.parse import urldefrag, urljoin

from envbuild.indexes import urls

PageEntry = dict[str, Any]
"""One file on an index page, as a dict with the keys of PEP 691. Its ``url`` is absolute."""


def parse_json_page(content: bytes, page_url: str) -> list[PageEntry]:
    """Return the files on a JSON page.

    Raise ``ValueError``, ``KeyError`` or ``TypeError`` if the document has another shape.
    """
    entries = []
    for entry in json.loads(content)["files"]:
        url = str(entry["url"])
        # A page may have thousands of links, and urljoin is the slowest part of reading it.
        if not url.startswith("https://"):
            url = urljoin(page_url, url)
        entries.append(entry | {"filename": str(entry["filename"]), "url": url})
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
            {
                "filename": urls.file_name(url),
                "url": url,
                "hashes": {algorithm: digest} if equals else {},
                "requires-python": attributes.get("data-requires-python"),
                "upload-time": attributes.get("data-upload-time"),
                "yanked": "data-yanked" in attributes,
            }
        )
