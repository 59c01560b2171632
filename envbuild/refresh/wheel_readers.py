"""Where each framework's wheel states its CUDA, its cuDNN and its kernels."""

import re
from collections.abc import Callable, Iterator

from packaging.requirements import Requirement

from envbuild.matrix.schema import Build
from envbuild.nvidia.kernels import parse_kernel
from envbuild.refresh.new_releases import Release, releases
from envbuild.refresh.rows import Survey, cudnn_of, requirement
from envbuild.refresh.wheel_members import NoRowError

_KERNEL = r"(?:sm|compute)_\d{2,3}[af]?"


def _torch(release: Release, survey: Survey) -> Iterator[Build]:
    with survey.wheels.open(release) as wheel:
        about, requires = wheel.text("torch/version.py"), wheel.requires()
        config = wheel.text("torch/include/ATen/cuda/CUDAConfig.h")
    if not (cuda := _first(r"""(?m)^cuda\b.*= *['"](\d+\.\d+)""", about)):
        raise NoRowError("its wheel names no CUDA")
    # In arch=compute_90,code=sm_90 only the second part is what the library holds.
    codes = " ".join(re.findall(r"code=(\[[^]]*\]|\w+)", config))
    variant = _first(r"__version__ *=.*\+(cu\d+)", about) or f"cu{cuda.replace('.', '')}"
    kernels = re.findall(_KERNEL, codes)
    yield survey.row(release, (cuda, cuda), kernels, variant=variant, **cudnn_of(requires))


def _tensorflow(release: Release, survey: Survey) -> Iterator[Build]:
    with survey.wheels.open(release) as wheel:
        about = wheel.text("tensorflow/python/platform/build_info.py")
        config = wheel.text("tensorflow/include/third_party/gpus/cuda/cuda_config.h")
        requires = wheel.requires("and-cuda")
    built_with = _first(r"(?:'cuda_version', '|TF_CUDA_VERSION \")(\d+\.\d+)", about + config)
    fields = survey.nvidia(requires, built_with)
    kernels = re.findall(_KERNEL, about)
    # In TensorFlow's build, compute_90 asks for the machine code as well as the PTX.
    kernels += [name.replace("compute", "sm") for name in kernels if name.startswith("compute")]
    # The header has the capabilities, but does not tell SASS from PTX.
    listed = _first(r"TF_CUDA_COMPUTE_CAPABILITIES +([\d, ]+)", config)
    if not kernels and listed and (previous := survey.previous(release, fields["cuda"][0])):
        now = {divmod(int(number), 10) for number in re.findall(r"\d+", listed)}
        if now != {parse_kernel(name).capability for name in previous.kernels.split()}:
            raise NoRowError(
                f"its capabilities ({listed}) differ from those of {previous.version}, "
                "and its wheel does not say which are PTX"
            )
    yield survey.row(release, kernels=kernels, extra="and-cuda", **fields)


def _jax(release: Release, survey: Survey) -> Iterator[Build]:
    with survey.wheels.open(release) as wheel:
        named = re.findall(r"""extra *== *['"](cuda\d+)['"]""", wheel.text("*.dist-info/METADATA"))
        extras = {extra: wheel.requires(extra) for extra in sorted(set(named))}
    if not extras:
        raise NoRowError("its METADATA has no extra for CUDA")
    for extra, requires in extras.items():
        try:
            yield _jax_on(extra, requires, release, survey)
        except NoRowError as error:
            survey.notes.append(f"jax[{extra}] {release.version} is left out: {error}.")


def _jax_on(
    extra: str, requires: dict[str, Requirement], release: Release, survey: Survey
) -> Build:
    plugin, jaxlib = (_needed(n, requires, survey) for n in (f"jax-{extra}-plugin", "jaxlib"))
    with survey.wheels.open(plugin) as wheel:
        fields = survey.nvidia(wheel.requires("with-cuda", "with_cuda"), None)
        # The smallest library with device code. One build compiles them all for the same targets.
        kernels = wheel.kernels("*/_prng.so")
    fields |= {"extra": extra, "companions": {"jaxlib": [str(jaxlib.version)]}}
    return survey.row(release, kernels=kernels, compiled=(plugin, jaxlib), **fields)


def _needed(name: str, requires: dict[str, Requirement], survey: Survey) -> Release:
    """The newest release of a package that another's requirement allows."""
    if not (item := requirement(requires, name)):
        raise NoRowError(f"its METADATA does not name {name}")
    allowed = [r for r in releases(survey.wheels.index, name) if r.version in item.specifier]
    if not allowed:
        raise NoRowError(f"the index has no {name}{item.specifier}")
    return allowed[-1]


def _onnxruntime(release: Release, survey: Survey) -> Iterator[Build]:
    with survey.wheels.open(release) as wheel:
        about = wheel.text("onnxruntime/capi/build_and_package_info.py")
        requires = wheel.requires("cuda", "cudnn")
    built_with = _first(r"""cuda_version *= *['"](\d+\.\d+)""", about)
    # Its device code lies too deep in one large library.
    yield survey.row(release, kernels=(), **survey.nvidia(requires, built_with))


def _cupy(release: Release, survey: Survey) -> Iterator[Build]:
    with survey.wheels.open(release) as wheel:
        major = _first(r'"cuda": *"(\d+)', wheel.text("cupy/.data/_wheel.json"))
    if not major:
        raise NoRowError("its wheel names no CUDA")
    if not (previous := survey.previous(release, major)):
        raise NoRowError(f"no earlier row says which series of CUDA {major} it runs with")
    # Only its manual lists the series, and its first fat binary alone is 3% of the wheel.
    yield survey.row(release, previous.cuda, (), unverified=["cuda"])


def _first(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None


READERS: dict[str, Callable[[Release, Survey], Iterator[Build]]] = {
    "torch": _torch,
    "tensorflow": _tensorflow,
    "jax": _jax,
    "onnxruntime": _onnxruntime,
    "cupy": _cupy,
}
