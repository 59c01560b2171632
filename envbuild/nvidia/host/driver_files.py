"""The device nodes and files of this machine's driver that CUDA needs in a container."""

import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from envbuild.nvidia.host import kernel_module, libcuda
from envbuild.nvidia.host.visible_gpus import Gpu
from envbuild.util.errors import UnavailableError
from envbuild.util.process import capture

LIBRARY_FOLDER = "/usr/local/nvidia/lib64"
"""Where the libraries go in a container. CUDA images already look there."""

_SMI = "/usr/bin/nvidia-smi"
_WSL = "/usr/lib/wsl"
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuextend|nvcuvid"
    r"|nvidia-(ml|cfg|nscq|allocator|sandboxutils|pkcs11(-openssl3)?|encode|opticalflow"
    r"|ptxjitcompiler|fatbinaryloader|nvvm[0-9]*|gpucomp|tileiras|compiler|opencl))\.so[.0-9]*"
)
_RELEASE = re.compile(r"\.so\.([0-9]{3}(?:\.[0-9]+){1,2})$")
# Where distributions and cluster systems put the driver, for a loader's cache that lacks it.
_FOLDERS = (
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/x86_64-linux-gnu/nvidia/current",
    "usr/lib64",
    "usr/lib64/nvidia",
    "usr/lib",
    "usr/local/nvidia/lib64",
    "var/lib/nvidia/lib64",
    "run/opengl-driver/lib",
    "run/nvidia/driver/usr/lib/x86_64-linux-gnu",
    "run/nvidia/driver/usr/lib64",
)
_NEEDED = ("nvidiactl", "nvidia-uvm")
_PATIENCE = 30


class Driver(NamedTuple):
    """Paths on this machine, by their path in a container."""

    devices: dict[str, Path]
    files: dict[str, Path]
    library_folder: str
    release: str | None = None
    """The kernel module's. WSL has none."""


def find_driver(gpus: Sequence[Gpu] = ()) -> Driver:
    """For these GPUs, or else for all. Raises UnavailableError with what is missing."""
    if (kernel_module.ROOT / "dev/dxg").exists():
        return _wsl()
    release = kernel_module.module_version()
    if release is None:
        raise UnavailableError("NVIDIA's kernel module is not loaded.")
    files = {f"{LIBRARY_FOLDER}/{name}": path for name, path in _libraries(release).items()}
    if program := shutil.which("nvidia-smi"):
        files[_SMI] = Path(program).resolve()
    # An idle GPU is started by its first user, in whose root older kernels seek the firmware.
    if (firmware := kernel_module.ROOT / "lib/firmware/nvidia" / release).is_dir():
        files[f"/lib/firmware/nvidia/{release}"] = firmware.resolve()
    return Driver(_devices(gpus), files, LIBRARY_FOLDER, release)


def device_groups() -> tuple[int, ...]:
    """The groups that a user needs, on a machine that does not open its GPUs to all."""
    anyone = stat.S_IROTH | stat.S_IWOTH
    nodes = [
        path.stat()
        for path in (kernel_module.ROOT / "dev").glob("nvidia*")
        if path.is_char_device()
    ]
    return tuple(sorted({node.st_gid for node in nodes if node.st_mode & anyone != anyone} - {0}))


def _wsl() -> Driver:
    """The libraries in ``lib`` only load the real ones, from Windows's store in ``drivers``."""
    folder = kernel_module.ROOT / _WSL.lstrip("/")
    if not (folder / "lib/libcuda.so.1").exists():
        raise UnavailableError(
            f"WSL has no {_WSL}/lib/libcuda.so.1: install NVIDIA's driver in Windows."
        )
    files = {f"{_WSL}/{part}": folder / part for part in ("lib", "drivers")}
    files[_SMI] = folder / "lib/nvidia-smi"
    return Driver(
        {"/dev/dxg": (kernel_module.ROOT / "dev/dxg").resolve()},
        {inside: path.resolve() for inside, path in files.items() if path.exists()},
        f"{_WSL}/lib",
    )


