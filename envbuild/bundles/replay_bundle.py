"""``replay``: run a stranger's bundle, and say whether the same failure came back."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from msgspec import Struct, structs

from envbuild import pipeline
from envbuild.bundles import failure
from envbuild.bundles.bundle import Bundle
from envbuild.bundles.bundled_image import loaded
from envbuild.bundles.record import CommandResult, RecordedCommand
from envbuild.bundles.run_conditions import Difference, differences, setting_of
from envbuild.bundles.sandbox import CommandRun, Sandbox, SandboxPermissions, prepare
from envbuild.compatibility.resolver import IncompatibleError
from envbuild.diagnosis.logs.diagnose_log import Diagnosis, diagnose
from envbuild.engines.engine import Engine, Image
from envbuild.engines.resource_limits import Cap, Limits
from envbuild.image.untrusted_build import UnapprovedUrlError, build_sealed
from envbuild.indexes.settings import Sources
from envbuild.locking.update.lock_diff import difference
from envbuild.locking.update.relock import relock
from envbuild.model.lock import Lock
from envbuild.model.request import Request, check_image_name
from envbuild.model.stack import Stack
from envbuild.model.target import Target
from envbuild.refresh.on_demand import refresh_for_request
from envbuild.util import home
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress


@dataclass(frozen=True)
class ReplaySetup:
    """A bundle, and what this machine's user lets it have."""

    bundle: Bundle
    lock: Lock
    """The bundle's, on the base that the user has named."""
    call: RecordedCommand
    grants: SandboxPermissions
    target: Target
    sources: Sources
    engine: Engine
    progress: Progress

    def changed(self, changes: Sequence[str]) -> Lock:
        refresh_for_request(Request.parse(changes), self.sources, self.progress)
        return relock(self.lock, changes, self.target, self.sources, self.progress)

    def built(self, lock: Lock) -> Image:
        try:
            return build_sealed(lock, self.engine, self.sources, self.progress)
        except UnapprovedUrlError as error:
            raise BadInputError(error.message, "If you trust that, add --fetch-urls.") from error

    def sandbox(self, image: Image) -> Sandbox:
        files, executable = self.bundle.files, self.bundle.record.executable
        return prepare(self.engine, image, files, executable, self.grants, self.progress)


class ReplayReport(Struct, frozen=True):
    reproduced: bool
    exit_code: int
    differences: tuple[Difference, ...]
    error: str | None
    timed_out: bool
    recorded: CommandResult
    stack: Stack
    output: str
    warnings: tuple[str, ...]
    diagnosis: Diagnosis | None
    """Of the failure here, if there was one."""
    limits: Limits
    limits_hit: tuple[Cap, ...]
    inconclusive: bool
    """A cap may have decided the result, which then shows neither the bug nor its absence."""


def get_trusted_lock(bundle: Bundle, base: str | None) -> Lock:
    """The lock to build. A base runs while the build holds secrets, so the user must name it."""
    lock = bundle.lock
    if base:
        return structs.replace(lock, base=check_image_name(base))
    if lock.base and not lock.has_vendors_base:
        raise BadInputError(
            f"The bundle is built on {lock.base}, and building would run that image's programs.",
            f"If you trust it, add --base {lock.base}",
        )
    return lock


@contextmanager
def add_bundled_packages(
    bundle: Bundle, sources: Sources, *, fetch_urls: bool
) -> Iterator[Sources]:
    """The sources, and with them the packages that the bundle brings."""
    named = [file.url for file in bundle.lock.distributions if file.url and fetch_urls]
    sources = replace(sources, wheel_urls=(*sources.wheel_urls, *named))
    if not bundle.packages:
        yield sources
        return
    with home.scratch() as folder:
        bundle.unpack({name: folder / file for name, file in bundle.packages.items()})
        yield replace(sources, find_links=(*sources.find_links, folder.as_uri()))


