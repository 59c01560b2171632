"""Run a command with no network and no proxy variables: offline.py [OPTION] COMMAND...

  --strict        Fail where the network cannot be taken away, and do not just warn.
  --keep-network  Remove only the proxy variables.

Docker 20.10 cannot take the network from one step alone. So the step takes it from itself, with a
seccomp filter that its children inherit and cannot lift.
"""

import ctypes
import errno
import os
import socket
import struct
import sys

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X86_64, _X32_CALLS, _SOCKET, _IO_URING_SETUP = 0xC000003E, 0x40000000, 41, 425
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES = 22, 2, 38
# Each row is an operation, how many rows to skip if it holds and if not, and its operand.
_PROGRAM = (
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


def leave_network() -> bool:
    """Whether this process now has none. An emulator takes no filter."""
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    rows = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in _PROGRAM))
    program = struct.pack("HP", len(_PROGRAM), ctypes.addressof(rows))
    libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
    libc.prctl(_SET_SECCOMP, word(_FILTER), program, word(0), word(0))
    try:
        socket.socket().close()
    except OSError:
        return True
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def without_proxies() -> dict[str, str]:
    """An engine hands its own to every step, with their passwords."""
    return {k: value for k, value in os.environ.items() if not k.lower().endswith("_proxy")}


def main() -> None:
    command = sys.argv[1:]
    option = command.pop(0) if command[0].startswith("--") else None
    if option != "--keep-network" and not leave_network():
        if option == "--strict":
            sys.exit("error: this engine cannot take the network from a step")
        print("warning: this engine cannot take the network from a step", file=sys.stderr)
    # Only a new program loses the variables. This one would still show them in /proc.
    os.execvpe(command[0], command, without_proxies())


if __name__ == "__main__":
    main()
