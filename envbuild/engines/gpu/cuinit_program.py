r"""Generate a tiny x86-64 program that initialises CUDA and counts the devices.

It tests a container's GPUs in any image that has glibc, even one without Python or a shell. The
program is written out here because the user's machine may have no compiler. In C, it would be::

    int count = 0, status = cuInit(0);
    cuDeviceGetCount(&count);
    dprintf(1, "cuInit %d, devices %d\n", status, count);
    _exit(status != 0 || count == 0);
"""

import re
import struct

OUTPUT_PATTERN = re.compile(r"cuInit (?P<status>[0-9]+), devices (?P<count>[0-9]+)")

_FORMAT = "cuInit %d, devices %d\n"
_LIBRARIES = ("libcuda.so.1", "libc.so.6")
_FUNCTIONS = ("cuInit", "cuDeviceGetCount", "dprintf", "_exit")
# Each instruction's bytes, and the function or string whose relative address follows them.
_INSTRUCTIONS = (
    ("6a00 6a00", None),  # push 0, twice: room for count, with the stack still aligned
    ("31ff", None),  # xor edi, edi
    ("ff15", "cuInit"),  # call
    ("89c3", None),  # mov ebx, eax
    ("4889e7", None),  # mov rdi, rsp
    ("ff15", "cuDeviceGetCount"),  # call
    ("bf01000000", None),  # mov edi, 1
    ("488d35", _FORMAT),  # lea rsi
    ("89da", None),  # mov edx, ebx
    ("8b0c24", None),  # mov ecx, [rsp]
    ("31c0", None),  # xor eax, eax
    ("ff15", "dprintf"),  # call
    ("833c2401", None),  # cmp dword [rsp], 1
    ("19ff", None),  # sbb edi, edi: nonzero if count is 0
    ("09df", None),  # or edi, ebx
    ("400f95c7", None),  # setne dil
    ("400fb6ff", None),  # movzx edi, dil
    ("ff15", "_exit"),  # call
)

# Where each part starts, both in the file and in memory.
_STRINGS, _SYMBOLS, _RELOCATIONS = 0x100, 0x180, 0x200
_DYNAMIC, _FUNCTION_ADDRESSES, _CODE, _END = 0x280, 0x340, 0x380, 0x400

# Constants of the ELF format, under their names in elf.h.
_ET_DYN, _EM_X86_64, _R_X86_64_GLOB_DAT = 3, 62, 6
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 1, 5, 6, 10, 11
_DT_RELA, _DT_RELASZ, _DT_RELAENT = 7, 8, 9
_GLOBAL_FUNCTION = 0x12
_READ_WRITE, _READ_WRITE_EXECUTE = 6, 7

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IB19x")
_RELOCATION = struct.Struct("<QII8x")
_DYNAMIC_ENTRY = struct.Struct("<QQ")


def generate_cuinit_program() -> bytes:
    """Return the program as an ELF file, which glibc's dynamic loader can run."""
    strings = b"\0"
    string_offsets = {}
    for text in (*_LIBRARIES, *_FUNCTIONS, _FORMAT):
        string_offsets[text] = len(strings)
        strings += text.encode() + b"\0"

    addresses = {_FORMAT: _STRINGS + string_offsets[_FORMAT]}
    symbols = _SYMBOL.pack(0, 0)
    relocations = b""
    for number, function in enumerate(_FUNCTIONS, start=1):
        # The loader finds the function, and writes its address into this slot.
        addresses[function] = _FUNCTION_ADDRESSES + 8 * number
        symbols += _SYMBOL.pack(string_offsets[function], _GLOBAL_FUNCTION)
        relocations += _RELOCATION.pack(addresses[function], _R_X86_64_GLOB_DAT, number)

    dynamic_entries = [
        *((_DT_NEEDED, string_offsets[library]) for library in _LIBRARIES),
        (_DT_STRTAB, _STRINGS),
        (_DT_STRSZ, len(strings)),
        (_DT_SYMTAB, _SYMBOLS),
        (_DT_SYMENT, _SYMBOL.size),
        (_DT_RELA, _RELOCATIONS),
        (_DT_RELASZ, len(relocations)),
        (_DT_RELAENT, _RELOCATION.size),
    ]
    parts = {
        0: _pack_headers(),
        _STRINGS: strings,
        _SYMBOLS: symbols,
        _RELOCATIONS: relocations,
        _DYNAMIC: b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in dynamic_entries),
        _CODE: _assemble_code(addresses),
    }
    program = bytearray(_END)
    for start, content in parts.items():
        program[start : start + len(content)] = content
    return bytes(program)


def _pack_headers() -> bytes:
    dynamic_size = _FUNCTION_ADDRESSES - _DYNAMIC
    # Type, permissions, offset, two addresses, size in the file and in memory, and alignment.
    segments = [
        (_PT_LOAD, _READ_WRITE_EXECUTE, 0, 0, 0, _END, _END, 0x1000),
        (_PT_DYNAMIC, _READ_WRITE, _DYNAMIC, _DYNAMIC, _DYNAMIC, dynamic_size, dynamic_size, 8),
        (_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
    ]
    file_type = (b"\x7fELF\x02\x01\x01", _ET_DYN, _EM_X86_64, 1)
    offsets_and_flags = (_CODE, _FILE_HEADER.size, 0, 0)
    table_sizes = (_FILE_HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0)
    header = _FILE_HEADER.pack(*file_type, *offsets_and_flags, *table_sizes)
    return header + b"".join(_SEGMENT.pack(*segment) for segment in segments)


def _assemble_code(addresses: dict[str, int]) -> bytes:
    code = b""
    for opcode, operand in _INSTRUCTIONS:
        code += bytes.fromhex(opcode)
        if operand:
            next_instruction = _CODE + len(code) + 4
            code += struct.pack("<i", addresses[operand] - next_instruction)
    return code
