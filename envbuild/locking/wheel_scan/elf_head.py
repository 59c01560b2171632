"""Tell from the start of a library or program whether it uses CUDA.

An ELF file starts with its program headers, and then the tables for dynamic linking: the names of
the symbols and libraries that it needs, and the symbol versions. The System V ABI defines these.
"""

import re
import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

# These are NVIDIA's libraries that are installed separately from the driver.
_LIBRARY_STEMS = (
    *("cudart", "cublas", "cublasLt", "cudnn", "cufft", "cufftw", "cufile", "curand", "cusolver"),
    *("cusolverMg", "cusparse", "cusparseLt", "cupti", "cutensor", "nccl", "nvrtc", "nvJitLink"),
    *("nvjpeg", "nvshmem_host", "nvvm"),
)
_STEM_PATTERN = "|".join([*_LIBRARY_STEMS, "cudnn_[a-z_]+", "npp[a-z]+", "nvrtc-builtins"])
# auditwheel puts a hash in the name of each library that it copies into a wheel.
CUDA_LIBRARY_NAME = re.compile(rf"lib(?:{_STEM_PATTERN})(?:-[0-9a-f]{{8}})*\.so(?:\.[0-9]+){{0,4}}")
_CUDA_LIBRARY_STRING = re.compile(CUDA_LIBRARY_NAME.pattern.encode() + b"(?=\0)")

_IDENTITY = b"\x7fELF\2\1"  # 64 bits, little-endian
_PROGRAM_TABLE_FIELDS = struct.Struct("<32xQ14xHH")
_PROGRAM_HEADER = struct.Struct("<I4xQ16xQ")
_SECTION_TABLE_FIELDS = struct.Struct("<40xQ12xHH")
_SECTION_HEADER = struct.Struct("<I20xQQ24x")
_PT_LOAD, _PT_GNU_EH_FRAME = 1, 0x6474E550
_VERSION_ENTRY = struct.Struct("<4sHH4xI")
_NO_FLAGS = bytes(2)
_VERSION_TABLE_REACH = 256 * _VERSION_ENTRY.size
_SONAME_VERSIONS = ("2", "8", "9", "10", "10.0", "10.1", "10.2", "11", "11.0", "11.2", "12", "13")

_DLSYM = b"dlsym\0"
# The first is imported by all code that nvcc compiles. If the CUDA runtime is linked statically,
# the runtime's own imports show instead. Few other libraries use all three of them.
_KERNEL_IMPORT = b"__cudaRegisterFatBinary"
_STATIC_RUNTIME_IMPORTS = (b"mkfifo\0", b"shm_open\0", _DLSYM)
_DRIVER_SONAME = b"libcuda.so.1\0"
# patchelf, which auditwheel uses, moves the names to the end of a file and overwrites the old ones.
_OVERWRITTEN = (b"X" * 256, b"Z" * 256)


class ElfLayout(NamedTuple):
    """The offsets in an ELF file that limit where its kernels are."""

    loaded_end: int
    """The end of the part that is loaded into memory. Only debugging information follows."""
    unwind_table: int | None
    """The start of ``.eh_frame_hdr``, which GNU's linker puts right after the kernels."""


def read_layout(head: bytes, size: int) -> ElfLayout | None:
    """Read the program headers of a file of ``size`` bytes. Return None if it is not ELF."""
    if not head.startswith(_IDENTITY) or len(head) < _PROGRAM_TABLE_FIELDS.size:
        return None
    table, entry_size, count = _PROGRAM_TABLE_FIELDS.unpack_from(head)
    if entry_size < _PROGRAM_HEADER.size or table + entry_size * count > len(head):
        return ElfLayout(size, None)
    ends = []
    unwind_table = None
    for index in range(count):
        kind, offset, length = _PROGRAM_HEADER.unpack_from(head, table + index * entry_size)
        if kind == _PT_LOAD:
            ends.append(offset + length)
        elif kind == _PT_GNU_EH_FRAME:
            unwind_table = offset
    return ElfLayout(min(max(ends, default=size), size), unwind_table)


