"""Telling the user which of their files were left out, and which of those a failure misses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from envbuild.locking.sdists.local_packages import left_out_of_packages
from envbuild.model.certificate import Certificate
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.projects.files.file_selection import Omission, files_for_checks
from envbuild.projects.files.missing_files import missing_file_hint, shown_path
from envbuild.projects.project_file import Project
from envbuild.util.errors import EnvbuildError
from envbuild.util.progress import Progress

_MAX_LISTED = 8


def find_left_out(wanted: Request | Lock, copied: Project | None = None) -> dict[Path, Omission]:
    """Return what the local packages lack, and what a project's copy on another machine lacks."""
    left_out = {}
    if copied and copied.checks:
        found = files_for_checks(copied.path.parent, copied.request.include)
        for name, reason in sorted(found.left_out.items()):
            left_out[found.folder / name] = reason
    if isinstance(wanted, Request):
        left_out.update(left_out_of_packages(wanted))
    return left_out


def note_left_out(left_out: Mapping[Path, Omission], progress: Progress) -> None:
    """List the files by reason. Their names stay out of the lock, which gets shared."""
    for reason in Omission:
        paths = [path for path in left_out if left_out[path] == reason]
        if not paths:
            continue
        # Code first, since that is what an import will miss.
        paths.sort(key=lambda path: path.suffix not in (".py", ".so"))
        names = ", ".join(map(shown_path, paths[:_MAX_LISTED]))
        if len(paths) > _MAX_LISTED:
            names += f" and {len(paths) - _MAX_LISTED} more"
        progress.note(f"Left out because {reason}: {names}")


@contextmanager
def explain_missing_files(wanted: Request | Lock) -> Iterator[None]:
    """Add to a failed build's error how to include the left-out file that it misses."""
    try:
        yield
    except EnvbuildError as error:
        if hint := missing_file_hint(error.message, find_left_out(wanted)):
            error.hint = f"{hint}\n{error.hint or ''}".strip()
        raise


def with_missing_file_advice(
    certificate: Certificate, wanted: Request | Lock, copied: Project | None = None
) -> Certificate:
    """Add to each failed check how to include the left-out file that it misses."""
    if certificate.status == "passed":
        return certificate
    left_out = find_left_out(wanted, copied)
    checks = []
    for check in certificate.checks:
        hint = missing_file_hint(f"{check.detail}\n{check.output or ''}", left_out)
        if hint and check.status == "failed":
            check = structs.replace(check, advice=(hint, *(check.advice or ())))
        checks.append(check)
    return structs.replace(certificate, checks=tuple(checks))
