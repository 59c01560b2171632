"""Interpret uv's error output.

uv reports failures only as text. This module reads its explanations of a failed solve, and
``test_uv_errors.py`` checks each pattern against the installed uv. The causes that uv shares with
other tools are recognised in ``indexes/download_errors.py``.
"""

import re

from envbuild.indexes.download_errors import (
    DISK_FULL,
    find_download_hint,
    make_download_error,
    reports_no_solution,
)
from envbuild.locking.solvers.interface import ConflictError, IndexUnreachableError
from envbuild.util.errors import BadInputError, EnvbuildError

_UNKNOWN_PACKAGE = "not found in the"
_NO_WHEEL = re.compile(r"no (usable )?wheels")
_NETWORK_FAILURE = re.compile(r"Failed to (fetch|download)|Request failed|HTTP status")
_LOGIN_REFUSED = re.compile(r"\(40[13] ")
_HINT_START = re.compile(r"\s*\bhint: ")
_MAX_EXPLANATION_LENGTH = 700


def parse_uv_error(stderr: str) -> EnvbuildError:
    """Convert the output of a failed ``uv pip compile`` to an error with a short message."""
    refusal = find_login_refusal(stderr)
    if refusal:
        return IndexUnreachableError(refusal, "Put the login in the index's URL or in ~/.netrc.")
    # Warnings come before the report, and hints after it.
    report_start = max(stderr.find("error:"), 0)
    report = _HINT_START.split(stderr[report_start:])[0]
    causes = [" ".join(part.split()) for part in re.split(r"error:|cause:", report) if part.strip()]
    if re.search(DISK_FULL, report):
        # This is not an IndexUnreachableError, because trying another build would not help.
        return make_download_error("Cannot get packages", causes[-1], "")
    if reports_no_solution(report):
        return _parse_conflict(causes[-1])
    if _NETWORK_FAILURE.search(report) or find_download_hint(report):
        failed_request = next((cause for cause in causes if "://" in cause), causes[0])
        return IndexUnreachableError(
            f"Cannot get packages. {failed_request}: {causes[-1].rstrip('.')}.",
            find_download_hint(report)
            or "Check the network and the proxy, or name a mirror with --index-url.",
        )
    return BadInputError(f"uv cannot resolve the requirements: {': '.join(causes)}")


def find_login_refusal(stderr: str) -> str | None:
    """Return uv's hint that an index answered 401 or 403, if there is one."""
    for hint in _HINT_START.split(stderr)[1:]:
        if _LOGIN_REFUSED.search(hint):
            return " ".join(hint.split())
    return None


def reports_unknown_package(stderr: str) -> bool:
    """Return whether uv says that no index has one of the packages."""
    return f"{_UNKNOWN_PACKAGE} package registry" in stderr


def is_specific_to_python(conflict: ConflictError) -> bool:
    """Return whether a conflict's message mentions Python or wheels, so another Python may help."""
    return "Python" in conflict.message or "wheels" in conflict.message


def mentions_constraint(conflict: ConflictError, constraint: str) -> bool:
    """Return whether a constraint such as ``numpy<2`` is a part of a conflict's explanation."""
    return constraint in conflict.message


def _parse_conflict(explanation: str) -> ConflictError:
    text = re.sub(
        r",? we can conclude that your requirements are unsatisfiable\.?", ".", explanation
    )
    text = text.replace(", we can conclude that", ", so")
    text = text.replace(". And because", "; and")
    text = text.removeprefix("Because ")
    if _UNKNOWN_PACKAGE in text:
        hint = "Check its spelling, or name its index with --extra-index-url."
    elif _NO_WHEEL.search(text):
        hint = "Choose another Python or release. To build this one, give its source's URL or path."
    else:
        hint = "Loosen or remove one of these requirements."
    if len(text) > _MAX_EXPLANATION_LENGTH:
        # The first cause and the conclusion say the most.
        text = f"{text[:300]} ... {text[-350:]}"
    return ConflictError(f"The requirements cannot be met: {text}", hint)