def find_kernel_section(read_at: Callable[[int, int], bytes]) -> range | None:
    """Return the offsets of the section with the kernels, in a file that can be read anywhere.

    The range is empty if there is no such section, and None if the sections cannot be listed.
    """
    try:
        table, count, names_index = _SECTION_TABLE_FIELDS.unpack(
            read_at(0, _SECTION_TABLE_FIELDS.size)
        )
        headers = list(_SECTION_HEADER.iter_unpack(read_at(table, count * _SECTION_HEADER.size)))
        _, names_offset, names_size = headers[names_index]
    except (struct.error, IndexError):
        return None
    names = read_at(names_offset, names_size)
    for name_offset, offset, size in headers:
        if names.startswith(b".nv_fatbin\0", name_offset):
            return range(offset, offset + size)
    return range(0)


def find_cuda_library_names(data: bytes) -> set[str]:
    """Return the names of CUDA's libraries, such as ``libcublas.so.12``, among some C strings."""
    return {name.decode() for name in _CUDA_LIBRARY_STRING.findall(data)}


class LinkingTables:
    """What the tables at the start of an ELF file say, which are given to it piece by piece."""

    def __init__(self) -> None:
        self.libraries: set[str] = set()
        """The CUDA libraries that the file links to."""
        self._found: set[bytes] = set()
        self._has_versions = False

    def feed(self, data: bytes) -> None:
        """Search the next bytes. They should overlap the previous ones by a few kilobytes."""
        # The names of glibc's symbol versions come after the other names.
        names_end = data.find(b"\0GLIBC_2.")
        if names_end >= 0:
            self._found.add(b"GLIBC")
        for text in (_KERNEL_IMPORT, _DRIVER_SONAME, *_STATIC_RUNTIME_IMPORTS, *_OVERWRITTEN):
            if text in data:
                self._found.add(text)
        names = data[: names_end + 1] if names_end >= 0 else data
        self.libraries |= find_cuda_library_names(names)
        self._read_symbol_versions(data)

    @property
    def has_names(self) -> bool:
        """Whether the names of all imported symbols and libraries have been read."""
        return b"GLIBC" in self._found

    @property
    def is_finished(self) -> bool:
        """Whether the rest of the file would add nothing."""
        names_were_moved = not self._found.isdisjoint(_OVERWRITTEN)
        return self.has_names or (names_were_moved and self._has_versions)

    @property
    def suggests_kernels(self) -> bool:
        """Whether the file is linked like one that has kernels."""
        if self.libraries and not self.has_names:
            return True
        if _KERNEL_IMPORT in self._found or _DRIVER_SONAME in self._found:
            return True
        return self._found.issuperset(_STATIC_RUNTIME_IMPORTS)

    @property
    def opens_libraries(self) -> bool:
        """Whether the file can load CUDA by itself, without linking to it, as JAX's do."""
        return _DLSYM in self._found

    def _read_symbol_versions(self, data: bytes) -> None:
        """Find CUDA's libraries in the table of needed symbol versions, which patchelf leaves.

        NVIDIA names each library's symbol version after its soname, and the table has the hashes of
        the names. The table is found by the hash of glibc's first version.
        """
        for first_version in ("GLIBC_2.2.5", "GLIBC_2.17"):
            found = data.find(_hash_name(first_version) + _NO_FLAGS)
            if found < 0:
                continue
            self._has_versions = True
            start = max(found - _VERSION_TABLE_REACH, found % _VERSION_ENTRY.size)
            stop = min(found + _VERSION_TABLE_REACH, len(data) - _VERSION_ENTRY.size + 1)
            for offset in range(start, stop, _VERSION_ENTRY.size):
                name_hash, flags, index, distance_to_next = _VERSION_ENTRY.unpack_from(data, offset)
                # Other data is read too. A library of NVIDIA's has exactly one version.
                is_entry = index > 1 and flags == 0 and distance_to_next == 0
                if is_entry and name_hash in _sonames_by_hash():
                    self.libraries.add(_sonames_by_hash()[name_hash])


@cache
def _sonames_by_hash() -> dict[bytes, str]:
    sonames = [f"lib{stem}.so.{version}" for stem in _LIBRARY_STEMS for version in _SONAME_VERSIONS]
    return {_hash_name(soname): soname for soname in sonames}


@cache
def _hash_name(name: str) -> bytes:
    """Return the System V ABI's hash of a name."""
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ (value & 0xF0000000) >> 24) & 0x0FFFFFFF
    return value.to_bytes(4, "little")
