"""``envbuild repro``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

from envbuild.cli.options import bundle_options, shared
from envbuild.cli.options.overwrite import Force
from envbuild.util.errors import BadInputError

if TYPE_CHECKING:
    from envbuild.bundles.capture import Packed

_HOUR = 3600
_LISTED = 50


class Command(TyperCommand):
    """Requirements come before ``--`` and the command after it, which the parser would merge."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words = [part for word in args[end + 1 :] for part in ("--word", word)]
        return super().parse_args(ctx, words + args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@shared.takes_wish
def repro(
    flags: shared.Flags,
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="BUNDLE", help="The file to write: .tar.gz, .zip or .tar."
        ),
    ],
    include: Annotated[
        list[Path] | None,
        Option(
            "--include",
            metavar="PATH",
            help="A file or folder that the command needs. A file that git ignores goes in only "
            "if it is named itself. Repeatable.",
        ),
    ] = None,
    from_env: Annotated[
        str | None,
        Option("--from-env", metavar="PYTHON", help="Take the stack from this environment."),
    ] = None,
    with_image: Annotated[
        bool, Option("--with-image", help="Enclose the image, for a machine with no network.")
    ] = False,
    force: Force = False,
    lock: shared.LockFile = None,
    upgrade: shared.Upgrade = False,
    network: bundle_options.Network = False,
    volume: bundle_options.Volumes = None,
    env: bundle_options.Variables = None,
    time_limit: bundle_options.TimeLimit = None,
    gpus: shared.UseGpus = None,
    engine: shared.Engine = None,
    as_json: shared.Json = False,
    word: Annotated[list[str] | None, Option("--word", hidden=True)] = None,
) -> int:
    """Run a failing command in a stack, and pack both into a file that anyone can replay."""
    from envbuild import pipeline
    from envbuild.bundles import capture
    from envbuild.cli.options.build_inputs import gather
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.cli.output.summaries import show_resolution
    from envbuild.compatibility.resolver import IncompatibleError
    from envbuild.engines.discovery import find_engine
    from envbuild.locking.from_env.environment_lock import carry
    from envbuild.verification.ignored_files import (
        explain_missing_files,
        find_left_out,
        note_left_out,
    )

    if not word or not word[0].strip():
        raise BadInputError(
            "There is no command to run.",
            "Put it after --, like `envbuild repro torch -o bug.tar.gz -- python bug.py`.",
        )
    wish = gather(flags, include_folders=True)
    wanted, sources, notes = wish.wanted(), wish.sources(), wish.notes
    grants, limit = bundle_options.grants_of(flags), bundle_options.time_limit_of(flags, _HOUR)
    # A project file may be a stranger's, and must not pack files from elsewhere on this machine.
    listed = map(Path, wish.project.request.include)
    named = [path for path in listed if path.resolve().is_relative_to(Path.cwd())]
    drafted = capture.draft(
        output, word, [*(include or ()), *named], grants, limit, sources, force=force
    )
    left_out = find_left_out(wish.request)
    try:
        with progress_display() as progress:
            note_left_out(left_out, progress)
            if from_env is not None:
                wanted, sources, left = carry(from_env, wish.request, sources, progress)
                notes += left
            pipeline.check_fit(wanted, wish.target, sources, progress)
        with progress_display() as progress, find_engine(engine, sources, progress) as found:
            target = pipeline.default_target(
                wish.target, found, sources, progress, grants.selection
            )
            locked = capture.lock_for(
                wanted, target, sources, found, upgrade=upgrade, progress=progress
            )
            with explain_missing_files(wish.request):
                packed = capture.capture(
                    drafted,
                    locked,
                    target,
                    found,
                    notes=notes,
                    left_out_of_packages=left_out,
                    with_image=with_image,
                    progress=progress,
                )
    except IncompatibleError as error:
        return show_resolution(error.resolution, wish, as_json)
    _show(packed, with_image, as_json)
    return 0


def _show(packed: "Packed", with_image: bool, as_json: bool) -> None:
    """Only the summary goes to standard output, so that it can be piped to the clipboard."""
    from envbuild.certification.reports.destination import show
    from envbuild.cli.output import printing as output
    from envbuild.cli.output.progress_line import Lines
    from envbuild.util.progress import human_size

    files = [
        name + (f" (replaced: {packed.edited[name]})" if name in packed.edited else "")
        for name in sorted(packed.files, key=lambda name: name not in packed.edited)
    ]
    groups = {
        "file": files,
        "package": list(packed.packages),
        "variable": [f"{name}={value}" for name, value in packed.variables.items()],
        "left out": [f"{name}: {reason}" for name, reason in packed.left_out.items()],
        "warning": list(packed.warnings),
    }
    say = Lines().note
    say(f"\nWrote {packed.bundle} ({human_size(packed.size)})")
    say("  run       the command, its output and exit code, the GPU and driver")
    say(f"  stack     the lock, a Dockerfile, the certificate{', the image' * with_image}")
    for label, lines in groups.items():
        for line in lines[:_LISTED]:
            say(f"  {label.ljust(10)}{line}")
        if len(lines) > _LISTED:
            say(f"  {label.ljust(10)}and {len(lines) - _LISTED} more, which --json lists")
    if as_json:
        output.print_json(packed)
    else:
        say("\nFor the bug report:\n")
        show(packed.summary)
