"""Run a tiny transformer encoder with CTranslate2, which faster-whisper uses."""

from ..tolerances import float32_tolerance
from .shared_steps import has_loaded_gpu_code, report_result, scratch_folder

MYPY = False
if MYPY:
    from typing import Any, Dict


def describe():
    # type: () -> Dict[str, Any]
    """Report whether CTranslate2 was built without CUDA."""
    import ctranslate2

    return {"cpu_only": not has_loaded_gpu_code(("libctranslate2",))}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Write a model with one layer, and check its hidden states."""
    import ctranslate2
    import numpy

    from ..reference import check_close
    from . import problems

    weights = problems.transformer_weights()
    with scratch_folder() as folder:
        _write_model(weights, folder)
        encoder = ctranslate2.Encoder(
            folder, device="cuda" if device == "gpu" else "cpu", compute_type="float32"
        )
    hidden = encoder.forward_batch([problems.TOKENS]).last_hidden_state
    used_gpu = hidden.device == "cuda"
    if used_gpu:
        hidden = hidden.to_device(ctranslate2.Device.cpu)
    expected = problems.encoder_output(weights)
    error = check_close("the output", numpy.array(hidden)[0], expected, float32_tolerance(device))
    return report_result(device, used_gpu, "transformer encoder", error)


def _write_model(weights, folder):
    # type: (Dict[str, Any], str) -> None
    import numpy
    from ctranslate2 import specs

    from . import problems

    encoder = specs.TransformerEncoderSpec(num_layers=1, num_heads=1, rms_norm=True)
    encoder.scale_embeddings = False
    encoder.embeddings[0].weight = weights["embedding"]
    encoder.position_encodings.encodings = numpy.zeros_like(weights["embedding"])
    attention, feed_forward = encoder.layer[0].self_attention, encoder.layer[0].ffn
    for owner in (encoder, attention, feed_forward):
        owner.layer_norm.gamma = numpy.ones(problems.WIDTH, "float32")
    attention.linear[0].weight = numpy.vstack([weights[name] for name in ("query", "key", "value")])
    attention.linear[1].weight = weights["attention_out"]
    feed_forward.linear_0.weight = weights["up"]
    feed_forward.linear_1.weight = weights["down"]

    model = specs.TransformerEncoderModelSpec(encoder)
    model.config.layer_norm_epsilon = problems.EPSILON
    model.register_vocabulary([str(token) for token in range(problems.VOCABULARY_SIZE)])
    model.validate()
    model.optimize()
    model.save(folder)
