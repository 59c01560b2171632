"""The lock of an environment that exists: the same versions, consistent or not."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec
from packaging.requirements import Requirement

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.requested_frameworks import owner
from envbuild.indexes.settings import Sources
from envbuild.locking import conda_packages
from envbuild.locking.create_lock import BASE_GLIBC, COMMON_GLIBC, check_hashes, variables_of
from envbuild.locking.from_env import installed_frameworks
from envbuild.locking.from_env import interpreter as env_python
from envbuild.locking.from_env.installed_frameworks import Present
from envbuild.locking.from_env.survey import Survey
from envbuild.locking.lock_cache import with_direct_wheels
from envbuild.locking.lock_entries import entry, is_library, layer_of
from envbuild.locking.solvers.resolvelib_solver import parsed
from envbuild.locking.solvers.solver import Solver
from envbuild.locking.update.relock import relock
from envbuild.locking.update.requested_changes import python_of
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.matrix.versions import in_series, series
from envbuild.model.lock import CondaPackage, Lock, Wheel, parse_lock
from envbuild.model.request import Request
from envbuild.model.stack import Part
from envbuild.model.target import Target
from envbuild.util.errors import BadInputError
from envbuild.util.progress import SILENT, Progress

_TOOLS = ("pip", "setuptools", "wheel", "distribute", "uv", "cuda-toolkit")


class Carried(NamedTuple):
    lock: Lock
    sources: Sources
    """With the wheels that the environment or the user took from a path or URL."""
    left: tuple[str, ...]
    """A sentence for each thing that is not as in the environment. None holds a path or a URL."""


def lock_environment(
    python: str,
    extra: Request,
    sources: Sources,
    progress: Progress = SILENT,
    *,
    matrix: Matrix = GLOBAL,
) -> Carried:
    """Lock what an interpreter or an environment's folder holds, with ``extra`` on top of it.

    None of its packages' code runs, and no target is judged.
    """
    if extra.as_of or extra.cuda_compat:
        flag = "--as-of" if extra.as_of else "--cuda-compat"
        raise BadInputError(f"{flag} chooses a stack, and --from-env takes one as it is.")
    if extra.devel or extra.build_env or extra.build_network:
        raise BadInputError("--devel, --build-env and --build-network do not go with --from-env.")
    interpreter = env_python.find(python)
    progress.step("Reading the environment")
    glibc = COMMON_GLIBC if extra.base else BASE_GLIBC
    survey = Survey(interpreter, _series(interpreter.series, extra), Solver(sources, glibc, None))
    survey.replace_frameworks(extra.cuda)
    survey.add_builders()
    same, remarks = _locked(survey, extra, glibc)
    named = (match.url for match in survey.matches.values() if match.url)
    sources = replace(sources, wheel_urls=(*sources.wheel_urls, *named))
    lock = relock(same, _changes(extra, same), Target(), sources, progress, include=extra.include)
    check_hashes(lock.distributions, extra)
    # A folder or a git URL has its name only once it has been read.
    asked = {item.name for item in parsed(extra.requirements)} | lock.recipes.keys()
    left = [
        *survey.general_remarks(),
        *(text for name, text in sorted(survey.remarks.items()) if name not in asked),
        *([] if extra.python else _python_remarks(interpreter.release, lock)),
        *remarks,
        *_departures(same, lock),
    ]
    return Carried(lock, with_direct_wheels(sources, extra), tuple(left))


def _series(own: str, extra: Request) -> str:
    known = GLOBAL.pythons
    if own in known:
        return own
    if extra.python and (given := [p for p in known if in_series(p, extra.python)]):
        return given[-1]
    raise BadInputError(
        f"The environment has Python {own}, which no image can have.",
        f"Name another with --python: {', '.join(known)}.",
    )


def _locked(survey: Survey, extra: Request, glibc: str) -> tuple[Lock, list[str]]:
    sources = survey.solver.sources
    toolkit, remarks = ((), []) if survey.has_wheels_cuda else survey.conda.toolkit(sources, glibc)
    versions = {name: found.version for name, found in survey.files.items()}
    versions |= {package.name: package.version for package in toolkit}
    frameworks = _frameworks(survey)
    stack, parts = installed_frameworks.stack_of(frameworks, versions, survey.python)
    python = _python(survey, parts, glibc)
    # pygpu, say, comes from conda in an image too.
    for name in {package.name for package in python} & survey.packages.keys() - versions.keys():
        survey.remarks.pop(name, None)
    files = _entries(survey, frameworks, parts)
    requested = _requested(survey, parts)
    bare = (
        []
        if installed_frameworks.runtimes_in(versions)
        else [p for p in parts if not p.brings_cuda]
    )
    lock = Lock(
        schema=1,
        platform="linux/amd64",
        stack=stack,
        requested=requested,
        conda=python,
        wheels=tuple(file for file in files if file.layer != "source"),
        sdists=tuple(file for file in files if file.layer == "source"),
        toolkit=toolkit,
        apt=extra.apt,
        base=extra.base,
        # Among several frameworks, the backend of a package such as Keras is the user's choice.
        variables=variables_of(parts, sorted(survey.files) if len(parts) == 1 else ()),
        cuda_from_base=bool(bare and extra.base),
        vendor_variant=survey.variant,
    )
    remarks += survey.conda_remarks(package.name for package in (*python, *toolkit))
    remarks += _framework_remarks(frameworks, [] if extra.base else bare)
    return parse_lock(msgspec.json.encode(lock), "What the environment holds"), remarks


def _frameworks(survey: Survey) -> list[Present]:
    replaced = {each.part.build.package for each in survey.stand_ins}
    theirs = {name: found for name, found in survey.files.items() if name in replaced}
    own = {name: found for name, found in survey.files.items() if name not in replaced}
    return [
        *installed_frameworks.present(theirs, ()),
        *installed_frameworks.present(own, survey.folders),
    ]


def _python(survey: Survey, parts: Sequence[Part], glibc: str) -> tuple[CondaPackage, ...]:
    """The same release where conda-forge has it."""
    candidate, release = Candidate((*parts,), (survey.python,)), survey.interpreter.release
    if series(release) == survey.python:
        with suppress(BadInputError):
            return conda_packages.python_packages(candidate, release, survey.solver.sources, glibc)
    return conda_packages.python_packages(candidate, survey.python, survey.solver.sources, glibc)


def _entries(survey: Survey, frameworks: Sequence[Present], parts: Sequence[Part]) -> list[Wheel]:
    """In the layers that ``make`` would choose, so that images share them."""
    own = [name for each in frameworks for name in (each.package, *each.framework.requires)]
    roots = parsed(["pip", "cuda-toolkit", *own, *_with_extras(parts)])
    shared = {item.name for item in roots} | survey.needed_by(roots)
    shared |= {name for name, found in survey.files.items() if is_library(name, found.file)}
    shared |= {name for each in survey.stand_ins for name in each.files if not owner(name)}

    def locked(name: str) -> Wheel:
        found, match = survey.files[name], survey.matches.get(name)
        url = match.url if match and match.found == found else None
        layer = layer_of(name, found, shared, survey.python)
        return entry(name, found, layer, url, survey.solver.index.web)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(locked, sorted(survey.files)))


def _requested(survey: Survey, parts: Sequence[Part]) -> tuple[str, ...]:
    """The packages that nothing else requires."""
    needed = survey.needed_by(parsed([*survey.files, *_with_extras(parts)]))
    own = survey.packages.keys() | {each.part.build.package for each in survey.stand_ins}
    tops = own & survey.files.keys() - needed - set(_TOOLS)
    return tuple(sorted(name for name in tops if not is_library(name, survey.files[name].file)))


def _with_extras(parts: Sequence[Part]) -> list[str]:
    return [f"{build.package}[{build.extra}]" for _, build in parts if build.extra]


def _framework_remarks(frameworks: Sequence[Present], bare: Sequence[Part]) -> Iterator[str]:
    for each in frameworks:
        if not each.builds:
            yield (
                f"envbuild does not know the build of {each.package} {each.release}, so it cannot "
                "tell which GPUs that fits."
            )
    for framework, build in bare:
        yield (
            f"The environment has no CUDA runtime for {framework.name} {build.version}, and the "
            "machine's own is left out; --cuda adds one."
        )


def _python_remarks(release: str, lock: Lock) -> Iterator[str]:
    if not in_series(python_of(lock), release):
        yield f"conda-forge has no Python {release}, so the image has {python_of(lock)}."


def _changes(extra: Request, lock: Lock) -> list[str]:
    had = {wheel.name for wheel in lock.distributions}
    had |= {item.name for item in parsed(extra.requirements)}
    limits = [text for text in extra.constraints if Requirement(text).name in had]
    pins = (("python", extra.python), ("cuda", extra.cuda), ("cudnn", extra.cudnn))
    return [*extra.requirements, *limits, *(f"{name}=={pin}" for name, pin in pins if pin)]


def _departures(same: Lock, lock: Lock) -> Iterator[str]:
    """What the user's own wishes did to the environment's packages."""
    had = {wheel.name: wheel.version for wheel in same.distributions}
    has = {wheel.name: wheel.version for wheel in lock.distributions}
    had["Python"], has["Python"] = python_of(same), python_of(lock)
    for name, before in had.items():
        if has.get(name) != before:
            now = f"{name} {has[name]} in place of {before}" if name in has else f"no {name}"
            yield f"For what was asked on top of the environment, the image has {now}."


carry = lock_environment  # ALIAS
