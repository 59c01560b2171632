"""How far a framework's numbers may be from the right ones, as a share of the largest value."""

from . import cuda

FLOAT32 = 1e-4
# cuDNN may convolve by Winograd's method or by FFT, which lose digits in their transforms.
GPU_FLOAT32 = 1e-3
# GPUs from Ampere on may round a float32 product's inputs to TF32, which has float16's ten bits.
# That costs under 1e-3, and several times more after Winograd's transforms.
TF32 = 1e-2
FLOAT16 = 1e-2
# For 5x5 filters cuDNN has a Winograd method with tiles of 13, which loses four of seven digits.
GPU_5X5 = 1e-2


class WrongResult(Exception):
    """The framework's numbers are not the reference's."""


def float32(device):
    # type: (str) -> float
    """For products and convolutions on this device."""
    if device != "gpu":
        return FLOAT32
    major = int(cuda.working_gpu()["capability"].partition(".")[0])
    return TF32 if major >= 8 else GPU_FLOAT32


def within(what, error, tolerance):
    # type: (str, float, float) -> float
    """Return the error, or raise if it is too large or is no number."""
    if not error <= tolerance:
        raise WrongResult("%s is off by %.2g, and may be off by %.2g" % (what, error, tolerance))
    return error
