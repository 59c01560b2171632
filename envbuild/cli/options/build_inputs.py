"""Putting flags, requirements files and the project file together."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.cli.options.precedence import without_replaced
from envbuild.cli.output.progress_line import Lines
from envbuild.compatibility.resolver import Fitting, caveats
from envbuild.compatibility.smallest_change import Change
from envbuild.indexes.settings import Sources, mirrors_only_from_environment
from envbuild.indexes.urls import without_credentials
from envbuild.matrix.versions import in_series
from envbuild.model.request import Request
from envbuild.model.target import Machine, Target
from envbuild.projects.files.file_selection import check_included
from envbuild.projects.project_file import DEFAULT_NAME, Project, at_key, read_project
from envbuild.projects.pyproject.named_indexes import check_hardware
from envbuild.projects.requirements_files import Requirements
from envbuild.projects.vendor_pages import with_reachable_pages
from envbuild.util.errors import BadInputError

if TYPE_CHECKING:
    from envbuild.model.lock import Lock

_DESCRIBING = (
    "requirements",
    "files",
    "editable",
    "override",
    "devel",
    "build_env",
    "build_network",
    "python",
    "cuda",
    "cudnn",
    "apt",
    "base",
    "as_of",
)


@dataclass(frozen=True)
class Wish:
    """All that one command line asks for."""

    request: Request
    target: Target
    notes: tuple[str, ...]
    project: Project
    flags: Mapping[str, Any]
    files: Requirements
    has_project_file: bool = False

    def wanted(self) -> "Request | Lock":
        from envbuild.model.lock import read_lock

        return read_lock(Path(path)) if (path := self.flags.get("lock")) else self.request

    def flags_with(self, change: Change) -> dict[str, Any]:
        pins = {name: value for name, value in structs.asdict(change).items() if value}
        overrides = Change(tuple(map(str, self.flags["override"] or ()))).then(change).overrides
        return {**self.flags, **pins, "override": overrides}

    def changed(self, change: Change) -> Request:
        """The request of the same command line with these flags added."""
        flags = self.flags_with(change)
        return _with_files_cuda(_request(flags, self.project, self.files), self.files, flags)[0]

    def source_flags(self) -> str:
        """Repeat, for a suggested command, the flags that name files and package sources."""
        words = []
        for name in ("index_url", "extra_index_url", "find_links", "torch_index"):
            given = self.flags[name] or ()
            for place in [given] if isinstance(given, str) else given:
                words += ["--" + name.replace("_", "-"), without_credentials(place)]
        words += ["--mirrors-only"] if self.flags["mirrors_only"] else []
        for path in self.flags["include"] or ():
            words += ["--include", str(path)] if os.path.isfile(path) else []
        if self.flags["project"]:
            words += ["--project", str(self.flags["project"])]
        if self.flags["no_project"]:
            words.append("--no-project")
        return f" {shlex.join(words)}" if words else ""

    def sources(self) -> Sources:
        flags, files = self.flags, self.files
        sources = Sources.discover(
            index_url=flags["index_url"] or files.index_url,
            extra_index_urls=[*(flags["extra_index_url"] or ()), *files.extra_index_urls],
            find_links=[*(flags["find_links"] or ()), *files.find_links],
            no_index=files.no_index,
            trusted_hosts=files.trusted_hosts,
            torch_index=flags["torch_index"],
            mirrors_only=flags["mirrors_only"],
        )
        if not files.indexes:
            return sources
        # Imported late: it loads the HTTP client, which `resolve` otherwise does without.
        from envbuild.locking.index_pins import with_project_indexes

        return with_project_indexes(sources, files.indexes, self.request)


def gather(flags: Mapping[str, Any], *, include_folders: bool = False) -> Wish:
    """Read a command's parameters, and put them on top of the project file.

    They add to its lists, and replace its single values, its targets, and its requirement for the
    same package. With ``include_folders``, ``--include`` also takes a folder.
    """
    _check_flags(flags, include_folders=include_folders)
    project_file = _project(flags)
    project = project_file or Project()
    if flags.get("lock"):
        # The lock stands for the packages. The targets and the checks still apply.
        project = replace(project, request=Request(include=project.request.include))
    if flags.get("from_env") is not None:
        _check_fits_environment(project)
    with at_key(f"{project.path}: include"):
        check_included(project.request.include)
    overrides = Request.parse(overrides=[*project.request.overrides, *(flags["override"] or ())])
    files = Requirements(overridden={Requirement(text).name for text in overrides.overrides})
    for path in flags["files"] or ():
        files.read(Path(path))
    indexes = [flags["index_url"] or files.index_url or ""]
    indexes += [*(flags["extra_index_url"] or ()), *files.extra_index_urls]
    mirrors_only = flags["mirrors_only"] or mirrors_only_from_environment()
    files, pages = with_reachable_pages(files, mirrors_only)
    request, unheld = _with_files_cuda(_request(flags, project, files), files, flags)
    target = given_target(
        flags["gpu"], flags["driver"], flags["host"], flags["platform"], project.machines
    )
    notes = (*files.ignored, *pages, *unheld, *caveats(request), *_variant_notes(indexes, request))
    is_empty = request == Request(include=request.include)
    if is_empty and not flags.get("lock") and flags.get("from_env") is None:
        notes += ("The files name no package, so the image holds only Python.",)
    # The checks' copy of the folder also gets the files that --include names.
    project = replace(project, request=structs.replace(project.request, include=request.include))
    return Wish(request, target, notes, project, flags, files, project_file is not None)


def _request(flags: Mapping[str, Any], project: Project, files: Requirements) -> Request:
    editable = [f"-e {place}" for place in flags["editable"] or ()]
    arguments = [*(flags["requirements"] or ()), *editable]
    filed = without_replaced(project.request, arguments, files)

    def single(name: str) -> Any:
        return getattr(filed, name) if flags[name] is None else flags[name]

    return Request.parse(
        [*filed.requirements, *arguments, *files.requirements],
        constraints=files.constraints,
        hashes=files.hashes,
        python=single("python"),
        cuda=single("cuda"),
        cudnn=single("cudnn"),
        apt=[*filed.apt, *files.apt, *(flags["apt"] or ())],
        base=single("base"),
        as_of=single("as_of"),
        cuda_compat=flags["cuda_compat"],
        overrides=[*files.overrides, *filed.overrides, *(flags["override"] or ())],
        requires_python=None if single("python") else ",".join(filter(None, files.requires_python)),
        devel=flags["devel"] or filed.devel,
        build_env=[*map("=".join, filed.build_env), *(flags["build_env"] or ())],
        build_network=[*filed.build_network, *(flags["build_network"] or ())],
        include=[*filed.include, *(flags["include"] or ())],
    )


def _with_files_cuda(
    request: Request, files: Requirements, flags: Mapping[str, Any]
) -> tuple[Request, list[str]]:
    """A conda file's CUDA and cuDNN hold where a wheel was built for them, as often none was."""
    vendor = bool(flags["torch_index"]) or not (
        flags["mirrors_only"] or mirrors_only_from_environment()
    )
    notes = []
    for name, label in (("cuda", "CUDA"), ("cudnn", "cuDNN")):
        stated, so_far = getattr(files, name), getattr(request, name)
        # A flag replaces what -r says, and that replaces what the project file says.
        if stated and flags[name] is None and not (so_far and in_series(so_far, stated)):
            pinned = structs.replace(request, **{name: stated})
            best = Fitting(pinned, vendor=vendor).best(())
            if best and best.parts:
                request = pinned
            else:
                notes.append(
                    f"The files ask for {label} {stated}, and name no framework that can be had "
                    "with it, so it does not hold."
                )
    return request, notes


