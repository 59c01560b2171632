"""Read the project file and the ``-r`` files, and merge them with a command's arguments."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.resolver import list_request_warnings
from envbuild.compatibility.smallest_change import RequestChange
from envbuild.indexes.page_cache import PageCache
from envbuild.indexes.settings import Sources
from envbuild.inputs.arguments import BuildArguments
from envbuild.inputs.lock_paths import choose_lock_path, find_nearest_lock, owns_locks
from envbuild.inputs.precedence import fold_project_files, merge_request
from envbuild.inputs.project_location import LocatedProject, locate_project, read_project_file
from envbuild.inputs.target_choice import choose_target, list_targets
from envbuild.matrix.tables import Matrix
from envbuild.model.platform import Platform, host_platform
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.projects.documents import prefix_errors
from envbuild.projects.files.file_selection import check_included_paths
from envbuild.projects.project_file import Project
from envbuild.projects.python_version_file import PYTHON_VERSION_FILE
from envbuild.projects.requirements_files import RequirementsFiles, read_requirements_files
from envbuild.projects.vendor_pages import apply_vendor_page_rules
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress

if TYPE_CHECKING:
    from envbuild.model.lock import Lock

_CUDA_INDEX = re.compile(r"/(?P<name>cu(?P<major>[0-9]{2})(?P<minor>[0-9]))/?$")


@dataclass(frozen=True)
class BuildInputs:
    """The request and target of a command, with the arguments and files that they came from."""

    request: Request
    target: Target
    """The platform, and the GPUs and driver if an argument or the project file names any."""
    warnings: tuple[str, ...]
    arguments: BuildArguments
    files: RequirementsFiles
    project: Project
    """The contents of the project file, or an empty project if no file was read."""
    has_project_file: bool
    recorded_arguments: BuildArguments
    """The arguments that ``envbuild.lock`` remembers, and that were applied as the project."""
    matrix: Matrix
    """The compatibility matrix for the target's platform."""
    page_cache: PageCache = field(default_factory=PageCache, compare=False)
    """Shared by the command's own lock, and those with which it searches for a remedy."""

    @cached_property
    def indexes(self) -> Sources:
        """This machine's index settings, plus the indexes that the arguments and files name."""
        given, files = self.arguments.indexes, self.files
        indexes = Sources.discover(
            index_url=given.index_url or files.index_url,
            extra_index_urls=[*given.extra_index_urls, *files.extra_index_urls],
            find_links=[*given.find_links, *files.find_links],
            no_index=files.no_index,
            trusted_hosts=files.trusted_hosts,
            torch_index=given.torch_index,
            mirrors_only=given.mirrors_only,
        )
        indexes = replace(indexes, page_cache=self.page_cache)
        if not files.indexes:
            return indexes
        # Imported here because it loads the HTTP client, which `resolve` otherwise does without.
        from envbuild.locking.index_pins import with_project_indexes

        return with_project_indexes(indexes, files.indexes, self.request, self.matrix)

    def read_lock_or_request(self) -> "Request | Lock":
        """Return the lock that ``--lock`` names, or else the request."""
        from envbuild.locking.repository.given_lock import read_given_lock

        if self.arguments.lock:
            return read_given_lock(self.arguments.lock, self.request.include, self.matrix)
        return self.request

    @property
    def lock_path(self) -> Path:
        """The path of the project's lock for the target's platform, which may not exist."""
        return choose_lock_path(self.project, self.target.image_platform)

    @property
    def owns_lock(self) -> bool:
        """False for a second project file, such as ``nightly.toml``, beside ``envbuild.toml``."""
        return owns_locks(self.project)

    def describe_lock(self) -> list[str]:
        """Return a warning that names the stack of the project's lock, for ``resolve``."""
        if self.arguments.no_project:
            return []
        path = find_nearest_lock(self.project.path.parent, self.target.image_platform)
        if path is None:
            return []
        from envbuild.model.lock import read_lock

        return [f"`make` starts from {path}, which has {read_lock(path).stack}."]

    def without_own_warnings(self, notes: Iterable[str]) -> list[str]:
        """Return the notes of a lock that do not repeat one of ``self.warnings``."""
        # A pyproject.toml is read again for `-e .`, and then its notes lack the file's name.
        told = {warning.partition(": ")[2] for warning in self.warnings}
        return [note for note in notes if note not in told]

    def request_with(self, change: RequestChange) -> Request:
        """Return the request that the command would make if the flags in ``change`` were added."""
        typed = self.arguments.request
        added = Request.parse(
            python=change.python, cuda=change.cuda, cudnn=change.cudnn, as_of=change.as_of
        )
        typed = structs.replace(
            typed,
            python=added.python or typed.python,
            cuda=added.cuda or typed.cuda,
            cudnn=added.cudnn or typed.cudnn,
            as_of=added.as_of or typed.as_of,
            overrides=RequestChange(typed.overrides).followed_by(change, self.matrix).overrides,
        )
        vendor_allowed = self.arguments.indexes.vendor_allowed
        request, _ = merge_request(
            self.project.request, self.files, typed, self.matrix, vendor_allowed=vendor_allowed
        )
        return request


