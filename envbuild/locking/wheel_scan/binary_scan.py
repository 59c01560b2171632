"""Read one library or program in a wheel, only as far as is needed."""

import posixpath
import re
import zipfile
from typing import IO

from envbuild.locking.wheel_scan.elf_head import (
    ElfLayout,
    LinkingTables,
    find_cuda_library_names,
    find_kernel_section,
    read_layout,
)
from envbuild.locking.wheel_scan.member_stream import MemberStream, ReadBudget
from envbuild.model.gpu_binary import GpuBinary
from envbuild.nvidia.fatbin import FatbinScanner

_OVERLAP_BYTES = 2**13
_MAX_TABLE_BYTES = 2**24
_MAX_HEADERS = 2**18
# A sample ends after this many fat binaries, or this much download since the first one.
_SAMPLE_FATBINS = 8
_SAMPLE_BYTES = 2**20
_SMALL_BINARY_BYTES = 2**21
_STEP_BYTES = 2**22
# The kernels follow the code for the CPU. The search for them ends after the larger of these.
_SEARCH_BYTES = 24 * 2**20
_SEARCH_SHARE = 0.1
# The linker may put the small section __nv_module_id between the kernels and the unwind table.
_MAX_GAP_AFTER_KERNELS = 2**16
_MIN_FATBIN_BYTES = 96
_CUDA_RUNTIME = re.compile(r"libcudart\S*\.so\.(\d+)(\.\d+)?")


class BinaryScan:
    """A library or program in a wheel, and what has been read from it so far."""

    def __init__(self, wheel: IO[bytes], member: zipfile.ZipInfo, budget: ReadBudget) -> None:
        self.member = member
        self.tables = LinkingTables()
        self.library_names: set[str] = set()
        """The CUDA libraries that the binary names anywhere, which it may open with dlopen."""
        self._budget = budget
        self._stream = MemberStream(wheel, member, budget)
        self._fatbins = FatbinScanner()
        self._layout: ElfLayout | None = ElfLayout(member.file_size, None)
        self._overlap = b""

    @property
    def suggests_kernels(self) -> bool:
        """Whether what was read shows kernels, or that the binary is linked as if it had some."""
        has_fatbin = bool(self._fatbins.tally.count) or self._fatbins.is_inside
        return has_fatbin or self.tables.suggests_kernels

    @property
    def may_have_kernels(self) -> bool:
        """Whether kernels were found or may follow. Only the names of the imports rule them out."""
        if self._fatbins.tally.count:
            return True
        if self.is_finished:
            return False
        # Very many binaries open libraries, so that is reason enough to read only a small one.
        if self.tables.opens_libraries and self.member.compress_size <= _SMALL_BINARY_BYTES:
            return True
        return self.suggests_kernels or not self.tables.has_names

    @property
    def is_finished(self) -> bool:
        """Whether the rest of the file can have no kernels."""
        if self._layout is None or self._stream.is_at_end:
            return True
        offset = self._stream.offset
        if offset >= self._layout.loaded_end:
            return True
        unwind_table = self._layout.unwind_table
        if unwind_table is None or not self._fatbins.tally.count:
            return False
        gap = unwind_table - self._fatbins.last_end
        if offset < unwind_table:
            return 0 <= gap < _MIN_FATBIN_BYTES and not self._fatbins.is_inside
        return 0 <= gap <= _MAX_GAP_AFTER_KERNELS

    def read_tables(self) -> None:
        """Read the start of the binary, which says what it links to."""
        while self._can_read() and not self.tables.is_finished and not self._fatbins.headers_read:
            if self._stream.offset > _MAX_TABLE_BYTES:
                return
            self._read_chunk()

    def read_first_kernels(self) -> None:
        """Read the first few fat binaries. The others are usually for the same GPUs."""
        self._jump_to_kernels()
        search_limit = max(_SEARCH_BYTES, _SEARCH_SHARE * self.member.compress_size)
        while self._can_read() and not self._fatbins.tally.count:
            if self._stream.downloaded > search_limit:
                return
            self._read_chunk()
        limit = self._stream.downloaded + _SAMPLE_BYTES
        while self._can_read() and self._stream.downloaded < limit:
            if self._fatbins.tally.count >= _SAMPLE_FATBINS:
                return
            self._read_chunk()

    def read_more_kernels(self) -> bool:
        """Read the next few megabytes. Return whether there is more that can be read."""
        self._jump_to_kernels()
        limit = self._stream.downloaded + _STEP_BYTES
        while self._can_read() and self._stream.downloaded < limit:
            self._read_chunk()
        return self._can_read()

    def describe(self) -> GpuBinary | None:
        """Return the kernels that were found, or None if there are none."""
        if not self._fatbins.tally.count:
            return None
        found = self._fatbins.tally.summarize()
        runtime = _CUDA_RUNTIME.search(" ".join(sorted(self.tables.libraries)))
        return GpuBinary(
            file=posixpath.basename(self.member.filename),
            path=self.member.filename,
            targets=tuple(found["targets"]),
            kernels=tuple(found["kernels"]),
            ptx=found["ptx"],
            runtime=runtime[1] + (runtime[2] or ".0") if runtime else None,
            fatbins=found["fatbins"],
            compiler=found["compiler"],
            zstd=found["zstd"],
            size=self.member.file_size,
            partial=not self.is_finished,
        )

    def _jump_to_kernels(self) -> None:
        """Skip the code for the CPU, if the binary is stored without compression."""
        if not (self._stream.can_skip and self._can_read()) or self._fatbins.headers_read:
            return
        section = find_kernel_section(self._stream.read_at)
        if section is None:
            return
        self._layout = ElfLayout(section.stop, None)
        if section.start > self._stream.offset:
            self._stream.skip_to(section.start)
            self._fatbins = FatbinScanner(section.start)

    def _can_read(self) -> bool:
        is_over_limit = self._budget.is_spent or self._fatbins.headers_read > _MAX_HEADERS
        return not (self.is_finished or is_over_limit)

    def _read_chunk(self) -> None:
        offset = self._stream.offset
        chunk = self._stream.read()
        if offset == 0 and chunk:
            self._layout = read_layout(chunk, self.member.file_size)
            if self._layout is None:
                return
        if not self._fatbins.is_inside:
            data = self._overlap + chunk
            self._overlap = data[-_OVERLAP_BYTES:]
            self.library_names |= find_cuda_library_names(data)
            if not self.tables.is_finished and offset <= _MAX_TABLE_BYTES:
                self.tables.feed(data)
        self._fatbins.feed(chunk, offset)
        self._stream.skip_to(self._fatbins.next_offset)
