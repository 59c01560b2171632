"""The files that only the machine of ``certify`` has: the project's folder, and local wheels."""

import tarfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from envbuild.certification.run.build_job import BuildJob, JobIndexes
from envbuild.indexes import local_folders, urls
from envbuild.indexes.settings import Sources
from envbuild.projects.files.file_selection import MAX_SENT, write_project_archive
from envbuild.util.errors import BadInputError
from envbuild.util.progress import human_size


def write_parcel(orders: Sequence[BuildJob], path: Path) -> None:
    """Write one tar file for all of a run's orders."""
    wheels = {wheel for order in orders for wheel in _local_wheels(order)}
    if (size := sum(wheel.stat().st_size for wheel in wheels)) > MAX_SENT:
        raise BadInputError(
            f"The workers need {human_size(size)} of local wheels, and the limit is "
            f"{human_size(MAX_SENT)}.",
            "Serve them from an index that the workers can reach.",
        )
    with tarfile.open(path, "w") as archive:
        if orders[0].checks:
            write_project_archive(Path(orders[0].folder), orders[0].include, archive, "project")
        for wheel in sorted(wheels):
            archive.add(wheel.resolve(), f"wheels/{wheel.name}")


def unpack_parcel(parcel: Path, order: BuildJob, into: Path) -> BuildJob:
    """Return the order, with this machine's copies in place of the sender's paths."""
    with tarfile.open(parcel) as archive:
        # Python before 3.11.4 has no filters.
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(into)
    wheels = into / "wheels"
    given = order.places

    def remote(*places: str | None) -> tuple[str, ...]:
        return tuple(p for p in places if p and not urls.local_path(p))

    places = JobIndexes(
        next(iter(remote(given.index_url)), None),
        remote(*given.extra_index_urls),
        (*remote(*given.find_links), *[wheels.as_uri()] * wheels.exists()),
        given.torch_index,
        given.mirrors_only,
        remote(*given.wheel_urls),
    )
    # The sender has chosen the files. With no repository here, the tracked ones would look ignored.
    project = into / "project"
    include = tuple(map(str, project.rglob("*")))
    return structs.replace(order, folder=str(project), places=places, include=include)


def _local_wheels(order: BuildJob) -> list[Path]:
    given = order.places
    named = Sources(
        given.index_url, given.extra_index_urls, given.find_links, wheel_urls=given.wheel_urls
    )
    files = order.lock.places.values() if order.lock else ()
    found = (local_folders.find_wheel(named, file.name, file.file, file.sha256) for file in files)
    return [path for path in found if path]