def read_build_inputs(
    arguments: BuildArguments,
    matrix: Matrix,
    progress: Progress,
    *,
    include_folders: bool = False,
    check_includes: bool = True,
    target: Target | None = None,
    find_native_platform: Callable[[], Platform] = host_platform,
) -> BuildInputs:
    """Read the project file and the ``-r`` files, and apply the arguments on top of them.

    ``repro`` sets ``include_folders``. ``--include`` then names files to pack into the bundle, so
    it may also name folders, and may be combined with ``--lock``. ``certify --dry-run``
    clears ``check_includes``, since the files in the project's ``include`` need not exist yet.

    ``target`` replaces the one that the arguments and the project name. If they leave the platform
    open, ``find_native_platform`` says which one is built without emulation.
    """
    _check_arguments(arguments, include_folders=include_folders)
    project_file = read_project_file(arguments, matrix, progress)
    target = target or choose_target(
        arguments, project_file or Project(), matrix, progress, find_native_platform
    )
    matrix = matrix.for_platform(target.platform)
    located = locate_project(arguments, project_file, matrix, progress)
    project = located.project
    if located.only_lock:
        arguments = replace(arguments, lock=located.only_lock)
    if arguments.from_env is not None:
        _check_project_allows_from_env(project)
    if check_includes:
        with prefix_errors(f"{project.path}: include"):
            check_included_paths(project.request.include)

    project, files = _read_dependency_files(located, arguments, matrix, progress)
    if arguments.lock:
        # The lock replaces the project's packages. Its targets, checks and indexes still apply.
        project = replace(project, request=Request(include=project.request.include))
        files = _keep_only_indexes(files)
    given = arguments.indexes
    # Collected first, because the next step can remove PyTorch's indexes from the files.
    index_urls = [given.index_url or files.index_url or ""]
    index_urls += [*given.extra_index_urls, *files.extra_index_urls]
    files, page_warnings = apply_vendor_page_rules(files, given.is_mirrors_only, matrix)

    request, version_warnings = merge_request(
        project.request, files, arguments.request, matrix, vendor_allowed=given.vendor_allowed
    )

    warnings = [
        *files.notes,
        *page_warnings,
        *version_warnings,
        *list_request_warnings(request, matrix),
    ]
    warnings += _warn_about_cuda_indexes(index_urls, request)
    is_empty = request == Request(include=request.include)
    if is_empty and not arguments.lock and arguments.from_env is None:
        warnings.append("The files name no package, so the image holds only Python.")

    # The copy of the folder that the project's checks run on also gets the --include files.
    project = replace(project, request=structs.replace(project.request, include=request.include))
    return BuildInputs(
        request=request,
        target=target,
        warnings=tuple(warnings),
        arguments=arguments,
        files=files,
        project=project,
        has_project_file=located.has_project_file,
        recorded_arguments=located.recorded_arguments,
        matrix=matrix,
    )


def read_inputs_by_platform(
    arguments: BuildArguments,
    matrix: Matrix,
    progress: Progress,
    find_native_platform: Callable[[], Platform],
) -> list[BuildInputs]:
    """Read the project once for each platform that it or the arguments have a target on."""
    project = read_project_file(arguments, matrix, SILENT) or Project()
    first, *others = list_targets(arguments, project, matrix, find_native_platform)
    return [
        read_build_inputs(arguments, matrix, progress, target=first),
        *(read_build_inputs(arguments, matrix, SILENT, target=target) for target in others),
    ]


