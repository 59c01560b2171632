"""Provide the inputs of the packages' workloads, and their answers by NumPy in float64."""

import numpy

from ..reference import random_array

MYPY = False
if MYPY:
    from typing import Any, Dict, Tuple

VOCABULARY_SIZE = 32
WIDTH = 64
TOKENS = [1, 7, 19, 4, 30, 12, 7, 25]
EPSILON = 1e-5
ROTARY_BASE = 10000.0


def multiply_add_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Return two vectors of 1024 values, x and y, and ``x * y + x``."""
    x, y = random_array(40, 1024), random_array(41, 1024)
    return x, y, x.astype("float64") * y + x


def attend(queries, keys, values, is_causal=False):
    # type: (Any, Any, Any, bool) -> Any
    """Return scaled dot-product attention for one head. Each array has a row for each token."""
    scores = numpy.dot(queries.astype("float64"), keys.T) / numpy.sqrt(queries.shape[1])
    if is_causal:
        scores[numpy.triu_indices(len(scores), 1)] = -numpy.inf
    weights = numpy.exp(scores - scores.max(1)[:, None])
    return numpy.dot(weights / weights.sum(1)[:, None], values)


def attention_problem():
    # type: () -> Tuple[Any, Any, Any, Any]
    """Return float16 queries, keys and values, and their attention.

    The shape of each is batch, tokens, heads and head size.
    """
    queries, keys, values = [random_array(seed, 128, 64).astype("float16") for seed in (42, 43, 44)]
    expected = attend(queries, keys, values)
    shape = (1, 128, 1, 64)
    return (
        queries.reshape(shape),
        keys.reshape(shape),
        values.reshape(shape),
        expected.reshape(shape),
    )


def rms_norm(rows):
    # type: (Any) -> Any
    """Divide each row by its root mean square."""
    rows = rows.astype("float64")
    return rows / numpy.sqrt((rows * rows).mean(1) + EPSILON)[:, None]


def transformer_weights():
    # type: () -> Dict[str, Any]
    """Return the weights of a transformer with one layer and one head. A row is one output."""
    weights = {"embedding": random_array(50, VOCABULARY_SIZE, WIDTH)}
    names = ("query", "key", "value", "attention_out", "gate", "up", "down")
    for seed, name in enumerate(names, 51):
        weights[name] = random_array(seed, WIDTH, WIDTH) / 8
    return weights


def encoder_output(weights):
    # type: (Dict[str, Any]) -> Any
    """Return the hidden states of ``TOKENS`` in an encoder with ReLU and no positions."""
    hidden = weights["embedding"][TOKENS].astype("float64")
    queries, keys, values = _project_for_attention(hidden, weights)
    hidden += numpy.dot(attend(queries, keys, values), weights["attention_out"].T)
    inner = numpy.maximum(numpy.dot(rms_norm(hidden), weights["up"].T), 0)
    return rms_norm(hidden + numpy.dot(inner, weights["down"].T))


def llama_logits(weights):
    # type: (Dict[str, Any]) -> Any
    """Return the logits after each of ``TOKENS`` in a Llama whose output reuses the embedding."""
    hidden = weights["embedding"][TOKENS].astype("float64")
    queries, keys, values = _project_for_attention(hidden, weights)
    attended = attend(_rotate(queries), _rotate(keys), values, is_causal=True)
    hidden += numpy.dot(attended, weights["attention_out"].T)
    gate = numpy.dot(rms_norm(hidden), weights["gate"].T)
    inner = gate / (1 + numpy.exp(-gate)) * numpy.dot(rms_norm(hidden), weights["up"].T)
    hidden += numpy.dot(inner, weights["down"].T)
    return numpy.dot(rms_norm(hidden), weights["embedding"].T)


def _project_for_attention(hidden, weights):
    # type: (Any, Dict[str, Any]) -> Any
    return [numpy.dot(rms_norm(hidden), weights[name].T) for name in ("query", "key", "value")]


def _rotate(rows):
    # type: (Any) -> Any
    """Apply rotary position embedding, which turns each pair of neighbouring columns."""
    frequencies = ROTARY_BASE ** (-numpy.arange(0.0, WIDTH, 2) / WIDTH)
    angles = numpy.outer(numpy.arange(len(rows)), frequencies)
    pairs = (rows[:, 0::2] + 1j * rows[:, 1::2]) * numpy.exp(1j * angles)
    return numpy.stack([pairs.real, pairs.imag], 2).reshape(rows.shape)


def group_means_problem():
    # type: () -> Tuple[Any, Any, Any]
    """Return 256 group numbers from 0 to 3, a value for each, and the mean of each group."""
    groups = numpy.arange(256) % 4
    values = random_array(45, 256) + (groups * groups).astype("float32")
    means = [values[groups == group].mean(dtype="float64") for group in range(4)]
    return groups, values, numpy.array(means)
