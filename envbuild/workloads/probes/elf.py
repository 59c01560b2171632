"""Reading x86-64 shared libraries without loading them. The layout is the System V ABI's."""

import contextlib
import mmap
import os
import struct

MYPY = False
if MYPY:
    from typing import Any, Dict, Iterator, List, Tuple

MAGIC = b"\x7fELF"
X86_64 = 62

_HEADER_SIZE = 64
_NO_BITS = 8
_DYNAMIC_TAGS = {1: "needed", 14: "soname", 15: "rpath", 29: "runpath"}
_MOST_DYNAMIC_ENTRIES = 4096
_LONGEST_NAME = 2**12
# TensorFlow's search path repeats itself for over 64 kB.
_LONGEST_PATH = 2**22


class Malformed(Exception):
    """The file is cut short, or is not what its headers say."""


class Foreign(Malformed):
    """It is no library for this processor at all, such as a linker script."""


class Elf(object):
    """A library's bytes, and the place of each of its sections."""

    def __init__(self, data):
        # type: (Any) -> None
        self.data = data
        if data[:4] != MAGIC:
            raise Foreign("it is not a 64-bit ELF file")
        if self.unpack("<4xBB12xH", 0) != (2, 1, X86_64):
            raise Foreign("it is not a 64-bit ELF file for x86-64")
        table, entry_size, count, names_index = self.unpack("<Q10xHHH", 0x28)
        if table + entry_size * count > len(data):
            raise Malformed("it is cut short")
        if count and (entry_size < _HEADER_SIZE or names_index >= count):
            raise Malformed("its table of sections is damaged")
        rows = [self.unpack("<II16xQQ", table + index * entry_size) for index in range(count)]
        # The first of each name, so that a damaged table cannot make a reader go round again.
        self._sections = {}  # type: Dict[bytes, Tuple[int, int]]
        for name, kind, offset, size in rows:
            start = min(rows[names_index][2] + name, len(data))
            if kind != _NO_BITS:
                label = data[start : start + 32].partition(b"\0")[0]
                self._sections.setdefault(label, (offset, offset + size))

    def unpack(self, layout, offset):
        # type: (str, int) -> Tuple[Any, ...]
        if offset + struct.calcsize(layout) > len(self.data):
            raise Malformed("it is cut short")
        return struct.unpack_from(layout, self.data, offset)

    def section(self, name):
        # type: (bytes) -> Tuple[int, int]
        """Where it starts and ends. One that is absent is empty."""
        start, end = self._sections.get(name, (0, 0))
        if end > len(self.data):
            raise Malformed("its section %s runs past its end" % name.decode())
        return start, end

    def dynamic(self):
        # type: () -> Dict[str, List[str]]
        """What it tells the loader: ``needed``, ``soname``, ``rpath`` and ``runpath``."""
        found = {name: [] for name in _DYNAMIC_TAGS.values()}  # type: Dict[str, List[str]]
        start, end = self.section(b".dynamic")
        for index in range(min((end - start) // 16, _MOST_DYNAMIC_ENTRIES)):
            tag, value = self.unpack("<QQ", start + 16 * index)
            if tag == 0:
                break
            kind = _DYNAMIC_TAGS.get(tag)
            if kind == "needed":
                found[kind].append(self._text(value, _LONGEST_NAME))
            elif kind and not found[kind]:
                found[kind].append(self._text(value, _LONGEST_PATH))
        return found

    def versioned_files(self):
        # type: () -> Iterator[str]
        """The libraries of which it wants certain versions of symbols."""
        position, end = self.section(b".gnu.version_r")
        for _ in range(_MOST_DYNAMIC_ENTRIES):
            if position >= end:
                return
            name, step = self.unpack("<4xI4xI", position)
            yield self._text(name, _LONGEST_NAME)
            position = position + step if step else end

    def undefined_symbols(self):
        # type: () -> Iterator[str]
        start, end = self.section(b".dynsym")
        for position in range(start + 24, end - 23, 24):
            name, section = self.unpack("<I2xH", position)
            if section == 0:
                yield self._text(name, _LONGEST_NAME)

    def _text(self, index, longest):
        # type: (int, int) -> str
        start, end = self.section(b".dynstr")
        start = min(start + index, end)
        end = min(end, start + longest)
        stop = self.data.find(b"\0", start, end)
        return native(self.data[start : end if stop < 0 else stop])


def native(raw):
    # type: (Any) -> str
    """Bytes as this Python spells a file's name."""
    return raw if isinstance(raw, str) else os.fsdecode(raw)


@contextlib.contextmanager
def opened(path):
    # type: (str) -> Iterator[Elf]
    """Mapped and not read, since a library may have gigabytes and few of its pages matter."""
    if not os.path.isfile(path):
        raise Malformed("it is no file")
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise Malformed("it is empty")
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        if hasattr(data, "madvise"):
            data.madvise(mmap.MADV_RANDOM)
        yield Elf(data)
    finally:
        data.close()


def dynamic(path):
    # type: (str) -> Dict[str, List[str]]
    """A file's words to the loader. One that cannot be read has none."""
    try:
        with opened(path) as library:
            return library.dynamic()
    except (Malformed, EnvironmentError):
        return {name: [] for name in _DYNAMIC_TAGS.values()}
