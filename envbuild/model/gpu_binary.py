"""Define ``GpuBinary`` and ``WheelScan``: what was read from a package's compiled GPU code."""

from msgspec import Struct, field


class GpuBinary(Struct, frozen=True):
    """A library or program that contains GPU kernels, or one that is too damaged to read."""

    file: str
    path: str = ""
    """The installed file's absolute path, or the path inside a wheel."""
    targets: tuple[str, ...] = ()
    """Every architecture for which the binary has any code, such as ``sm_75`` or ``compute_80``."""
    kernels: tuple[str, ...] = ()
    """The architectures in ``targets`` for which most of the binary's code was compiled."""
    ptx: dict[str, str] = field(default_factory=dict)
    """The PTX language version, for each architecture that has PTX."""
    fatbins: dict[str, int] = field(default_factory=dict)
    """The number of fat binaries (one per source file) for each list such as ``sm_75 sm_80``."""
    runtime: str | None = None
    """The CUDA version in the name of the libcudart that the binary links to, such as ``12.0``."""
    compiler: str | None = None
    """The oldest CUDA that can have compiled the machine code, if the code's headers show it."""
    zstd: bool = False
    """Whether most of the machine code is compressed with zstd, which old drivers cannot read."""
    size: int = 0
    """The size of the file in bytes, or 0 if it is not known."""
    partial: bool = False
    """True if only the first of the kernels were read, so the rest may be for other GPUs."""
    error: str | None = None
    """Why the binary could not be read, or None if it was read."""
    package: str | None = None
    pattern: str | None = None
    """The glob pattern that matched the file, if it is one of a framework's essential binaries.

    Those are the binaries that must have kernels for every target GPU.
    """


class WheelScan(Struct, frozen=True):
    """What a wheel's binaries show about the GPUs and the CUDA that the wheel needs.

    Libraries are given by soname, such as ``libcublas.so.12``.
    """

    binaries: tuple[GpuBinary, ...] = ()
    """The binaries that contain kernels, largest first."""
    linked_libraries: tuple[str, ...] = ()
    """The CUDA libraries that a binary links to, and that the wheel does not contain."""
    loaded_libraries: tuple[str, ...] = ()
    """The CUDA libraries that a binary may open with dlopen, and the wheel does not contain."""
    bundled_libraries: tuple[str, ...] = ()
    """The CUDA libraries in the wheel, by file name, such as ``libcudart-9335f6a2.so.12.4.127``."""
    unread: tuple[str, ...] = ()
    """The paths of the binaries that may contain kernels, but were not read as far as those."""
    error: str | None = None
    """Why the wheel could not be read, or None if it was read."""

    @property
    def uses_cuda(self) -> bool:
        """Whether the wheel has kernels, or needs or contains one of CUDA's libraries."""
        libraries = self.linked_libraries + self.loaded_libraries + self.bundled_libraries
        return bool(self.binaries or libraries)

    @property
    def unfinished(self) -> tuple[str, ...]:
        """The paths of the binaries that may have more kernels than were read."""
        return (*(binary.path for binary in self.binaries if binary.partial), *self.unread)

    @property
    def is_complete(self) -> bool:
        """Whether all the kernels in the wheel were read."""
        return not (self.error or self.unfinished)
