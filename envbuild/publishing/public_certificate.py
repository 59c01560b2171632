"""A certificate as strangers may read it."""

import os
import re
from pathlib import Path

from msgspec import structs

from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate, Check
from envbuild.util import home

_WITHHELD = "(withheld)"
_URL = re.compile(r"\b[A-Za-z][A-Za-z0-9+.-]*://[^\s'\"]*[^\s'\".,;:)]")
# Any but those in the image's own folders. An engine's complaint can name a file anywhere.
_PATH = re.compile(
    r"(?<![\w./~-])(?!/opt/(?:env|cuda|cudatoolkit|envbuild)(?![\w-]))"
    r"~?/[^\s'\"]*[^\s'\".,;:)]"
)


def public(certificate: Certificate, sources: Sources) -> Certificate:
    """Without paths of this machine, URLs, and what any command was or printed."""
    # These may have spaces or quotes in them, at which the pattern would stop.
    known = {os.getcwd(), str(Path.home()), str(home.data_dir().parent)}
    spaced = sorted(filter(re.compile(r"[\s'\"]").search, known), key=len, reverse=True)

    def cleaned(text: str) -> str:
        for folder in spaced:
            text = text.replace(folder, "/folder")
        return _PATH.sub("(a path)", _URL.sub("(a URL)", sources.redact(text)))

    def cleaned_check(check: Check) -> Check:
        command = check.command and _WITHHELD
        name, detail = cleaned(check.name), cleaned(check.detail)
        return structs.replace(check, name=name, detail=detail, output=None, command=command)

    return structs.replace(
        certificate,
        checks=tuple(map(cleaned_check, certificate.checks)),
        warnings=tuple(map(cleaned, certificate.warnings)),
        not_tested=tuple(map(cleaned, certificate.not_tested)),
        reused=None,
        pushed=None,
    )
