"""Write an ONNX model without the onnx and protobuf packages, which an image may not have."""

import struct

MYPY = False
if MYPY:
    from typing import Any, List, Optional, Sequence

_IR_VERSION = 7
_OPSET_VERSION = 13

# Protobuf's wire types.
_WIRE_VARINT, _WIRE_BYTES, _WIRE_32_BIT = 0, 2, 5

# Values and field numbers from onnx.proto, with one line for each message.
_ELEMENT_TYPES = {"float32": 1, "float16": 10}
_TYPE_FLOAT, _TYPE_INTS = 1, 7
_MODEL_IR_VERSION, _MODEL_GRAPH, _MODEL_OPSET = 1, 7, 8
_OPSET_ID_VERSION = 2
_GRAPH_NODE, _GRAPH_NAME, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 2, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 3, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_FLOAT, _ATTRIBUTE_INTS, _ATTRIBUTE_TYPE = 1, 2, 8, 20
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_TENSOR_ELEMENT_TYPE, _TENSOR_SHAPE = 1, 2
_SHAPE_DIMENSION = 1
_DIMENSION_VALUE = 1


class OnnxModelBuilder(object):
    """Builds an ONNX graph one node at a time. A tensor is represented by its name."""

    def __init__(self):
        # type: () -> None
        self.inputs = []  # type: List[bytes]
        self.nodes = []  # type: List[bytes]

    def clear(self):
        # type: () -> None
        """Start a new, empty graph."""
        self.inputs = []
        self.nodes = []

    def add_input(self, dtype, shape):
        # type: (str, Sequence[int]) -> str
        """Add an input to the graph, and return its name."""
        name = "input%d" % len(self.inputs)
        self.inputs.append(_encode_value_info(name, dtype, shape))
        return name

    def add_node(self, operator, *inputs, **attributes):
        # type: (str, str, Any) -> str
        """Add a node with one output to the graph, and return the output's name."""
        name = "node%d" % len(self.nodes)
        node = _encode_repeated(_NODE_INPUT, inputs)
        node += encode_field(_NODE_OUTPUT, name)
        node += encode_field(_NODE_NAME, name)
        node += encode_field(_NODE_OPERATOR, operator)
        for key, value in sorted(attributes.items()):
            node += encode_field(_NODE_ATTRIBUTE, _encode_attribute(key, value))
        self.nodes.append(node)
        return name

    def serialise(self, output_name, dtype):
        # type: (str, str) -> bytes
        """Return the bytes of a model whose output is the named tensor."""
        graph = _encode_repeated(_GRAPH_NODE, self.nodes)
        graph += encode_field(_GRAPH_NAME, "workload")
        graph += _encode_repeated(_GRAPH_INPUT, self.inputs)
        graph += encode_field(_GRAPH_OUTPUT, _encode_value_info(output_name, dtype))
        model = encode_field(_MODEL_IR_VERSION, _IR_VERSION)
        model += encode_field(_MODEL_GRAPH, graph)
        model += encode_field(_MODEL_OPSET, encode_field(_OPSET_ID_VERSION, _OPSET_VERSION))
        return model


def encode_field(number, value):
    # type: (int, Any) -> bytes
    """Encode a protobuf field: a non-negative integer, a float, text, or a message's bytes."""
    if isinstance(value, int):
        wire_type, payload = _WIRE_VARINT, _encode_varint(value)
    elif isinstance(value, float):
        wire_type, payload = _WIRE_32_BIT, struct.pack("<f", value)
    else:
        content = value if isinstance(value, bytes) else value.encode("ascii")
        wire_type, payload = _WIRE_BYTES, _encode_varint(len(content)) + content
    return _encode_varint(number << 3 | wire_type) + payload


def _encode_varint(number):
    # type: (int) -> bytes
    """Encode a protobuf varint: seven bits per byte, with the lowest bits first.

    The top bit of a byte is set if more bytes follow.
    """
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _encode_repeated(number, values):
    # type: (int, Sequence[Any]) -> bytes
    return b"".join(encode_field(number, value) for value in values)


def _encode_attribute(name, value):
    # type: (str, Any) -> bytes
    """Encode a node's attribute, which is a float or a list of integers."""
    if isinstance(value, float):
        attribute_type, content = _TYPE_FLOAT, encode_field(_ATTRIBUTE_FLOAT, value)
    else:
        attribute_type, content = _TYPE_INTS, _encode_repeated(_ATTRIBUTE_INTS, value)
    return (
        encode_field(_ATTRIBUTE_NAME, name)
        + content
        + encode_field(_ATTRIBUTE_TYPE, attribute_type)
    )


def _encode_value_info(name, dtype, shape=None):
    # type: (str, str, Optional[Sequence[int]]) -> bytes
    """Encode the name, type and shape of a graph's input or output."""
    tensor_type = encode_field(_TENSOR_ELEMENT_TYPE, _ELEMENT_TYPES[dtype])
    if shape is not None:
        dimensions = [encode_field(_DIMENSION_VALUE, length) for length in shape]
        tensor_type += encode_field(_TENSOR_SHAPE, _encode_repeated(_SHAPE_DIMENSION, dimensions))
    value_type = encode_field(_TYPE_TENSOR, tensor_type)
    return encode_field(_VALUE_NAME, name) + encode_field(_VALUE_TYPE, value_type)
