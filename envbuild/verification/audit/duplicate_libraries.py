"""Several copies of one of NVIDIA's libraries, in an environment with no lock to rule them out."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from envbuild.matrix.causes import Cause, Problem
from envbuild.matrix.versions import version
from envbuild.model.certificate import Check, failed, warning
from envbuild.verification.audit.device_code import listed
from envbuild.verification.framework_info import Description, Subject, described
from envbuild.verification.observations import Observations

_NAME = "CUDA packages"
_TOOLKIT_PACKAGE = re.compile(
    r"(nvidia-|lib)?(cublas|cudnn|cufft|cufile|curand|cusolver|cusparse|nccl|npp|nvjitlink"
    r"|nvjpeg|nvshmem|nvvm).*"
    # Anyone can name a package cuda-kernels, so NVIDIA's own are spelt out.
    r"|nvidia-cuda-.*|cudatoolkit(-dev)?"
    r"|cuda-(bindings|compat|core|cudart|cupti|driver|gdb|nsight|nv[a-z]+|sanitizer|toolkit)(-.*)?"
)


class Recorded(Struct, frozen=True):
    """A library that NVIDIA's wheels record."""

    path: str
    packages: tuple[str, ...]
    own: str | None
    """The one whose file is there, going by its size."""


def is_nvidias(package: str) -> bool:
    """Whether a package is a part of CUDA, which is judged library by library."""
    return bool(_TOOLKIT_PACKAGE.fullmatch(package))


def in_one_process(subject: Subject, said: Description) -> Iterator[Problem]:
    """What is wrong among the libraries that a framework has loaded."""
    by_name = defaultdict(list)
    for library in said.libraries:
        by_name[library.name].append(library)
    for name, loaded in by_name.items():
        if len({(_major(library.loaded[0]), library.version) for library in loaded}) > 1:
            paths = " and ".join(library.loaded[0] for library in loaded)
            yield Problem(
                Cause.LIBRARY_CONFLICT, f"{subject.name} loads two releases of lib{name}: {paths}"
            )
    for library in by_name["cudnn"]:
        if library.cuda and subject.cuda and int(library.cuda) != version(subject.cuda).major:
            yield Problem(
                Cause.LIBRARY_CONFLICT,
                f"{subject.name} is for CUDA {subject.cuda}, and loads a cuDNN for CUDA "
                f"{library.cuda}: {library.loaded[0]}",
            )


def check_installed(
    recorded: Sequence[Recorded], subjects: Sequence[Subject], seen: Observations
) -> Iterator[Check]:
    """Wheels that have overwritten or that double each other, and those that lose to the system."""
    used = {
        library.loaded[0]: subject
        for subject in subjects
        if (said := described(subject, seen))
        for library in said.libraries
    }
    doubts = []
    for file in (file for file in recorded if len(file.packages) > 1):
        name, subject = posixpath.basename(file.path), used.get(file.path)
        text = f"{' and '.join(file.packages)} both install {name}"
        made_for = re.search(r"-cu([0-9]+)$", file.own or "")
        if subject and subject.cuda and made_for and not subject.cuda.startswith(f"{made_for[1]}."):
            detail = f"{text}, so {subject.name} (CUDA {subject.cuda}) loads that of {file.own}"
            yield failed(_NAME, Cause.LIBRARY_CONFLICT, detail)
            return
        doubts.append(f"{' and '.join(file.packages)} overwrite each other's files")
    doubts += _doubles(recorded)
    wheels = {posixpath.basename(file.path): file for file in recorded if file.own}
    doubts += [
        f"{subject.name} loads {path}, and not the one of {wheel.own}"
        for path, subject in used.items()
        if (wheel := wheels.get(_soname(path))) and path not in {f.path for f in recorded}
    ]
    if doubts:
        yield warning(_NAME, listed(doubts, 3), Cause.LIBRARY_CONFLICT)


def _doubles(recorded: Sequence[Recorded]) -> list[str]:
    owners = defaultdict(set)
    for file in recorded:
        if file.own and len(file.packages) == 1:
            owners[posixpath.basename(file.path).partition(".")[0]].add(file.own)
    groups = (sorted(names) for names in owners.values() if len(names) > 1)
    return [f"{' and '.join(names)} are releases of the same library" for names in groups]


def _major(path: str) -> str:
    return path.rpartition(".so.")[2].partition(".")[0]


def _soname(path: str) -> str:
    return f"{posixpath.basename(path).partition('.so.')[0]}.so.{_major(path)}"
