"""Recognise the GPU frameworks among an environment's packages, and derive its stack."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from packaging.version import Version

from envbuild.locking.from_env.interpreter import ImportFolder
from envbuild.locking.solvers.interface import ChosenFiles
from envbuild.matrix.schema import Build, Framework
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, version_series
from envbuild.model.stack import Stack, StackPart, list_cuda_series


class InstalledFramework(NamedTuple):
    """The GPU build of a framework that the image will have."""

    framework: Framework
    package: str
    release: str
    builds: list[Build]
    """The builds in the compatibility matrix that match the installed package.

    The list is empty if the matrix does not know the release.
    """


def find_installed_frameworks(
    files: ChosenFiles, folders: Sequence[ImportFolder], matrix: Matrix
) -> list[InstalledFramework]:
    """Return the GPU builds of frameworks among the files. CPU builds are not returned.

    ``folders`` is the import path of the environment in which the files are installed. Pass an
    empty sequence for files that are not installed.
    """
    installed = []
    for framework in matrix.frameworks.values():
        # The longer name comes first: next to tensorflow-gpu, tensorflow may be a CPU build.
        for package in sorted(framework.packages & files.keys(), key=len, reverse=True):
            gpu_build = _identify_build(framework, package, Version(files[package].version))
            if gpu_build and _has_gpu_kernels(gpu_build, folders):
                installed.append(gpu_build)
                break
    return installed


def _identify_build(
    framework: Framework, package: str, version: Version
) -> InstalledFramework | None:
    """Match a package to the matrix's builds. Return None if it is not a GPU build."""
    public_version = Version(version.public)
    same_release = [b for b in framework.builds if parse_version(b.version) == public_version]
    if not same_release and not version.local:
        # The matrix does not know this release, so it is assumed to be a GPU build.
        return InstalledFramework(framework, package, str(version), [])

    builds = [build for build in same_release if build.package == package]
    if not builds and package in framework.aliases:
        # Some releases were published under two names, and the matrix has only one of them.
        builds = same_release
    if version.local:
        builds = [build for build in builds if build.variant == version.local]
    else:
        builds = [build for build in builds if build.index == "default"]
    return InstalledFramework(framework, package, builds[0].version, builds) if builds else None


def _has_gpu_kernels(installed: InstalledFramework, folders: Sequence[ImportFolder]) -> bool:
    """Return whether an installed framework has its GPU code.

    A framework such as JAX gets that code from an extra, as in ``jax[cuda12]``, so its files are
    looked for in ``folders``. For other frameworks, or with no ``folders``, return True.
    """
    framework = installed.framework
    needs_extra = any(build.extra for build in installed.builds or framework.builds)
    if not folders or not needs_extra:
        return True
    patterns = set(framework.essential)
    for build in installed.builds:
        patterns.update(build.essential)
    return any(any(folder.path.glob(pattern)) for folder in folders for pattern in patterns)


def derive_stack(
    frameworks: Sequence[InstalledFramework],
    versions: Mapping[str, str],
    python: str,
    matrix: Matrix,
) -> tuple[Stack, list[StackPart]]:
    """Return the stack that the installed frameworks form, and the build of each framework.

    The list of builds omits a framework if the compatibility matrix does not know its release.
    ``versions`` has the version of each Python package and of each conda CUDA package, by name.
    """
    cuda = _choose_cuda(frameworks, versions, matrix)
    if cuda is None:
        return Stack({}, python, None, None), []

    parts = []
    releases = {}
    for installed in frameworks:
        options = [StackPart(installed.framework, build) for build in installed.builds]
        if options:
            fitting = [part for part in options if cuda in list_cuda_series(part, matrix)]
            parts.append((fitting or options)[0])
            releases[installed.framework.name] = installed.release
        else:
            # A stack's versions have only numbers, so a suffix such as rc1 is dropped.
            numbers = parse_version(installed.release).release
            releases[installed.framework.name] = ".".join(map(str, numbers))
    return Stack(releases, python, cuda, _find_cudnn(parts, versions, cuda)), parts


def _choose_cuda(
    frameworks: Sequence[InstalledFramework], versions: Mapping[str, str], matrix: Matrix
) -> str | None:
    """Return the CUDA series that the frameworks run on, or None if it is unknown.

    Prefer the CUDA that comes with a framework, then an installed CUDA runtime, and then the CUDA
    that the compatibility matrix lists for the first framework.
    """
    if not frameworks:
        return None
    parts = [StackPart(each.framework, build) for each in frameworks for build in each.builds]
    for part in parts:
        if part.brings_cuda:
            return part.build.cuda[0]
    runtimes = find_cuda_runtimes(versions, matrix)
    for cuda in runtimes:
        if any(cuda in list_cuda_series(part, matrix) for part in parts):
            return cuda
    if runtimes:
        return runtimes[0]
    return parts[0].build.cuda[0] if parts else None


def _find_cudnn(parts: Sequence[StackPart], versions: Mapping[str, str], cuda: str) -> str | None:
    """Return the version of the cuDNN in a framework's wheel, in NVIDIA's wheel, or from conda."""
    bundled = next((build.cudnn for _, build in parts if "cudnn" in build.bundled), None)
    wheel_name = f"nvidia-cudnn-cu{parse_version(cuda).major}"
    cudnn = bundled or versions.get(wheel_name) or versions.get("cudnn")
    if not cudnn:
        return None
    return ".".join(map(str, parse_version(cudnn).release[:3]))


def find_cuda_runtimes(versions: Mapping[str, str], matrix: Matrix) -> list[str]:
    """Return the CUDA series, such as ``11.8``, of each CUDA runtime package in ``versions``.

    ``versions`` maps package names to versions. conda's ``cudatoolkit`` is listed before NVIDIA's
    ``nvidia-cuda-runtime`` wheels.
    """
    runtime_wheels = sorted(name for name in versions if name.startswith("nvidia-cuda-runtime"))
    names = [name for name in ("cudatoolkit", *runtime_wheels) if name in versions]
    installed_series = [version_series(versions[name]) for name in names]
    return [cuda for cuda in installed_series if cuda in matrix.toolkits]
