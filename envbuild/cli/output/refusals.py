"""A refusal, with the user's own command changed as little as it takes."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import islice
from typing import Any

import typer
from msgspec import Struct, structs
from packaging.requirements import Requirement

from envbuild.cli.options.build_inputs import Wish
from envbuild.cli.output import printing
from envbuild.cli.output.summaries import show_problems, show_resolution
from envbuild.compatibility.resolver import Fitting, IncompatibleError, Resolution
from envbuild.compatibility.smallest_change import NEVER, Change, changes
from envbuild.compatibility.suggested_command import target_flags
from envbuild.indexes.urls import without_credentials
from envbuild.model.target import Target
from envbuild.util.errors import EnvbuildError
from envbuild.util.progress import Progress

_MAX_ROUNDS = 6
_MAX_STACKS = 50
_TARGET = ("gpu", "driver", "host")


class Remedy(Struct, frozen=True):
    command: str
    overrides: tuple[str, ...]
    left_out: tuple[str, ...]
    locks: bool
    """Whether it was seen to lock."""
    obstacle: str | None = None
    """Why it did not, where that was tried."""
    note: str | None = None
    """Why it goes further than the refusal itself calls for."""


def refuse_offline(resolution: Resolution, wish: Wish, context: typer.Context) -> int:
    """For ``resolve``, which knows the matrix and not the other packages."""
    if not wish.flags["as_json"]:
        _print_problems(resolution, as_json=False)
    change = _fitting(wish, Change(), resolution.target)
    remedy = _remedy(change, wish, context, locks=False) if change else None
    return _print_ways_out(resolution, remedy, wish, context)


def refuse(error: EnvbuildError, wish: Wish, context: typer.Context) -> int:
    """For the commands that lock. The reason comes first, since a remedy can take minutes to find.

    A conflict among a file's pins stays bad input.
    """
    as_json = wish.flags["as_json"]
    if isinstance(error, IncompatibleError):
        _print_problems(error.resolution, as_json=as_json)
        remedy = _search_for_remedy(error, wish, context)
        return _print_ways_out(error.resolution, remedy, wish, context)
    has_source = any(Requirement(text).url for text in wish.request.requirements)
    if not (wish.flags["files"] or has_source):
        raise error
    printing.report_error(EnvbuildError(error.message), False)
    remedy = _search_for_remedy(error, wish, context)
    hint = "\n".join(_told(remedy)) if remedy else error.hint
    if as_json:
        printing.print_json({"error": {"message": error.message, "hint": hint}, "remedy": remedy})
    if hint:
        print(printing.plain(hint), file=sys.stderr)
    return error.exit_code


def _print_problems(resolution: Resolution, *, as_json: bool) -> None:
    """With ``--json``, standard output is kept for the one document."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        show_problems(resolution)
        # A pipe or a CI log would otherwise get it only at the end.
        sys.stdout.flush()


def _search_for_remedy(error: EnvbuildError, wish: Wish, context: typer.Context) -> Remedy | None:
    from envbuild.cli.output.progress_line import progress_display

    if wish.flags["lock"]:
        return None
    with progress_display() as progress:
        progress.step("Looking for the smallest change that locks (Ctrl-C stops the search)")
        return _locking(error, wish, context, progress)


def _locking(
    error: EnvbuildError, wish: Wish, context: typer.Context, progress: Progress
) -> Remedy | None:
    """Mend one refusal after another, until the request locks."""
    from envbuild import pipeline
    from envbuild.locking.create_lock import lock
    from envbuild.locking.sdists.nvcc import TooOldError

    sources, change, note = wish.sources(), Change(), None
    known = error.resolution.target if isinstance(error, IncompatibleError) else wish.target
    target = pipeline.default_target(known, None, sources)
    for _ in range(_MAX_ROUNDS):
        try:
            if (later := _mended(error, change, wish, target, progress)) == change:
                break
            if isinstance(error, TooOldError) and change != Change():
                note = f"A smaller one would not do: {error.message} {error.hint}"
            change = later
            if wish.request.base:
                # Not remembered, since only an engine can tell which glibc that base has.
                lock(wish.changed(change), target, sources)
            else:
                pipeline.locked(wish.changed(change), target, sources, None)
            return structs.replace(_remedy(change, wish, context, locks=True), note=note)
        except EnvbuildError as again:
            error = again
    if change == Change():
        return None
    obstacle = f"{error.message} {error.hint or ''}".strip()
    return structs.replace(_remedy(change, wish, context, locks=False), obstacle=obstacle)


