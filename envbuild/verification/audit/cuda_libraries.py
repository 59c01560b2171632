"""The check ``CUDA libraries``, for every way in which an image gets them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from packaging.specifiers import SpecifierSet

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.versions import floors, series, version
from envbuild.model.certificate import Check, failed, passed, skipped, warning
from envbuild.model.lock import Lock
from envbuild.verification.audit import duplicate_libraries as copies
from envbuild.verification.audit.device_code import listed
from envbuild.verification.framework_info import Description, Library, Subject, agree, described
from envbuild.verification.inspected_stack import Environment
from envbuild.verification.observations import Observations, cause_in

_NAME = "CUDA libraries"
_SHOWN = ("cudart", "cublas", "cudnn")


def base_sonames(lock: Lock, subjects: Sequence[Subject]) -> list[str]:
    """The libraries that the user's base must bring."""
    cuda, cudnn = lock.stack.cuda, lock.stack.cudnn
    if not lock.cuda_from_base or cuda is None or all("cuda" in s.bundled for s in subjects):
        return []
    major = version(cuda).major
    if version(cuda) <= version("10.0"):
        names = [f"lib{name}.so.{cuda}" for name in ("cudart", "cublas", "cufft", "curand")]
    else:
        runtime = {10: cuda, 11: "11.0"}.get(major, major)
        names = [f"libcudart.so.{runtime}", f"libcublas.so.{major}"]
    if cudnn and not all("cudnn" in subject.bundled for subject in subjects):
        names.append(f"libcudnn.so.{version(cudnn).major}")
    return names


def check_libraries(env: Environment, seen: Observations) -> Check:
    sayings = [(s, said) for s in env.subjects if (said := described(s, seen))]
    if len(sayings) < len(env.subjects):
        return skipped(_NAME, "the framework does not import")
    if any(found.cpu_only for _, found in sayings):
        return skipped(_NAME, "the framework was built without CUDA")
    for subject, found in sayings:
        if env.lock:
            problems = _against_lock(env.lock, env.versions, subject, found)
        else:
            problems = copies.in_one_process(subject, found)
        for problem in chain(problems, _on_a_gpu(subject, found)):
            return failed(_NAME, problem.cause, problem.message)
    if mute := [subject.name for subject, found in sayings if not (found.libraries or found.cuda)]:
        return skipped(_NAME, f"it is not known which ones {mute[0]} loads")
    if doubts := [text for pair in sayings for text in _doubts(*pair)]:
        return warning(_NAME, listed(doubts, 3), Cause.LIBRARY_MISSING)
    return passed(_NAME, "; ".join(_summary(sayings, env.lock is not None)))


def _on_a_gpu(subject: Subject, found: Description) -> Iterator[Problem]:
    """What would go wrong only once there is a GPU."""
    start = f"on a GPU {subject.name} would not find its libraries"
    for complaint in found.unmet:
        yield Problem(cause_in(complaint) or Cause.LIBRARY_MISSING, f"{start}: {complaint}")
    for fault in found.faults:
        yield Problem(cause_in(fault) or Cause.UNKNOWN, fault)
    needed, loaded = _oldest_cudnn(subject, found), found.cudnn_in_use
    if needed and loaded and version(series(loaded)) < version(series(needed)):
        said = f"{subject.name} loads cuDNN {loaded}, and was built with {needed}"
        yield Problem(Cause.CUDNN_MISMATCH, said)
    for part in (part for part in found.cudnn_parts if not part.optional):
        if part.path is None:
            yield Problem(Cause.LIBRARY_MISSING, f"{start}: cuDNN lacks {part.soname}")
        elif part.stray:
            yield Problem(Cause.CUDNN_MISMATCH, f"cuDNN would open another one's {part.path}")
        elif part.unmet:
            yield Problem(Cause.LIBRARY_MISSING, f"{start}: {part.soname}: {part.unmet[0]}")


def _oldest_cudnn(subject: Subject, found: Description) -> str | None:
    """The release that the framework was built with, by its own word or else by the matrix."""
    build = subject.build
    if found.built_with_cudnn or not build or "cudnn" in build.bundled:
        return found.built_with_cudnn
    bounds = floors(SpecifierSet(build.cudnn_range or ""))
    return str(max(bounds)) if bounds else None


