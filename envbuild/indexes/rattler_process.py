"""Search and solve conda channels with rattler. ``conda_solver.CondaSolver`` runs this as a script.

Usage: rattler_process.py CACHE_FOLDER

Each line of the input is a request in JSON: the name of a method of ``Rattler``, and its arguments.
Each answer is one line of JSON, with either a ``result`` or an ``error``. Only ``preload`` gets no
answer. The channels' indexes stay in memory between requests.
"""

import asyncio
import datetime
import json
import os
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import rattler
from rattler.package_streaming import PackageArchive

_STAND_IN_BUILD = "wheel"
_STAND_IN_CHANNEL = "file:///stand-ins/"
_PARALLEL_DOWNLOADS = 8
_SOLVE_TIMEOUT = datetime.timedelta(minutes=2)
_METADATA_PATH = re.compile(
    r"(lib/python[\d.]+/)?site-packages/[^/]+\.(dist-info/METADATA|egg-info(/PKG-INFO)?"
    r"|egg/EGG-INFO/PKG-INFO)"
)


class Rattler:
    """The operations that envbuild asks for. An empty ``subdir`` means this machine's."""

    def __init__(self, cache: Path) -> None:
        self._client = rattler.Client.default_client(
            max_retries=int(os.environ.get("UV_HTTP_RETRIES", 3)),
            timeout=int(os.environ.get("UV_HTTP_TIMEOUT", 120)),
        )
        self._gateway = rattler.Gateway(cache, client=self._client)
        self._downloads = asyncio.Semaphore(_PARALLEL_DOWNLOADS)

    async def preload(self, channels: list[str], subdir: str) -> None:
        """Read the channels' indexes."""
        await self._query(channels, subdir, ["python"])

    async def search(self, channels: list[str], subdir: str, specs: list[str]) -> list[object]:
        """Return the records that match any of the specs."""
        return [_describe(record) for record in await self._query(channels, subdir, specs)]

    async def solve(
        self,
        channels: list[str],
        subdir: str,
        specs: list[str],
        constraints: list[str],
        virtual_packages: dict[str, str],
        stand_ins: dict[str, list[str]],
        preferred: list[str],
        strict_priority: bool,
        as_of: str | None,
    ) -> list[object]:
        """Return the records of the packages that satisfy the specs. See ``CondaQuery``."""
        virtual = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in virtual_packages.items()
        ]
        if not subdir:
            virtual = [package.into_generic() for package in rattler.VirtualPackage.detect()]
        preferred_records = await self._query(channels, subdir, preferred)
        priorities = rattler.ChannelPriority
        match_specs = [rattler.MatchSpec(spec) for spec in specs]
        if strict_priority and len(channels) > 1:
            # rattler loads only the releases that match a spec. It would not see that an earlier
            # channel has the name in other releases, and would take a later channel's package.
            names = [spec.name.normalized for spec in match_specs if spec.name and not spec.channel]
            match_specs += map(rattler.MatchSpec, names)
        records = await rattler.solve(
            channels,
            match_specs,
            gateway=self._gateway,
            platforms=_platforms(subdir),
            virtual_packages=virtual,
            constraints=[
                *map(rattler.MatchSpec, constraints),
                *(f"{name} * {_STAND_IN_BUILD}" for name in stand_ins),
            ],
            additional_packages=[
                _make_stand_in(name, version)
                for name, versions in stand_ins.items()
                for version in versions
            ],
            locked_packages=list({r.name.normalized: r for r in preferred_records}.values()),
            channel_priority=priorities.Strict if strict_priority else priorities.Flexible,
            # A channel must not be able to send envbuild to a channel that the user did not name.
            channel_relations="disabled",
            exclude_newer=datetime.datetime.fromisoformat(f"{as_of}T23:59:59") if as_of else None,
            timestamp_policy="allow-missing",
            timeout=_SOLVE_TIMEOUT,
        )
        return [_describe(record) for record in records]

    async def list_metadata_files(self, urls: list[str]) -> list[list[str]]:
        """Return the paths of the Python metadata files in each of these packages."""
        return await asyncio.gather(*map(self._list_metadata_files, urls))

    async def read_file(self, url: str, path: str) -> str:
        """Return the text of one file in a package."""
        archive = await self._open(url)
        return (await archive.read_file(path) or b"").decode(errors="replace")

    async def _list_metadata_files(self, url: str) -> list[str]:
        async with self._downloads:
            archive = await self._open(url)
            listing = await archive.read_file("info/paths.json")
            if listing:
                paths = [entry["_path"] for entry in json.loads(listing)["paths"]]
            else:
                # Packages from before 2017 have only this list.
                paths = (await archive.read_file("info/files") or b"").decode().splitlines()
        return [path for path in paths if _METADATA_PATH.fullmatch(path)]

    async def _open(self, url: str) -> PackageArchive:
        if url.startswith("file:"):
            return await PackageArchive.from_path(url2pathname(urlsplit(url).path))
        return await PackageArchive.from_url(self._client, url)

    async def _query(
        self, channels: list[str], subdir: str, specs: list[str]
    ) -> list[rattler.RepoDataRecord]:
        if not specs:
            return []
        by_subdir = await self._gateway.query(
            channels,
            _platforms(subdir),
            [rattler.MatchSpec(spec) for spec in specs],
            recursive=False,
            channel_relations="disabled",
        )
        return [record for records in by_subdir for record in records]


def _platforms(subdir: str) -> list[rattler.Subdir]:
    native = rattler.Subdir(subdir) if subdir else rattler.Subdir.current()
    return [native, rattler.Subdir("noarch")]


def _make_stand_in(name: str, version: str) -> rattler.RepoDataRecord:
    package = rattler.PackageRecord(
        name, version, rattler.BuildString(_STAND_IN_BUILD), 0, "noarch"
    )
    file = f"{name}-{version}-{_STAND_IN_BUILD}.conda"
    return rattler.RepoDataRecord(package, file, f"{_STAND_IN_CHANNEL}{file}", _STAND_IN_CHANNEL)


def _describe(record: rattler.RepoDataRecord) -> dict[str, object]:
    return {
        "name": record.name.normalized,
        "version": str(record.version),
        "build": str(record.build),
        "subdir": record.subdir,
        "file": record.file_name,
        "channel": "" if record.channel == _STAND_IN_CHANNEL else record.channel,
        "sha256": (record.sha256 or b"").hex(),
        "md5": (record.md5 or b"").hex(),
        "size": record.size or 0,
        "depends": record.depends,
        "date": record.timestamp.date().isoformat() if record.timestamp else None,
    }


async def answer_requests(cache: Path) -> None:
    """Answer the requests on standard input, until it is closed."""
    operations = Rattler(cache)
    answer: dict[str, Any] = {}
    for line in sys.stdin:
        method, arguments = json.loads(line)
        # After a failed preload, its error is the answer. A dead server is not waited for twice.
        if "error" not in answer:
            try:
                answer = {"result": await getattr(operations, method)(**arguments)}
            except Exception as error:
                answer = {"error": str(error) or repr(error)}
        if method != "preload":
            print(json.dumps(answer), flush=True)
            answer = {}


if __name__ == "__main__":
    asyncio.run(answer_requests(Path(sys.argv[1])))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
