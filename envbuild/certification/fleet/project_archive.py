"""Pack and unpack the files that workers need from ``certify``: the project and local wheels."""

import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import structs

from envbuild.certification.run.build_job import BuildJob
from envbuild.indexes import local_folders, urls
from envbuild.indexes.settings import Sources
from envbuild.projects.files.file_selection import MAX_ARCHIVE_SIZE, write_project_archive
from envbuild.util.errors import BadInputError
from envbuild.util.progress import human_size


def write_fleet_archive(jobs: Sequence[BuildJob], path: Path) -> None:
    """Write one tar file with the files for all jobs of a run."""
    wheels = {wheel for job in jobs for wheel in _find_local_wheels(job)}
    size = sum(wheel.stat().st_size for wheel in wheels)
    if size > MAX_ARCHIVE_SIZE:
        raise BadInputError(
            f"The workers need {human_size(size)} of local wheels, and the limit is "
            f"{human_size(MAX_ARCHIVE_SIZE)}.",
            "Serve them from an index that the workers can reach.",
        )
    # All jobs of a run have the same project.
    job = jobs[0]
    with tarfile.open(path, "w") as archive:
        if job.checks:
            write_project_archive(Path(job.project_folder), job.include, archive, "project")
        for wheel in sorted(wheels):
            archive.add(wheel.resolve(), f"wheels/{wheel.name}")


def unpack_fleet_archive(path: Path, job: BuildJob, destination: Path) -> BuildJob:
    """Unpack the archive on a worker, and return the job with paths to the unpacked files."""
    with tarfile.open(path) as archive:
        # Python before 3.11.4 has no extraction filters.
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(destination)

    index_url = job.indexes.index_url
    if not index_url or urls.local_path(index_url):
        index_url = None
    find_links = _without_local_paths(job.indexes.find_links)
    wheels_folder = destination / "wheels"
    if wheels_folder.exists():
        find_links += (wheels_folder.as_uri(),)
    indexes = structs.replace(
        job.indexes,
        index_url=index_url,
        extra_index_urls=_without_local_paths(job.indexes.extra_index_urls),
        find_links=find_links,
        wheel_urls=_without_local_paths(job.indexes.wheel_urls),
    )

    # The sender has already chosen the files. There is no git repository here, so a tracked file
    # that matches .gitignore would be left out unless it is included by name.
    project_folder = destination / "project"
    include = tuple(map(str, project_folder.rglob("*")))
    return structs.replace(
        job, project_folder=str(project_folder), indexes=indexes, include=include
    )


def _without_local_paths(locations: Iterable[str]) -> tuple[str, ...]:
    return tuple(url for url in locations if url and not urls.local_path(url))


def _find_local_wheels(job: BuildJob) -> list[Path]:
    """Return the paths of the job's locked packages that are local files, and must be sent.

    These come from a folder on the command line, such as ``--find-links ./wheels``, or from a
    requirement that names a file.
    """
    if job.lock is None:
        return []
    named = Sources(
        index_url=job.indexes.index_url,
        extra_index_urls=job.indexes.extra_index_urls,
        find_links=job.indexes.find_links,
        wheel_urls=job.indexes.wheel_urls,
    )
    paths = []
    for package in job.lock.files_by_context_path.values():
        path = local_folders.find_local_wheel(named, package.name, package.file, package.sha256)
        if path:
            paths.append(path)
    return paths
