"""Remove private details from a certificate before it is published."""

import os
import re
from pathlib import Path

from msgspec import structs

from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate, Check
from envbuild.util.paths import data_dir

_URL = re.compile(r"\b[A-Za-z][A-Za-z0-9+.-]*://[^\s'\"]*[^\s'\".,;:)]")
# Every path outside the image's own folders, since an engine's error can name a file anywhere.
_PRIVATE_PATH = re.compile(
    r"(?<![\w./~-])(?!/opt/(?:env|cuda|cudatoolkit|envbuild)(?![\w-]))"
    r"~?/[^\s'\"]*[^\s'\".,;:)]"
)
_ENDS_A_PATH = re.compile(r"[\s'\"]")


def redact_certificate(certificate: Certificate, indexes: Sources) -> Certificate:
    """Return a certificate without local paths, URLs, credentials, commands or their output."""
    # _PRIVATE_PATH stops at a space or a quote. So the known folders that contain one are first
    # replaced by a plain path, the longest first.
    known_folders = {os.getcwd(), str(Path.home()), str(data_dir().parent)}
    awkward_folders = sorted(filter(_ENDS_A_PATH.search, known_folders), key=len, reverse=True)

    def redact_text(text: str) -> str:
        for folder in awkward_folders:
            text = text.replace(folder, "/folder")
        text = indexes.redact(text)
        text = _URL.sub("(a URL)", text)
        return _PRIVATE_PATH.sub("(a path)", text)

    def redact_check(check: Check) -> Check:
        return structs.replace(
            check,
            name=redact_text(check.name),
            detail=redact_text(check.detail),
            output=None,
            command="(withheld)" if check.command else None,
        )

    return structs.replace(
        certificate,
        checks=tuple(map(redact_check, certificate.checks)),
        warnings=tuple(map(redact_text, certificate.warnings)),
        not_tested=tuple(map(redact_text, certificate.not_tested)),
        reused=None,
        pushed=None,
    )
