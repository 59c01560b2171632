"""The files that only the machine of ``certify`` has: the project's folder, and local wheels."""

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from envbuild.certification.order import Order, Places
from envbuild.errors import BadInputError
from envbuild.inputs.folder import MAX_SENT, pack
from envbuild.progress import human_size
from envbuild.sources import local, urls
from envbuild.sources.settings import Sources


class _Parcel(Struct):
    folder: bytes | None
    wheels: dict[str, bytes]


def wrap(orders: Sequence[Order]) -> bytes:
    """One parcel for all of a run's orders."""
    paths = {path for order in orders for path in _local_wheels(order)}
    if (size := sum(path.stat().st_size for path in paths)) > MAX_SENT:
        raise BadInputError(
            f"The workers need {human_size(size)} of local wheels, and the limit is "
            f"{human_size(MAX_SENT)}.",
            "Serve them from an index that the workers can reach.",
        )
    folder = (
        pack(Path(orders[0].folder), "project", orders[0].include) if orders[0].checks else None
    )
    return msgspec.msgpack.encode(_Parcel(folder, {p.name: p.read_bytes() for p in paths}))


def unwrap(parcel: bytes, order: Order, into: Path) -> Order:
    """The order, with this machine's copies in place of the sender's paths."""
    contents = msgspec.msgpack.decode(parcel, type=_Parcel)
    if contents.folder:
        with tarfile.open(fileobj=io.BytesIO(contents.folder)) as archive:
            # Python before 3.11.4 has no filters.
            archive.extraction_filter = getattr(tarfile, "tar_filter", None)
            archive.extractall(into)
    (wheels := into / "wheels").mkdir()
    for file in order.lock.places.values() if order.lock else ():
        if file.file in contents.wheels:
            (wheels / file.file).write_bytes(contents.wheels[file.file])
    given = order.places

    def remote(*places: str | None) -> tuple[str, ...]:
        return tuple(p for p in places if p and not urls.local_path(p))

    places = Places(
        next(iter(remote(given.index_url)), None),
        remote(*given.extra_index_urls),
        (*remote(*given.find_links), *[wheels.as_uri()] * bool(contents.wheels)),
        given.torch_index,
        given.mirrors_only,
        remote(*given.wheel_urls),
    )
    # The sender has chosen the files. With no repository here, the tracked ones would look ignored.
    project = into / "project"
    include = tuple(map(str, project.rglob("*")))
    return structs.replace(order, folder=str(project), places=places, include=include)


def _local_wheels(order: Order) -> list[Path]:
    given = order.places
    named = Sources(
        given.index_url, given.extra_index_urls, given.find_links, wheel_urls=given.wheel_urls
    )
    files = order.lock.places.values() if order.lock else ()
    found = (local.find_wheel(named, file.name, file.file, file.sha256) for file in files)
    return [path for path in found if path]
