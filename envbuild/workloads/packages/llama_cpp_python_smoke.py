"""Run a tiny Llama with llama-cpp-python. The model is written on the spot, in GGUF format."""

import io
import os
import re
import struct
import sys

from .. import tolerances
from ..isolation import Skip
from .shared_steps import has_loaded_gpu_code, report_result, scratch_folder

MYPY = False
if MYPY:
    from typing import Any, Dict


# llama.cpp logs where it puts the weights, as in "CUDA0 model buffer size = 0.12 MiB".
_WEIGHT_BUFFER = re.compile(r"load_tensors: +(\w+) (?:model )?buffer size")
_GPU_BUFFER = re.compile(r"CUDA[0-9]")

# These come from the GGUF specification.
_GGUF_VERSION = 3
_ALIGNMENT = 32
_UINT32, _FLOAT32, _STRING, _ARRAY = 4, 6, 8, 9
_TENSOR_OF_FLOAT32 = 0

_TENSOR_NAMES = {
    "embedding": ["token_embd", "output"],
    "query": ["blk.0.attn_q"],
    "key": ["blk.0.attn_k"],
    "value": ["blk.0.attn_v"],
    "attention_out": ["blk.0.attn_output"],
    "gate": ["blk.0.ffn_gate"],
    "up": ["blk.0.ffn_up"],
    "down": ["blk.0.ffn_down"],
}
_NORM_NAMES = ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")


def describe():
    # type: () -> Dict[str, Any]
    """Report whether llama.cpp was built without CUDA."""
    import llama_cpp

    # A build may load its CUDA backend only when it starts.
    llama_cpp.llama_backend_init()
    return {"cpu_only": not has_loaded_gpu_code(("libggml", "libllama"))}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the logits after each token of a prompt."""
    import llama_cpp

    from ..reference import check_close
    from . import problems

    weights = problems.transformer_weights()
    with scratch_folder() as folder:
        path = os.path.join(folder, "tiny.gguf")
        _write_model(weights, path)
        sys.stderr = log = io.StringIO()
        try:
            layers_on_gpu = -1 if device == "gpu" else 0
            model = llama_cpp.Llama(
                path, n_gpu_layers=layers_on_gpu, n_ctx=256, n_threads=1, logits_all=True
            )
        finally:
            sys.stderr = sys.__stderr__
            sys.stdout.write(log.getvalue())
    buffers = _WEIGHT_BUFFER.findall(log.getvalue())
    if not buffers:
        raise Skip("this release does not log which device has the model")

    model.eval(problems.TOKENS)
    logits = model.scores[: len(problems.TOKENS)]
    # Keys and values are cached in float16.
    error = check_close("the output", logits, problems.llama_logits(weights), tolerances.FLOAT16)
    used_gpu = any(_GPU_BUFFER.match(name) for name in buffers)
    return report_result(device, used_gpu, "one-layer Llama", error)


def _write_model(weights, path):
    # type: (Dict[str, Any], str) -> None
    import numpy

    from . import problems

    tokens = ["<unk>", "<s>", "</s>", "<0x0A>"]
    tokens += ["t%d" % number for number in range(len(tokens), problems.VOCABULARY_SIZE)]
    settings = {
        "general.architecture": "llama",
        "llama.context_length": 256,
        "llama.embedding_length": problems.WIDTH,
        "llama.feed_forward_length": problems.WIDTH,
        "llama.block_count": 1,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": problems.EPSILON,
        "llama.rope.freq_base": problems.ROTARY_BASE,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
    }
    tensors = [(name, numpy.ones(problems.WIDTH, "float32")) for name in _NORM_NAMES]
    for key, names in sorted(_TENSOR_NAMES.items()):
        tensors += [(name, weights[key]) for name in names]

    header = b"GGUF" + struct.pack("<IQQ", _GGUF_VERSION, len(tensors), len(settings))
    for key, value in sorted(settings.items()):
        header += _encode_string(key) + _encode_value(value)
    data = b""
    for name, tensor in tensors:
        header += _encode_string(name + ".weight") + struct.pack("<I", tensor.ndim)
        header += b"".join(struct.pack("<Q", size) for size in reversed(tensor.shape))
        header += struct.pack("<IQ", _TENSOR_OF_FLOAT32, len(data))
        # Each tensor's size is a multiple of the alignment.
        data += tensor.astype("<f4").tobytes()
    with open(path, "wb") as file:
        file.write(header + b"\0" * (-len(header) % _ALIGNMENT) + data)


def _encode_value(value):
    # type: (Any) -> bytes
    if isinstance(value, list):
        items = b"".join(_encode_string(item) for item in value)
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + items
    if isinstance(value, float):
        return struct.pack("<If", _FLOAT32, value)
    if isinstance(value, int):
        return struct.pack("<II", _UINT32, value)
    return struct.pack("<I", _STRING) + _encode_string(value)


def _encode_string(text):
    # type: (str) -> bytes
    return struct.pack("<Q", len(text)) + text.encode("ascii")