def without_project_flag() -> str:
    """Return the flag that keeps this folder's project file out of a suggested command."""
    return " --no-project" if os.path.lexists(DEFAULT_NAME) else ""


def given_target(
    gpus: Sequence[str] | None,
    driver: str | None,
    host: Path | None,
    platform: str | None,
    otherwise: Sequence[Machine] = (),
) -> Target:
    """``--gpu`` and ``--driver`` each override that part of a pasted host or a project file."""
    target = Target.parse(gpus or (), driver, platform)
    described = otherwise
    if host:
        from envbuild.nvidia.host.pasted_output import read_machines

        described = read_machines(Path(host))
    if gpus and host and not driver:
        return Target.parse(gpus, described[0].driver, platform)
    if gpus or not described:
        return target
    given = target.machines[0].driver if target.machines else None
    return Target.of((structs.replace(m, driver=given or m.driver) for m in described), "given")


def _variant_notes(indexes: list[str], request: Request) -> list[str]:
    """With pip, an index like ``.../whl/cu118`` picks the CUDA. Here the target does."""
    if request.cuda or any("+cu" in text for text in request.requirements):
        return []
    return [
        f"An index that ends in {found[1]} does not choose the CUDA version. "
        f"To get that build, add --cuda {found[2]}.{found[3]}"
        for url in indexes
        if (found := re.search(r"/(cu([0-9]{2})([0-9]))/?$", url))
    ]


