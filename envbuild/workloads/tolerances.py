"""Set how far a framework's results may differ from the expected results.

An error is the largest absolute difference, divided by the largest absolute expected value.
"""

from . import cuda

FLOAT32 = 1e-4
# cuDNN may convolve by Winograd's method or by FFT, which lose digits in their transforms.
GPU_FLOAT32 = 1e-3
# GPUs from Ampere on may round a float32 product's inputs to TF32, which has a 10-bit mantissa like
# float16. That gives an error under 1e-3, or several times more with Winograd's method.
TF32 = 1e-2
FLOAT16 = 1e-2
# For 5x5 filters cuDNN has a Winograd method with tiles of 13, which loses four of seven digits.
GPU_5X5 = 1e-2

_FIRST_MAJOR_WITH_TF32 = 8


class WrongResult(Exception):
    """Raised if a framework's result differs from the reference result."""


def float32_tolerance(device):
    # type: (str) -> float
    """Return the tolerance for float32 products and convolutions on this device."""
    if device != "gpu":
        return FLOAT32
    capability = cuda.query_current_gpu()["capability"]
    major = int(capability.partition(".")[0])
    return TF32 if major >= _FIRST_MAJOR_WITH_TF32 else GPU_FLOAT32


def check_tolerance(name, error, tolerance):
    # type: (str, float, float) -> float
    """Return a relative error unchanged, or raise WrongResult if it is over the tolerance or NaN.

    ``name`` says what was compared, such as "the output", for the exception's message.
    """
    # Every comparison with NaN is false, so "error > tolerance" would accept it.
    if not error <= tolerance:
        raise WrongResult("%s is off by %.2g, but the tolerance is %.2g" % (name, error, tolerance))
    return error
