"""Writing an ONNX model, with neither onnx nor protobuf. The field numbers are onnx.proto's."""

import struct

MYPY = False
if MYPY:
    from typing import Any, List, Sequence

_ELEMENTS = {"float32": 1, "float16": 10}
_IR_VERSION, _OPSET = 7, 13
_FLOAT, _INTS = 1, 7


def _varint(number):
    # type: (int) -> bytes
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def field(number, value):
    # type: (int, Any) -> bytes
    """One field: a whole number that is not negative, a float, text, or a message's bytes."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    content = value if isinstance(value, bytes) else value.encode("ascii")
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _fields(number, values):
    # type: (int, Sequence[Any]) -> bytes
    return b"".join(field(number, value) for value in values)


def _attribute(name, value):
    # type: (str, Any) -> bytes
    if isinstance(value, float):
        return field(1, name) + field(2, value) + field(20, _FLOAT)
    return field(1, name) + _fields(8, value) + field(20, _INTS)


def _value(name, dtype, shape=None):
    # type: (str, str, Any) -> bytes
    tensor = field(1, _ELEMENTS[dtype])
    if shape is not None:
        tensor += field(2, _fields(1, [field(1, length) for length in shape]))
    return field(1, name) + field(2, field(1, tensor))


class Model(object):
    """A graph under construction. Its tensors are names."""

    def __init__(self):
        # type: () -> None
        self.inputs = []  # type: List[bytes]
        self.nodes = []  # type: List[bytes]

    def clear(self):
        # type: () -> None
        self.inputs, self.nodes = [], []

    def input(self, dtype, shape):
        # type: (str, Sequence[int]) -> str
        name = "input%d" % len(self.inputs)
        self.inputs.append(_value(name, dtype, shape))
        return name

    def node(self, operator, *inputs, **attributes):
        # type: (str, str, Any) -> str
        name = "node%d" % len(self.nodes)
        settings = [_attribute(key, value) for key, value in sorted(attributes.items())]
        names = _fields(1, inputs) + field(2, name) + field(3, name) + field(4, operator)
        self.nodes.append(names + _fields(5, settings))
        return name

    def serialised(self, output, dtype):
        # type: (str, str) -> bytes
        graph = _fields(1, self.nodes) + field(2, "workload") + _fields(11, self.inputs)
        graph += field(12, _value(output, dtype))
        return field(1, _IR_VERSION) + field(7, graph) + field(8, field(2, _OPSET))
