"""Recognise why a download or a solve failed, from the messages of the tool that reported it.

uv, pip, rattler, apt and requests give such causes only as text, so this module has patterns for
their messages. The tests check the patterns for uv and rattler against the real tools.
"""

import re

from envbuild.util.errors import UnavailableError

DISK_FULL = r"(?i:no space left|quota exceeded|enough free space)"
DISK_HINT = "Free some disk space, and try again."

NO_SOLUTION = r"No solution found|No matching distribution|Cannot solve"
"""A pattern for the messages in which uv, pip and rattler report unsatisfiable requirements."""
HASH_MISMATCH = r"[Hh]ash mismatch|DO NOT MATCH THE HASHES"
"""A pattern for the messages in which uv and pip report a file with the wrong hash."""
NETWORK_FAILURE = (
    r"[Ff]ailed to (fetch|download)|Request failed|error sending request"
    r"|Could not (resolve|connect)|timed out|nothing has arrived|Connection (refused|reset)"
    r"|error reading a body|\b(401|403|429|50[0-4]) [A-Z]"
)
"""A pattern for installer messages which say that a server is unreachable or refused a request."""

_NOT_WRITABLE = r"Read-only file system|Permission denied \(os error 13\)"
_REQUEST_FAILED = r"HTTP status|error sending request"

# The first pattern that matches gives the hint.
_HINTS = (
    (DISK_FULL, DISK_HINT),
    (
        r"\b407 +Proxy|(?i:proxy authori[sz]ation required)",
        "The proxy wants a login: https_proxy=http://USER:PASSWORD@HOST:PORT",
    ),
    (
        r"\b40[13] +(Client Error|Unauthorized|Forbidden)",
        "The server refuses the login. Put the right one in the index's URL or in ~/.netrc.",
    ),
    (
        r"\b429 +(Client Error|Too Many)|many 429 error",
        "The server is limiting the rate of requests. Wait, and run the same command.",
    ),
    (
        r"\b50[0-4] +[A-Z]|many 50[0-4] error",
        "The server reports an error of its own. Run the same command later, or use a mirror.",
    ),
    (
        r"UnknownIssuer|(?i:invalid peer certificate|certificate verif\w+ failed)",
        "The server's TLS certificate is not trusted. Set SSL_CERT_FILE to your CA certificate.",
    ),
    (
        r"(?i:timed out|network timeout|nothing has arrived)",
        "Check the network and the proxy, and run the same command. "
        "UV_HTTP_TIMEOUT sets how many seconds to wait for a server.",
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


def find_download_hint(output: str) -> str | None:
    """Return advice for the download failure in a tool's output, or None if it is unrecognised."""
    for pattern, hint in _HINTS:
        if re.search(pattern, output):
            return hint
    return None


def reports_no_solution(output: str) -> bool:
    """Return whether uv, pip or rattler says that no versions satisfy the requirements."""
    return bool(re.search(NO_SOLUTION, output))


def is_explained_failure(output: str) -> bool:
    """Return whether a tool's output blames the requirements, the network or the disk."""
    if reports_no_solution(output) or re.search(_REQUEST_FAILED, output):
        return True
    return find_download_hint(output) is not None


def make_download_error(summary: str, reason: str, default_hint: str) -> UnavailableError:
    """Build the error for a failed download, with the message ``summary: reason``.

    If ``reason`` shows a full or unwritable disk, the message says that in place of ``summary``.
    ``default_hint`` is used if there is no specific advice for ``reason``.
    """
    if re.search(DISK_FULL, reason):
        hint = "Free some disk space, or set ENVBUILD_HOME to a folder on another disk."
        return UnavailableError(f"The disk is full: {reason}", hint)
    if re.search(_NOT_WRITABLE, reason):
        hint = "Set ENVBUILD_HOME to a folder that you can write to."
        return UnavailableError(f"A download cannot be saved: {reason}", hint)
    return UnavailableError(f"{summary}: {reason}", find_download_hint(reason) or default_hint)
