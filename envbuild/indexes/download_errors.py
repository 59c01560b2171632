"""Why a download failed and what to do, from the words of uv, pip, rattler, apt or requests."""

import re

from envbuild.util.errors import UnavailableError

DISK_FULL = r"(?i:no space left|quota exceeded|enough free space)"
DISK_HINT = "Free some disk space, and try again."

_NOT_WRITABLE = r"Read-only file system|Permission denied \(os error 13\)"

_ADVICE = (
    (DISK_FULL, DISK_HINT),
    (
        r"\b407 +Proxy|(?i:proxy authori[sz]ation required)",
        "The proxy wants a login: https_proxy=http://USER:PASSWORD@HOST:PORT",
    ),
    (
        r"\b40[13] +(Client Error|Unauthorized|Forbidden)",
        "The source refuses the login. Put the right one in its URL or in ~/.netrc.",
    ),
    (
        r"\b429 +(Client Error|Too Many)|many 429 error",
        "The source limits how often it may be asked. Wait, and run the same command.",
    ),
    (
        r"\b50[0-4] +[A-Z]|many 50[0-4] error",
        "The source is failing. Run the same command later, or use a mirror.",
    ),
    (
        r"UnknownIssuer|(?i:invalid peer certificate|certificate verif\w+ failed)",
        "The source's certificate is not trusted. Name your authority's file in SSL_CERT_FILE.",
    ),
    (
        r"(?i:timed out|network timeout|nothing has arrived)",
        "Check the network and the proxy, and run the same command. "
        "UV_HTTP_TIMEOUT sets how many seconds a source may be silent.",
    ),
    (
        r"error (reading a|decoding response) body|IncompleteRead|Connection (reset|aborted)"
        r"|connection closed before",
        "The connection broke. Check the network and the proxy, and run the same command.",
    ),
    (
        r"(?i:hash mismatch|Hash Sum mismatch|invalid data|data corruption|invalid zip|Bad CRC)",
        "A file arrived damaged. Run the same command, and if it recurs, use another mirror.",
    ),
)


def find_download_hint(complaint: str) -> str | None:
    """None where the words name no known fault."""
    return next((hint for pattern, hint in _ADVICE if re.search(pattern, complaint)), None)


def make_download_error(summary: str, reason: str, default_hint: str) -> UnavailableError:
    """The error for a failed download. ``summary`` is left out if the disk is at fault."""
    if re.search(DISK_FULL, reason):
        hint = "Free some disk space, or set ENVBUILD_HOME to a folder on another disk."
        return UnavailableError(f"The disk is full: {reason}", hint)
    if re.search(_NOT_WRITABLE, reason):
        hint = "Set ENVBUILD_HOME to a folder that you can write to."
        return UnavailableError(f"A download cannot be saved: {reason}", hint)
    return UnavailableError(f"{summary}: {reason}", find_download_hint(reason) or default_hint)


advice = find_download_hint  # ALIAS
download_error = make_download_error  # ALIAS
