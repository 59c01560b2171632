"""Running uv's resolver. It sees only wheels, so it never runs a package's code."""

import datetime
import re
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any
from urllib.parse import urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from uv import find_uv_bin

from envbuild.compatibility.device_extras import ordinary_extras
from envbuild.compatibility.requested_frameworks import owner
from envbuild.indexes import urls
from envbuild.indexes.cache_recovery import with_cache
from envbuild.indexes.download_errors import DISK_FULL, advice, download_error
from envbuild.indexes.installer_environment import host_environment
from envbuild.indexes.python_index import Index, vendor_index
from envbuild.indexes.settings import Sources
from envbuild.locking.solvers.query import (
    ConflictError,
    Found,
    IndexUnreachableError,
    NoWheelError,
    Query,
    tag_order,
)
from envbuild.locking.solvers.resolvelib_solver import direct_file, needs
from envbuild.matrix.versions import late_release
from envbuild.util import home
from envbuild.util.errors import BadInputError, UnavailableError
from envbuild.util.process import capture

_NETWORK = re.compile(r"Failed to (fetch|download)|Request failed|HTTP status")
_NO_EXTRA = re.compile(r"`([\w.-]+)==\S+` does not have an extra named `([\w.-]+)`")
_ABSENT = "not found in the package registry"
_FIRST, _BEST = "--index-strategy=first-index", "--index-strategy=unsafe-best-match"


@dataclass(frozen=True)
class Uv:
    sources: Sources
    glibc_minor: int
    as_of: datetime.date | None
    # Found once, beforehand: on Python 3.11 the search is not safe in threads.
    program: str = field(default_factory=find_uv_bin)

    def compile(
        self, query: Query, *, alone: bool = False, sdist_index: str | None = None
    ) -> dict[str, Found]:
        """Return one wheel for every package needed, or with ``alone`` for just those required.

        ``sdist_index`` is the URL of an index on loopback that offers sdists as stub wheels.
        """
        env = self._environment(query, sdist_index)
        command = self._command(query)
        if alone:
            command.append("--no-deps")
        if self.sources.no_index and not sdist_index:
            command.append("--no-index")
        # Under first-index, only the index on loopback can add the vendor's files to a page.
        first_index = self.sources.first_index and bool(sdist_index or query.variant is None)
        with home.scratch() as folder:
            (folder / "requirements.in").write_text("\n".join(query.requirements), "utf-8")
            (folder / "constraints.in").write_text("\n".join(query.constraints), "utf-8")
            (folder / "excluded.in").write_text("\n".join(query.excluded), "utf-8")
            (folder / "overrides.in").write_text("\n".join(query.overrides), "utf-8")

            def run(strategy: str) -> CompletedProcess[str]:
                words = [*command, strategy, "--cache-dir"]
                return with_cache("uv", lambda cache: capture([*words, cache], env, cwd=folder))

            result = run(_FIRST if first_index else _BEST)
            if result.returncode != 0:
                complaint = result.stderr
                if _ABSENT in complaint and not first_index and query.variant is None:
                    # Only when it stops at the first index does uv say that one refused the login.
                    again = run(_FIRST).stderr
                    complaint = again if _refusal(again) else complaint
                raise _failure(self.sources.redact(complaint))
            order = tag_order(query.python, self.glibc_minor)
            packages = tomllib.loads(result.stdout).get("packages", [])
            solved = {package["name"]: _best(package, order, folder) for package in packages}
        self._refuse_missing_extras(result.stderr, query, solved)
        return solved

    def _refuse_missing_extras(self, output: str, query: Query, solved: dict[str, Found]) -> None:
        """Refuse an extra that a framework's pinned release lacks, of which uv only warns."""
        pins = [text for text in (*query.requirements, *query.constraints) if "===" in text]
        for name, extra in _NO_EXTRA.findall(output):
            asked = [item for item in map(Requirement, query.requirements) if item.name == name]
            extras = {canonicalize_name(e) for item in asked for e in ordinary_extras(item.extras)}
            if not (
                owner(name) and extra in extras and name in (Requirement(p).name for p in pins)
            ):
                continue
            # uv also warns of an extra that has requirements and is only not declared.
            file, index = direct_file(solved[name].url), Index(self.sources)
            if needs(file, [extra], query.python, index) == needs(file, [], query.python, index):
                raise BadInputError(
                    f"{name} {solved[name].version} has no extra named {extra}.",
                    "Leave the extra out, or name a release that has it.",
                )

    def _environment(self, query: Query, sdist_index: str | None) -> dict[str, str]:
        env = host_environment(self.sources)
        indexes = env.pop("UV_INDEX", "").split()
        if query.variant:
            # With --torch-backend, uv would look for xformers, torchao and others only there.
            indexes.append(vendor_index(self.sources, query.variant))
        if sdist_index and self.sources.no_index:
            env["UV_DEFAULT_INDEX"] = sdist_index
            indexes = []
        elif sdist_index:
            indexes.insert(0, sdist_index)
        if indexes:
            env["UV_INDEX"] = " ".join(indexes)
        if sdist_index:
            direct = filter(None, [env.get("no_proxy"), urlsplit(sdist_index).hostname])
            env["no_proxy"] = env["NO_PROXY"] = ",".join(direct)
        return env

    def _command(self, query: Query) -> list[str]:
        command = [self.program, "pip", "compile", "requirements.in", "-c", "constraints.in"]
        command += ["--format=pylock.toml", "--only-binary=:all:", "--no-config", "--no-header"]
        command += ["--color=never", "--no-progress", "--no-python-downloads"]
        command += [f"--python={sys.executable}", f"--python-version={late_release(query.python)}"]
        command += [f"--python-platform=x86_64-manylinux_2_{self.glibc_minor}"]
        command += ["--excludes=excluded.in"] if query.excluded else []
        command += ["--overrides=overrides.in"] if query.overrides else []
        if self.as_of:
            command.append(f"--exclude-newer={self.as_of}T23:59:59Z")
            command += [f"--exclude-newer-package={name}=false" for name in query.undated]
        return command


