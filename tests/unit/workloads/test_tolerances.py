"""Each tolerance against a simulation of the arithmetic that it is meant to allow."""

import numpy
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from envbuild.workloads import cuda, real_world_problems, reference, tolerances


@pytest.mark.parametrize(
    ("capability", "expected"), [("3.7", 1e-3), ("7.5", 1e-3), ("8.0", 1e-2), ("12.0", 1e-2)]
)
def test_tf32_is_allowed_only_where_it_exists(monkeypatch, capability, expected):
    monkeypatch.setattr(cuda, "query_current_gpu", lambda: {"capability": capability})
    assert (tolerances.float32_tolerance("gpu"), tolerances.float32_tolerance("cpu")) == (
        expected,
        1e-4,
    )


def tf32(array, half_step=0):
    """Ten bits of mantissa. Cutting off the rest is the worse of the two ways to get there."""
    bits = numpy.ascontiguousarray(array, "float32").view("uint32")
    return ((bits + numpy.uint32(half_step)) & numpy.uint32(0xFFFFE000)).view("float32")


def product_in_tf32():
    left, right, answer = reference.matmul_problem()
    return tf32(left) @ tf32(right), answer


def convolution_in_tf32():
    images, filters, _ = reference.conv_problem()
    return real_world_problems.cross_correlate(
        tf32(images), tf32(filters)
    ), real_world_problems.cross_correlate(images, filters)


def training_in_tf32():
    def losses(narrow):
        inputs, targets, first, second = reference.training_problem()
        for _ in range(reference.STEPS):
            hidden = numpy.tanh(narrow(inputs) @ narrow(first))
            miss = narrow(hidden) @ narrow(second) - targets
            yield numpy.mean(miss**2)
            step = narrow(miss * (2 * reference.LEARNING_RATE / miss.size))
            first = first - narrow(inputs.T) @ narrow(step @ narrow(second.T) * (1 - hidden**2))
            second = second - narrow(hidden.T) @ step

    return numpy.array([*losses(tf32)]), [*losses(lambda array: array.astype("float64"))]


def product_in_float16():
    """With the running sum in float16 too, as tensor cores may keep it, 8 terms at a time."""
    left, right, answer = reference.matmul_problem("float16")
    total = numpy.zeros(answer.shape, "float16")
    for at in range(0, len(right), 8):
        part = left[:, at : at + 8].astype("float32") @ right[at : at + 8].astype("float32")
        total = (total + part).astype("float16")
    return total, answer


def convolution_by_fft():
    images, filters, _ = reference.conv_problem()
    spectra = [numpy.fft.rfft2(array, (32, 32)).astype("complex64") for array in (images, filters)]
    product = numpy.einsum("nchw,fchw->nfhw", spectra[0], spectra[1].conj())
    return numpy.fft.irfft2(product)[..., :30, :30], real_world_problems.cross_correlate(
        images, filters
    )


def winograd(outputs, taps, narrow=lambda array: array):
    """Tiles of ``outputs`` squared, by interpolation at small points and at infinity."""
    size = outputs + taps - 1
    points = [0, 1, -1, 2, -2, 0.5, -0.5, 4, -4, 0.25, -0.25, 0.75][: size - 1]

    def powers(count):
        return numpy.vstack([numpy.vander(points, count, True), numpy.eye(count)[-1]])

    def transformed(matrix, array):
        return matrix.astype("float32") @ array @ matrix.T.astype("float32")

    tiles, filters = (
        reference.random_array(1, 50, 20, size, size),
        reference.random_array(2, 20, taps, taps),
    )
    left = transformed(numpy.linalg.inv(powers(size)).T, tiles)
    products = narrow(left) * narrow(transformed(powers(taps), filters))
    windows = sliding_window_view(tiles.astype("float64"), (taps, taps), (2, 3))
    answer = numpy.einsum("nchwij,cij->nhw", windows, filters)
    return transformed(powers(outputs).T, products.sum(1)), answer


@pytest.mark.parametrize(
    ("simulate", "tolerance"),
    [
        (product_in_tf32, tolerances.TF32),
        (convolution_in_tf32, tolerances.TF32),
        (training_in_tf32, tolerances.TF32),
        (product_in_float16, tolerances.FLOAT16),
        (convolution_by_fft, tolerances.GPU_FLOAT32),
        (lambda: winograd(4, 3), tolerances.GPU_FLOAT32),
        (lambda: winograd(9, 5), tolerances.GPU_5X5),
    ],
)
def test_right_answers_pass_with_a_margin_and_two_percent_more_fails(simulate, tolerance):
    got, answer = simulate()
    assert reference.check_close("it", got, answer, tolerance) < tolerance / 2
    with pytest.raises(tolerances.WrongResult):
        reference.check_close("it", got * 1.02, answer, tolerance)


def test_tf32_inside_winograds_method_passes():
    got, answer = winograd(4, 3, lambda array: tf32(array, half_step=0x1000))
    assert reference.check_close("it", got, answer, tolerances.TF32) > tolerances.TF32 / 2


def test_tf32_does_not_pass_for_float32_on_the_cpu():
    with pytest.raises(tolerances.WrongResult):
        reference.check_close("it", *product_in_tf32(), tolerances.FLOAT32)
