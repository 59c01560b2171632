"""``envbuild bisect``."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.cli.options import bundle_options, shared
from envbuild.cli.output import printing
from envbuild.util.errors import BadInputError, quoted

if TYPE_CHECKING:
    from packaging.version import Version

    from envbuild.bundles.bisection import Bisected


@shared.takes(bundle_options.replaying)
def bisect(
    flags: shared.Flags,
    package: Annotated[str, Option("--package", metavar="NAME", help="Whose releases to try.")],
    good: Annotated[str, Option("--good", metavar="VERSION", help="The command succeeds here.")],
    bad: Annotated[str, Option("--bad", metavar="VERSION", help="It fails here.")],
    gpu: shared.Gpus = None,
    driver: shared.Driver = None,
    host: shared.Host = None,
    as_json: shared.Json = False,
) -> int:
    """Find the release of a package that brought a bundle's failure."""
    from envbuild.bundles.bisection import bisect
    from envbuild.bundles.bundle import read_bundle
    from envbuild.bundles.replay_bundle import not_granted
    from envbuild.model.request import parse_requirement

    named = parse_requirement(package)
    if str(named) != named.name:
        raise BadInputError(f"--package takes only a name, like {named.name}.")
    ends = _version(good, "--good"), _version(bad, "--bad")
    if ends[0] == ends[1]:
        raise BadInputError(f"--good and --bad are both {ends[0]}.")
    with bundle_options.bench_for(read_bundle(flags["path"]), flags, (), builds=True) as bench:
        for text in not_granted(bench.call, bench.grants):
            bench.progress.note(text)
        found = bisect(bench, named.name, *ends)
    if as_json:
        printing.print_json(found)
    else:
        _show(found, named.name)
    return 0


def _version(text: str, flag: str) -> "Version":
    from packaging.version import InvalidVersion, Version

    try:
        return Version(text)
    except InvalidVersion as error:
        raise BadInputError(
            f"{flag} {quoted(text)} is not a version.", "Write it like 1.24.0"
        ) from error


def _show(found: "Bisected", package: str) -> None:
    print()
    printing.table(
        [(f"  {t.version}", t.result, printing.one_line(t.detail, 100)) for t in found.tried]
    )
    print()
    printing.field("Last good", f"{package} {found.last_good}")
    printing.field("First bad", f"{package} {found.first_bad}")
    if found.untested:
        printing.field("Untested", "Any of these, which lie between, may be the first bad one:")
    for trial in found.untested:
        printing.field("", f"{trial.version}: {printing.one_line(trial.detail, 200)}")
    for number, change in enumerate(found.differences):
        text = f"{change.name} {change.before or 'absent'} to {change.after or 'absent'}"
        printing.field("" if number else "Lock", text)