def _read_dependency_files(
    located: LocatedProject, arguments: BuildArguments, matrix: Matrix, progress: Progress
) -> tuple[Project, RequirementsFiles]:
    """Read the project's own dependency files and the ``-r`` files, and add them to the project."""
    project = located.project
    folder = project.path.parent
    own_paths = list(project.files)
    has_files = located.has_project_file or located.found or own_paths or arguments.files
    # A build matrix with its own Python versions must be free to use them all.
    wants_version = has_files and "python" not in project.build_matrix
    if wants_version and arguments.from_env is None and (folder / PYTHON_VERSION_FILE).is_file():
        own_paths.append(folder / PYTHON_VERSION_FILE)

    overrides = [*project.request.overrides, *arguments.request.overrides]
    read_files = partial(
        read_requirements_files,
        overridden={Requirement(text).name for text in overrides},
        upgrade=arguments.upgrade,
        upgrade_packages=arguments.upgrade_packages,
        requirements=[*project.request.requirements, *arguments.request.requirements],
        matrix=matrix,
    )
    own_files = read_files(own_paths, folder=folder)
    if located.found:
        for note in located.found.describe(file.path for file in own_files.files_read):
            progress.note(note)
    return fold_project_files(project, own_files, read_files(arguments.files))


def _keep_only_indexes(files: RequirementsFiles) -> RequirementsFiles:
    return RequirementsFiles(
        index_url=files.index_url,
        extra_index_urls=files.extra_index_urls,
        find_links=files.find_links,
        trusted_hosts=files.trusted_hosts,
        no_index=files.no_index,
    )


def _check_arguments(arguments: BuildArguments, *, include_folders: bool) -> None:
    """Raise an error for arguments that contradict each other, or that name a missing file."""
    changes_the_lock = (
        arguments.describes_contents
        or arguments.upgrade
        or arguments.request.cuda_compat
        or arguments.from_env
        or (arguments.include and not include_folders)
    )
    if arguments.lock and changes_the_lock:
        raise BadInputError(
            "--lock builds exactly what the lock names, so nothing can be added or upgraded.",
            "Leave out either --lock, or the requirements, versions and --upgrade.",
        )
    if arguments.locked and (arguments.upgrade or arguments.from_env is not None):
        other = "--upgrade" if arguments.upgrade else "--from-env"
        raise BadInputError(f"--locked and {other} contradict each other.", "Leave one out.")
    if arguments.request.overrides and arguments.from_env is not None:
        raise BadInputError(
            "--from-env keeps an environment's versions, so there is no pin to override.",
            "Name the requirement without --override, and it replaces the installed version.",
        )
    check_included_paths(arguments.include, allow_folders=include_folders)
    arguments.indexes.refuse_other_hardware()
    if arguments.project and arguments.no_project:
        raise BadInputError("--project and --no-project contradict each other.", "Leave one out.")


def _check_project_allows_from_env(project: Project) -> None:
    """Raise an error if the project file has a setting that ``--from-env`` cannot apply."""
    request = project.request
    settings = {
        "override": request.overrides,
        "as-of": request.as_of,
        "devel": request.devel,
        "build-env": request.build_env,
        "build-network": request.build_network,
    }
    for key, value in settings.items():
        if value:
            raise BadInputError(
                f"{project.path} sets {key}, which does not go with --from-env.",
                "Add --no-project to take the environment as it is.",
            )


def _warn_about_cuda_indexes(index_urls: list[str], request: Request) -> list[str]:
    """Return a warning for each index URL like ``.../whl/cu118``, unless CUDA is pinned.

    With pip, such an index selects the CUDA version. envbuild does not choose CUDA from an index,
    so the warning tells the user to add ``--cuda``.
    """
    if request.cuda or any("+cu" in text for text in request.requirements):
        return []
    warnings = []
    for url in index_urls:
        match = _CUDA_INDEX.search(url)
        if match:
            warnings.append(
                f"An index that ends in {match['name']} does not choose the CUDA version. "
                f"To get that build, add --cuda {match['major']}.{match['minor']}"
            )
    return warnings