def _devices(gpus: Sequence[Gpu]) -> dict[str, Path]:
    dev = kernel_module.ROOT / "dev"
    # These appear when CUDA is first used after a boot, and a container cannot make them.
    if not all((dev / name).exists() for name in _NEEDED):
        capture(["nvidia-modprobe", "-u", "-c=0"], timeout=_PATIENCE)
    if not all((dev / name).exists() for name in _NEEDED):
        # Starting CUDA makes them too.
        libcuda.fastest_first()
    minors = [kernel_module.device_minor(gpu.bus) for gpu in gpus]
    if minors and None not in minors:
        cards = [dev / f"nvidia{minor}" for minor in minors]
    else:
        cards = sorted(dev.glob("nvidia[0-9]*")) or [dev / "nvidia0"]
    needed = [*(dev / name for name in _NEEDED), *cards]
    if absent := next((path for path in needed if not path.exists()), None):
        raise UnavailableError(
            f"There is no /dev/{absent.name}: `sudo nvidia-modprobe -u -c=0` or "
            "`sudo nvidia-smi` makes it."
        )
    # MIG slices are opened through capabilities. Those that reconfigure a GPU are root's alone.
    caps = (p for p in dev.glob("nvidia-caps/nvidia-cap*") if p.stat().st_mode & stat.S_IROTH)
    extra = [*dev.glob("nvidia-uvm-tools"), *sorted(caps)]
    return {f"/dev/{path.relative_to(dev)}": path.resolve() for path in (*needed, *extra)}


def _libraries(release: str) -> dict[str, Path]:
    """The libraries of the loaded module's release, under each name that they have here."""
    candidates = list(_candidates())
    cuda = next((real for _, real in candidates if real.name == f"libcuda.so.{release}"), None)
    if cuda is None:
        others = (_RELEASE.search(real.name) for name, real in candidates if "libcuda." in name)
        if other := next(filter(None, others), None):
            raise UnavailableError(
                f"Driver/library version mismatch: the kernel module is {release}, and libcuda "
                f"is {other[1]}."
            )
        raise UnavailableError(
            f"The driver's libcuda.so.{release} is not installed, or not where the loader looks."
        )
    found = dict.fromkeys(("libcuda.so.1", "libcuda.so"), cuda)
    for name, real in candidates:
        own = _RELEASE.search(real.name)
        # A few are not named after the release, so only their place vouches for them.
        is_beside = re.search(r"nvvm|nvcuextend", name) and real.parent == cuda.parent
        if own[1] == release if own else is_beside:
            found.setdefault(name, real)
    return found


def _candidates() -> Iterator[tuple[str, Path]]:
    """Each name of a driver's library, and the file behind it."""
    for folder in _folders():
        try:
            names = sorted(filter(_LIBRARY.fullmatch, os.listdir(folder)))
        except OSError:
            continue
        for name in names:
            real = Path(os.path.realpath(folder / name))
            if not _is_substitute(real) and _is_64_bit(real):
                yield name, real


def _is_substitute(path: Path) -> bool:
    """A toolkit's link-time stub, or a forward-compatibility driver."""
    return any(re.fullmatch(r"stubs|(cuda-)?compat([-.0-9]*)", part) for part in path.parts[-3:-1])


def _folders() -> list[Path]:
    ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
    cache = capture(
        [ldconfig, "-p", "-C", kernel_module.ROOT / "etc/ld.so.cache"], timeout=_PATIENCE
    )
    cached = map(Path, re.findall(r"=> (/.*)", cache.stdout))
    folders = [path.parent for path in cached if _LIBRARY.fullmatch(path.name)]
    folders += [kernel_module.ROOT / folder for folder in _FOLDERS]
    folders += [Path(f) for f in os.environ.get("LD_LIBRARY_PATH", "").split(":") if f[:1] == "/"]
    return list(dict.fromkeys(folders))


def _is_64_bit(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(5) == b"\x7fELF\x02"
    except OSError:
        return False
