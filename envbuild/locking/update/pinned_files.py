"""Find the files of an existing lock on the indexes, so that their dependencies can be read."""

from concurrent.futures import ThreadPoolExecutor

from envbuild.indexes import urls
from envbuild.indexes.python_index import IndexFile
from envbuild.locking.solvers.dependency_graph import DependencyGraph
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ChosenFile, wheel_at_url
from envbuild.model.lock import Lock, LockedFile
from envbuild.util.errors import BadInputError

_PARALLEL_DOWNLOADS = 12


def load_lock_graph(lock: Lock, resolver: DependencyResolver) -> DependencyGraph:
    """Find a lock's files on the indexes, and return their dependency graph.

    The URLs in the lock are never opened, because the lock may be untrusted.
    """
    wheel_urls = list(resolver.sources.wheel_urls)
    if lock.vendor_variant and resolver.sources.vendor_allowed:
        pins = [f"{wheel.name}==={wheel.version}" for wheel in lock.wheels if not wheel.url]
        vendor_wheels = resolver.find_vendor_wheels(pins, lock.stack.python, lock.vendor_variant)
        wheel_urls += [wheel.url for wheel in vendor_wheels.values()]

    def locate(entry: LockedFile) -> IndexFile:
        if entry.recipe:
            return file_without_url(entry)
        files = [wheel_at_url(url) for url in wheel_urls if urls.file_name(url) == entry.file]
        for file in files or resolver.index.list_files(entry.name):
            if file.name == entry.file and file.sha256 in (None, entry.sha256):
                # This fills the metadata cache in parallel. The solver reads one file at a time.
                resolver.catalog.read_metadata(file)
                return file
        return file_without_url(entry)

    names = [entry.name for entry in lock.distributions]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        files_by_name = dict(zip(names, pool.map(locate, lock.distributions), strict=True))
    return DependencyGraph(files_by_name, lock.stack.python, resolver.catalog)


def file_without_url(entry: LockedFile) -> IndexFile:
    """Make an ``IndexFile`` with an empty URL from a lock entry, without asking any index."""
    try:
        return ChosenFile(entry.version, entry.file, url="", sha256=None, size=None).as_index_file()
    except ValueError as error:
        raise BadInputError(f"The lock's entry for {entry.name} is not valid: {error}.") from error