def _mended(
    error: EnvbuildError, change: Change, wish: Wish, target: Target, progress: Progress
) -> Change:
    """The change, with what answers this refusal."""
    from envbuild.locking.repair.relax_pins import around_framework, loosen
    from envbuild.locking.sdists.nvcc import TooOldError
    from envbuild.locking.solvers.query import ConflictError

    request, sources = wish.changed(change), wish.sources()
    if isinstance(error, TooOldError):
        return _with_nvcc(wish, target) or change
    if isinstance(error, ConflictError):
        return change.then(loosen(request, target, sources, progress))
    if not isinstance(error, IncompatibleError):
        return change
    if fitting := _fitting(wish, change, target):
        return fitting
    for stack in error.resolution.alternatives[:1]:
        return change.then(around_framework(stack, request, target, sources, progress))
    return change


def _fitting(wish: Wish, earlier: Change, target: Target) -> Change | None:
    """The smallest further change that lets a stack fit, if one is needed and there is one."""
    vendor = wish.sources().vendor_allowed

    def fits(change: Change) -> bool:
        return Fitting(wish.changed(change), vendor=vendor).best(target.machines) is not None

    if fits(earlier):
        return None
    found = islice(changes(wish.changed(earlier), target.machines, vendor=vendor), _MAX_STACKS)
    if (change := next(filter(fits, map(earlier.then, found)), None)) is None:
        return None
    # A file's CUDA holds only for a release that was built with it.
    plainer = structs.replace(change, cuda=earlier.cuda, cudnn=earlier.cudnn)
    return plainer if fits(plainer) else change


def _with_nvcc(wish: Wish, target: Target) -> Change | None:
    """The smallest change that leads to a CUDA for which there is a compiler."""
    from envbuild.locking.sdists.nvcc import comes_with

    vendor = wish.sources().vendor_allowed
    for found in changes(wish.request, target.machines, vendor=vendor):
        plain = structs.replace(found, cuda=None, cudnn=None)
        for change in dict.fromkeys([plain, found, found.then(Change(cuda="12"))]):
            best = Fitting(wish.changed(change), vendor=vendor).best(target.machines)
            if best and comes_with(best.cuda):
                return change
    return None


def _remedy(change: Change, wish: Wish, context: typer.Context, *, locks: bool) -> Remedy:
    left = tuple(Requirement(text).name for text in change.overrides if text.endswith(NEVER))
    return Remedy(_command(wish.flags_with(change), wish, context), change.overrides, left, locks)


def _command(flags: dict[str, Any], wish: Wish, context: typer.Context) -> str:
    # Standard input cannot be read again.
    is_piped = str(flags["host"]) == "-"
    skipped = ("as_json", *(_TARGET if is_piped else ()))
    words = _words({name: flags[name] for name in flags if name not in skipped}, context)
    name = "make" if context.info_name == "resolve" else context.info_name
    line = shlex.join(map(without_credentials, words))
    return f"envbuild {name} {line}{target_flags(wish.target) if is_piped else ''}"


def _words(flags: dict[str, Any], context: typer.Context) -> Iterator[str]:
    for parameter in sorted(context.command.params, key=lambda each: each.name == "override"):
        value = flags.get(parameter.name or "")
        if not value or value == parameter.default:
            continue
        flag = [min(parameter.opts, key=len)] if parameter.opts[0].startswith("-") else []
        for each in value if isinstance(value, list | tuple) else [value]:
            yield from flag if each is True else [*flag, str(each)]


def _told(remedy: Remedy) -> Iterator[str]:
    if remedy.locks:
        yield "The smallest change found, which locks:"
    elif remedy.obstacle:
        yield f"This change fits the target, but something else stops it. {remedy.obstacle}"
    else:
        yield "The smallest change that fits; `make` checks the other packages' pins too:"
    yield remedy.command
    if remedy.note:
        yield remedy.note
    if remedy.left_out:
        yield f"It leaves out what did not lock at any version: {', '.join(remedy.left_out)}."


def _print_ways_out(
    resolution: Resolution, remedy: Remedy | None, wish: Wish, context: typer.Context
) -> int:
    """Print what follows the problems, or with ``--json`` the whole document."""
    if wish.flags["as_json"]:
        printing.print_json(structs.asdict(resolution) | {"remedy": remedy})
        return 1
    told = [printing.plain(line) for line in _told(remedy)] if remedy else []
    if not (remedy and wish.flags["files"]):
        # Its problems have been printed already.
        return show_resolution(structs.replace(resolution, problems=()), wish, False, told)
    # The other alternatives are commands without the user's files.
    print(*told, sep="\n")
    if resolution.with_cuda_compat:
        print("A data-centre GPU can keep its driver, with NVIDIA's forward compatibility:")
        print(printing.plain(_command({**wish.flags, "cuda_compat": True}, wish, context)))
    return 1
