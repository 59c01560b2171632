"""``bisect``: find the release of a package that brought a bundle's failure."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from packaging.version import Version

from envbuild.bundles import failure
from envbuild.bundles.readme import describe_ending
from envbuild.bundles.record import CommandResult
from envbuild.bundles.replay_bundle import ReplaySetup, describe_caps_hit
from envbuild.image.inventory import list_images, remove_with_layers
from envbuild.locking.update.lock_diff import Change, difference
from envbuild.locking.update.release_range import releases_between
from envbuild.model.lock import Lock
from envbuild.model.request import Request
from envbuild.refresh.on_demand import refresh_for_request
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError

Verdict = Literal["good", "bad", "skipped"]


class Trial(Struct, frozen=True):
    version: str
    result: Verdict
    detail: str


class BisectReport(Struct, frozen=True):
    last_good: str
    first_bad: str
    tried: tuple[Trial, ...]
    """In order, beginning with the two ends."""
    untested: tuple[Trial, ...]
    """Releases between the two that could not be judged. Any of them may be the first bad one."""
    differences: tuple[Change, ...]
    """From the lock of the last good release to that of the first bad one."""


def narrow(count: int, judge: Callable[[int], Verdict]) -> tuple[int, int]:
    """The last good and first bad of ``count`` places, where the first is good and the last bad."""
    good, bad, skipped = 0, count - 1, set[int]()
    while left := [place for place in range(good + 1, bad) if place not in skipped]:
        # Releases that cannot be judged come in runs, so one beside such a release is a poor bet.
        apart = [place for place in left if not {place - 1, place + 1} & skipped]
        runs = _runs(apart or left)
        longest = max(runs, key=len)
        place = longest[len(longest) // 2]
        verdict = judge(place)
        if verdict == "good":
            good = place
        elif verdict == "bad":
            bad = place
        else:
            skipped.add(place)
    return good, bad


def _runs(places: Sequence[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for place in places:
        if not runs or runs[-1][-1] != place - 1:
            runs.append([])
        runs[-1].append(place)
    return runs


def bisect_releases(bench: ReplaySetup, package: str, good: Version, bad: Version) -> BisectReport:
    """``good`` may be the newer one, which finds the release that brought a fix."""
    refresh_for_request(
        Request.parse([f"{package}=={max(good, bad)}"]), bench.sources, bench.progress
    )
    bench.progress.step(f"Listing the releases of {package}")
    releases = releases_between(package, bench.lock, min(good, bad), max(good, bad), bench.sources)
    obstacles = dict(releases if good < bad else releases[::-1])
    for end in (good, bad):
        if end not in obstacles:
            raise BadInputError(f"{package} has no release {end}.")
        if obstacles[end]:
            raise BadInputError(
                f"{package} {end} cannot be tried: {obstacles[end]}.", "Give another."
            )
    line = [release for release, obstacle in obstacles.items() if not obstacle]
    bench.progress.note(
        f"{len(line) - 2} releases lie between: about {(len(line) - 2).bit_length()} steps, after "
        "the two ends."
    )
    search = _Search(bench, package)
    search.confirm(line[0], line[-1])
    last, first = (line[place] for place in narrow(len(line), lambda n: search.judge(line[n])))
    skipped = {v: t.detail for v, t in search.tried.items() if t.result == "skipped"}
    untested = (
        Trial(str(release), "skipped", skipped.get(release) or obstacle or "")
        for release, obstacle in obstacles.items()
        if min(last, first) < release < max(last, first)
    )
    changes = difference(search.latest["good"].lock, search.latest["bad"].lock)
    return BisectReport(str(last), str(first), (*search.tried.values(),), (*untested,), (*changes,))


class _Run(NamedTuple):
    lock: Lock
    image: str
    result: CommandResult
    stopped_by_cap: str
    """Why the result says nothing about the release, or empty."""


class _Search:
    def __init__(self, bench: ReplaySetup, package: str) -> None:
        self._bench, self._package = bench, package
        self._theirs = {entry.id for entry in list_images(bench.engine)}
        self._failures: list[CommandResult] = []
        self.tried: dict[Version, Trial] = {}
        self.latest: dict[Verdict, _Run] = {}

    def confirm(self, good: Version, bad: Version) -> None:
        """A search between two wrong ends would still name a release."""
        recorded = self._bench.bundle.result
        self._failures = [recorded] if recorded.exit_code else []
        expected: dict[Version, Verdict] = {bad: "bad", good: "good"}
        for release, verdict in expected.items():
            run = self._run(release)
            found = self._keep(release, run)
            if run.stopped_by_cap:
                message = f"{self._package} {release} cannot be judged: the command hit a limit."
                raise UnavailableError(message, run.stopped_by_cap)
            if found != verdict:
                raise EnvbuildError(
                    f"{self._package} {release} is not {verdict}: the command gives "
                    f"{describe_ending(run.result, self._bench.call)}",
                    "Good means exit code 0, and bad means the bundle's failure.",
                )
            self._failures += [run.result] if verdict == "bad" else []

    def judge(self, release: Version) -> Verdict:
        try:
            run = self._run(release)
        except UnavailableError:
            raise
        except EnvbuildError as error:
            return self._note(release, "skipped", error.message.partition("\n")[0])
        return self._keep(release, run)

    def _run(self, release: Version) -> _Run:
        bench = self._bench
        bench.progress.step(f"Trying {self._package} {release}")
        lock = bench.changed([f"{self._package}=={release}"])
        image = bench.built(lock)
        run = bench.sandbox(image).run_capped(bench.call, bench.progress)
        caps_hit = " ".join(describe_caps_hit(run, bench.grants.limits))
        if caps_hit and not run.stopped_by:
            bench.progress.note(caps_hit)
        return _Run(lock, image.id, run.result, caps_hit if run.stopped_by else "")

    def _keep(self, release: Version, run: _Run) -> Verdict:
        """Only the two images that enclose the answer stay, since each may be gigabytes."""
        verdict: Verdict = "skipped" if run.stopped_by_cap else self._verdict(run.result)
        spent = run if verdict == "skipped" else self.latest.get(verdict)
        if verdict != "skipped":
            self.latest[verdict] = run
        if spent and spent.image not in {*self._theirs, *(r.image for r in self.latest.values())}:
            remove_with_layers(self._bench.engine, spent.image)
        if run.stopped_by_cap:
            return self._note(release, verdict, run.stopped_by_cap)
        other = "another failure, " if verdict == "skipped" else ""
        return self._note(release, verdict, other + describe_ending(run.result, self._bench.call))

    def _verdict(self, result: CommandResult) -> Verdict:
        if result.exit_code == 0:
            return "good"
        is_it = not self._failures or any(failure.is_alike(f, result) for f in self._failures)
        return "bad" if is_it else "skipped"

    def _note(self, release: Version, verdict: Verdict, detail: str) -> Verdict:
        self.tried[release] = Trial(str(release), verdict, detail)
        self._bench.progress.note(f"{self._package} {release}: {verdict} ({detail[:200]})")
        return verdict


Bisected = BisectReport  # ALIAS
bisect = bisect_releases  # ALIAS