def _best(package: dict[str, Any], order: dict[tags.Tag, int], folder: Path) -> Found:
    """Of a release's usable wheels, the one that an installer would prefer."""
    found = []
    for entry in package.get("wheels") or [package["archive"]]:
        url = entry.get("url") or (folder / entry["path"]).resolve().as_uri()
        file = entry.get("name") or urls.file_name(url)
        _, release, build, offered = parse_wheel_filename(file)
        rank = max(order.get(tag, -len(order)) for tag in offered)
        sha256 = entry.get("hashes", {}).get("sha256")
        found.append(((rank, build), Found(str(release), file, url, sha256, entry.get("size"))))
    return max(found, key=lambda pair: pair[0])[1]


def _refusal(output: str) -> str | None:
    hints = re.split(r"\bhint: ", output)[1:]
    return next((" ".join(h.split()) for h in hints if re.search(r"\(40[13] ", h)), None)


def _failure(output: str) -> BadInputError | UnavailableError:
    """uv's complaint as one sentence."""
    if refusal := _refusal(output):
        return IndexUnreachableError(refusal, "Put the login in the index's URL or in ~/.netrc.")
    report = re.split(r"\s*\bhint: ", output[max(output.find("error:"), 0) :])[0]
    causes = [" ".join(part.split()) for part in re.split(r"error:|cause:", report) if part.strip()]
    if re.search(DISK_FULL, report):
        # Not an unreachable index, for which callers would go on to another build.
        return download_error("Cannot get packages", causes[-1], "")
    if "No solution found" not in report:
        if not (_NETWORK.search(report) or advice(report)):
            return BadInputError(f"uv cannot resolve the requirements: {': '.join(causes)}")
        place = next((cause for cause in causes if "://" in cause), causes[0])
        return IndexUnreachableError(
            f"Cannot get packages. {place}: {causes[-1].rstrip('.')}.",
            advice(report) or "Check the network and the proxy, or name a mirror with --index-url.",
        )
    text = re.sub(
        r",? we can conclude that your requirements are unsatisfiable\.?", ".", causes[-1]
    )
    text = text.replace(", we can conclude that", ", so").replace(". And because", "; and")
    text = text.removeprefix("Because ")
    kind, hint = ConflictError, "Loosen or remove one of these requirements."
    if "not found in the" in text:
        hint = "Check its spelling, or name its index with --extra-index-url."
    elif re.search(r"no (usable )?wheels", text):
        kind = NoWheelError
        hint = "Choose another Python or release. To build this one, give its source's URL or path."
    if len(text) > 700:
        text = f"{text[:300]} ... {text[-350:]}"
    return kind(f"The requirements cannot be met: {text}", hint)