def _project(flags: Mapping[str, Any]) -> Project | None:
    """Read the project file, if there is one and it is not to be ignored."""
    if flags["project"] and flags["no_project"]:
        raise BadInputError("--project and --no-project contradict each other.", "Leave one out.")
    if flags["project"]:
        return read_project(Path(flags["project"]))
    if os.path.lexists(DEFAULT_NAME) and not flags["no_project"]:
        if any(
            flags.get(name) for name in ("requirements", "files", "editable", "lock", "from_env")
        ):
            Lines().note(f"Also reading {DEFAULT_NAME}; --no-project ignores it.")
        return read_project(Path(DEFAULT_NAME))
    if any(flags.get(name) for name in (*_DESCRIBING, "lock")) or flags.get("from_env") is not None:
        return None
    why = (
        f"--no-project ignores {DEFAULT_NAME}"
        if flags["no_project"]
        else f"there is no {DEFAULT_NAME} here"
    )
    raise BadInputError(
        f"Nothing was asked for, and {why}.", "Name what you need, like `envbuild make torch`."
    )


def _check_flags(flags: Mapping[str, Any], *, include_folders: bool) -> None:
    """Refuse flags that contradict each other, and files to include that do not exist."""
    adding = [*_DESCRIBING, "upgrade", "cuda_compat", "from_env"]
    if not include_folders:
        adding.append("include")
    if flags.get("lock") and any(flags.get(name) for name in adding):
        raise BadInputError(
            "--lock builds exactly what the lock names, so nothing can be added or upgraded.",
            "Leave out either --lock, or the requirements, versions and --upgrade.",
        )
    if flags["override"] and flags.get("from_env") is not None:
        raise BadInputError(
            "--from-env keeps an environment's versions, so there is no pin to override.",
            "Name the requirement without --override, and it replaces the installed version.",
        )
    check_included(flags["include"] or (), allow_folders=include_folders)
    check_index_flags(flags)


def check_index_flags(flags: Mapping[str, Any]) -> None:
    """Refuse an index of builds for other hardware, from which pip would have taken torch."""
    check_hardware(filter(None, [flags["index_url"], flags["torch_index"]]))
    check_hardware([*(flags["extra_index_url"] or ()), *(flags["find_links"] or ())])


def _check_fits_environment(project: Project) -> None:
    """Refuse a project file whose settings cannot go on top of ``--from-env``."""
    filed = project.request
    settings = {
        "override": filed.overrides,
        "as-of": filed.as_of,
        "devel": filed.devel,
        "build-env": filed.build_env,
        "build-network": filed.build_network,
    }
    for key, value in settings.items():
        if value:
            raise BadInputError(
                f"{project.path} sets {key}, which does not go with --from-env.",
                "Add --no-project to take the environment as it is.",
            )