@contextmanager
def open_sandbox(
    bench: ReplaySetup, changes: Sequence[str], *, own_image: bool
) -> Iterator[tuple[Lock, Sandbox]]:
    """The bundle's environment: its own image, or one built from its lock and the changes."""
    if own_image:
        with loaded(bench.bundle, bench.engine, bench.progress) as image:
            yield bench.lock, bench.sandbox(image)
        return
    lock = bench.changed(changes) if changes else bench.lock
    # Whether it fits is for the command to show. This only refuses what the sources lack.
    pipeline.check_fit(lock, Target(), bench.sources)
    yield lock, bench.sandbox(bench.built(lock))


def replay_command(bench: ReplaySetup, changes: Sequence[str], *, own_image: bool) -> ReplayReport:
    bundle, recorded = bench.bundle, bench.bundle.result
    with open_sandbox(bench, changes, own_image=own_image) as (lock, sandbox):
        run = sandbox.run_capped(bench.call, bench.progress)
        here = setting_of(sandbox, lock)
    result, output, inconclusive = run.result, run.output, bool(run.stopped_by)
    limit = bundle.record.call.time_limit
    hasty = result.timed_out and bench.call.time_limit < limit
    same = failure.is_same(recorded, result) and not hasty and not inconclusive
    if same and recorded.exit_code == 0:
        same = failure.reads_the_same(bundle.output, output)
    found = [*map(Difference.of, difference(bundle.lock, lock))]
    found += differences(bundle.record.setting, here, same_image=own_image)
    failed_by_itself = result.exit_code != 0 and not inconclusive
    return ReplayReport(
        reproduced=same,
        exit_code=result.exit_code,
        differences=tuple(found),
        error=result.error,
        timed_out=result.timed_out,
        recorded=recorded,
        stack=lock.stack,
        output=output,
        warnings=(
            *describe_caps_hit(run, bench.grants.limits),
            *_misfit(lock, bench),
            *describe_missing_permissions(bundle.record.call, bench.grants),
            *map(_left_out_by_sender, bundle.record.missed),
            *[f"The sender allowed {limit:g} s, so it may only have been cut off."] * hasty,
        ),
        diagnosis=diagnose(output, bench.target, lock.stack) if failed_by_itself else None,
        limits=bench.grants.limits,
        limits_hit=tuple(run.caps_hit),
        inconclusive=inconclusive,
    )


def describe_caps_hit(run: CommandRun, limits: Limits) -> list[str]:
    """A sentence for each cap that the command hit, with the flag that changes it."""
    effects = {
        "memory": "A process was killed at the memory limit",
        "cpus": "The command was slowed by the CPU limit",
        "pids-limit": "A new process or thread was refused at the process limit",
    }
    return [
        f"{effects[cap]} ({limits.flag(cap)}). Raise --{cap} to allow more." for cap in run.caps_hit
    ]


def describe_missing_permissions(
    call: RecordedCommand, grants: SandboxPermissions
) -> Iterator[str]:
    """What the sender's command had, and this one has not."""
    if call.network and not grants.network:
        yield "The sender's command had a network. If you trust it, add --network."
    if absent := [place for place in call.mounted if place not in grants.mount_points]:
        yield f"The sender had mounted {', '.join(absent)}. -v mounts a folder of yours."
    if unset := [name for name in call.withheld if name not in grants.variables]:
        yield f"The sender had set {', '.join(unset)} to a secret. -e sets a value of yours."


def _left_out_by_sender(name: str) -> str:
    return (
        f"The command misses {name}, which was left out of the bundle. The sender can include it "
        f"with `envbuild repro --include {shlex.quote(name)}`."
    )


def _misfit(lock: Lock, bench: ReplaySetup) -> list[str]:
    try:
        pipeline.check_fit(structs.replace(lock, vendor_variant=None), bench.target, bench.sources)
    except IncompatibleError as error:
        return [f"The stack does not fit this machine. {error.message}"]
    return []


Bench = ReplaySetup  # ALIAS
Replayed = ReplayReport  # ALIAS
trusted_lock = get_trusted_lock  # ALIAS
with_enclosed = add_bundled_packages  # ALIAS
opened = open_sandbox  # ALIAS
replay = replay_command  # ALIAS
not_granted = describe_missing_permissions  # ALIAS
