"""Run a command with no network and no proxy variables: offline.py [OPTION] COMMAND...

  --strict        Fail, instead of warning, if the network cannot be blocked.
  --keep-network  Remove only the proxy variables.

Docker 20.10 cannot turn off the network for a single step. So the step blocks it for itself, with a
seccomp filter that its children inherit and cannot remove.
"""

import ctypes
import errno
import os
import socket
import struct
import sys

# BPF opcodes, seccomp verdicts, x86-64 system call numbers, and arguments of prctl.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X86_64, _X32_CALLS, _SOCKET, _IO_URING_SETUP = 0xC000003E, 0x40000000, 41, 425
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES = 22, 2, 38
# Each row has an opcode, the rows to skip if the test is true and if it is false, and an operand.
# The program allows every call, except those that could open a socket other than a Unix one.
_SECCOMP_PROGRAM = (
    (_LOAD, 0, 0, 4),  # the architecture
    (_IF_EQUAL, 0, 8, _X86_64),
    (_LOAD, 0, 0, 0),  # the call's number
    (_IF_AT_LEAST, 6, 0, _X32_CALLS),
    (_IF_EQUAL, 5, 0, _IO_URING_SETUP),  # which can open sockets too
    (_IF_EQUAL, 0, 2, _SOCKET),
    (_LOAD, 0, 0, 16),  # its first argument
    (_IF_EQUAL, 0, 1, int(socket.AF_UNIX)),
    (_RETURN, 0, 0, _ALLOW),
    (_RETURN, 0, 0, _FAIL | errno.ENETUNREACH),
    (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
)


def block_network() -> bool:
    """Install the seccomp filter, and return whether this process is now without a network."""
    libc = ctypes.CDLL(None)
    ulong = ctypes.c_ulong
    rows = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *row) for row in _SECCOMP_PROGRAM)
    )
    program = struct.pack("HP", len(_SECCOMP_PROGRAM), ctypes.addressof(rows))
    libc.prctl(_NO_NEW_PRIVILEGES, ulong(1), ulong(0), ulong(0), ulong(0))
    libc.prctl(_SET_SECCOMP, ulong(_FILTER), program, ulong(0), ulong(0))
    try:
        socket.socket().close()
    except OSError:
        return True
    # An emulator ignores the filter, but the engine may have given the step no network anyway.
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def environment_without_proxies() -> dict[str, str]:
    """Return the environment without the proxy URLs, and passwords, that an engine passes on."""
    return {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}


def main() -> None:
    command = sys.argv[1:]
    option = command.pop(0) if command[0].startswith("--") else None
    if option != "--keep-network" and not block_network():
        if option == "--strict":
            sys.exit("error: this engine cannot take the network from a step")
        print("warning: this engine cannot take the network from a step", file=sys.stderr)
    # Only exec really drops the variables. This process would still show them in /proc.
    os.execvpe(command[0], command, environment_without_proxies())


if __name__ == "__main__":
    main()