def _doubts(subject: Subject, found: Description) -> Iterator[str]:
    for complaint in found.lacking:
        yield f"some of {subject.name}'s functions would fail: {complaint}"
    for part in found.cudnn_parts:
        if part.optional and (part.path is None or part.unmet or part.stray):
            yield f"cuDNN's recurrent layers would fail for want of its own {part.soname}"
    if found.advice:
        yield found.advice


def _against_lock(
    lock: Lock, locked: Mapping[str, str], subject: Subject, found: Description
) -> Iterator[Problem]:
    for library in found.libraries:
        if library.error:
            yield Problem(cause_in(library.error) or Cause.LIBRARY_MISSING, library.error)
        elif fault := _fault(library, locked):
            yield Problem(_clash(library.name), fault)
    # The stack's own claims are checked too. The CUDA inside a wheel is checked at its import.
    cuda = None if "cuda" in subject.bundled else lock.stack.cuda
    cudnn = None if "cudnn" in subject.bundled else lock.stack.cudnn
    for name, wanted in (("cudart", cuda), ("nvrtc", cuda), ("cudnn", cudnn)):
        copies = [library for library in found.libraries if library.name == name]
        if wanted and not copies and name != "nvrtc":
            yield Problem(Cause.LIBRARY_MISSING, f"lib{name} is absent")
        # Another major release has another file name, and so may stand beside the one claimed.
        if wanted and copies and not any(_may_be(library, wanted) for library in copies):
            told = copies[0].version or "of another release"
            yield Problem(_clash(name), f"lib{name} is {told}, and the lock has {wanted}")
    own = subject.build.cudnn if subject.build and "cudnn" in subject.bundled else None
    if (wanted := own or lock.stack.cudnn) and found.cudnn and not agree(found.cudnn, wanted):
        said = f"{subject.name} uses cuDNN {found.cudnn}, and the lock has {wanted}"
        yield Problem(Cause.CUDNN_MISMATCH, said)


def _may_be(library: Library, wanted: str) -> bool:
    if library.version:
        return agree(library.version, wanted)
    return any(f".so.{version(wanted).major}." in f"{path}." for path in library.loaded)


def _fault(library: Library, locked: Mapping[str, str]) -> str | None:
    said = f"lib{library.name}"
    others = ", ".join(path for path in library.loaded if path != library.own)
    if library.own is None:
        return f"{said} was loaded twice: from {others}" if len(library.loaded) > 1 else None
    if library.own not in library.loaded:
        return f"{said} was loaded from {others or 'elsewhere'}, not from {library.package}"
    if others:
        return f"{said} was loaded twice: from {library.package}, and from {others}"
    wanted = locked.get(library.package, "none")
    if library.version and not library.bundled and not agree(library.version, wanted):
        return f"{said} is {library.version}, and the lock has {wanted}"
    return None


def _clash(library: str) -> Cause:
    return Cause.CUDNN_MISMATCH if library == "cudnn" else Cause.LIBRARY_CONFLICT


def _summary(sayings: Sequence[tuple[Subject, Description]], has_lock: bool) -> Iterator[str]:
    libraries = list(dict.fromkeys(lib for _, found in sayings for lib in found.libraries))
    main = (lib for name in _SHOWN for lib in libraries if lib.name == name and lib.version)
    shown = ", ".join(f"{library.name} {library.version}" for library in main)
    if libraries:
        agreed = ", with the lock's versions" if has_lock else ""
        yield f"{len(libraries)} load" + (f"{agreed} ({shown})" if shown else "")
    told = {library.name for library in libraries if library.version}
    if silent := sorted({library.name for library in libraries} - told):
        yield f"{', '.join(silent)} gave no version"
    for subject, found in sayings:
        inside = {"cuda": ("CUDA", found.cuda), "cudnn": ("cuDNN", found.cudnn)}
        for label, number in (inside[key] for key in subject.bundled):
            if number:
                yield f"{subject.name} reports its own {label} {number}"
            else:
                yield f"{subject.name}'s own {label} gave no version"
        if found.plugins or found.sonames:
            yield f"{subject.name} finds what it loads on a GPU"
