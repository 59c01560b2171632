import numpy
import pytest

from envbuild.workloads import reference, tolerances
from envbuild.workloads.tolerances import WrongResult


def test_the_error_is_a_share_of_the_largest_value():
    assert reference.check_close("it", [1.5, 100], [1, 100], 0.01) == 0.005


@pytest.mark.parametrize("got", [[3, 100], [numpy.nan, 100], [1, numpy.inf], [[1, 100]], [0, 0]])
def test_wrong_numbers_and_shapes_fail(got):
    with pytest.raises(WrongResult):
        reference.check_close("it", got, [1, 100], 0.01)


def convolve():
    """The output and both gradients, pixel by pixel."""
    images, filters, upstream = reference.conv_problem()
    padded = numpy.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)))
    output, to_padded, to_filters = map(numpy.zeros_like, (upstream, padded, filters))
    for y, x in numpy.ndindex(images.shape[2:]):
        patch, back = padded[:, :, y : y + 3, x : x + 3], upstream[:, :, y, x]
        output[:, :, y, x] = numpy.tensordot(patch, filters, ((1, 2, 3), (1, 2, 3)))
        to_padded[:, :, y : y + 3, x : x + 3] += numpy.tensordot(back, filters, 1)
        to_filters += numpy.tensordot(back.T, patch, 1)
    return [output, to_padded[:, :, 1:-1, 1:-1], to_filters]


def test_the_convolution_agrees_with_one_computed_another_way():
    assert reference.check_conv(convolve(), tolerances.FLOAT32) < 1e-5


@pytest.mark.parametrize(("index", "name"), list(enumerate(["output", "input's", "filters'"])))
def test_each_part_of_the_convolution_is_checked(index, name):
    results = convolve()
    results[index] = results[index][..., ::-1]
    with pytest.raises(WrongResult, match=name):
        reference.check_conv(results, tolerances.TF32)


def descend(first_rate=1):
    inputs, targets, first, second = reference.training_problem()
    losses = []
    for _ in range(reference.STEPS):
        hidden = numpy.tanh(inputs @ first)
        miss = hidden @ second - targets
        losses.append(numpy.mean(miss**2))
        back = reference.LEARNING_RATE * 2 * miss / miss.size
        first = first - first_rate * inputs.T @ (back @ second.T / numpy.cosh(inputs @ first) ** 2)
        second = second - hidden.T @ back
    return losses


def test_right_training_passes():
    assert (
        reference.check_training(descend(), tolerances.FLOAT32)[0]
        == "loss 1.00 to 0.19 in 20 steps"
    )


@pytest.mark.parametrize(
    "losses", [descend(first_rate=0), [1.0] * 20, [numpy.nan] * 20], ids=["frozen", "flat", "NaN"]
)
def test_wrong_training_fails_even_where_the_loss_falls(losses):
    with pytest.raises(WrongResult):
        reference.check_training(losses, tolerances.TF32)
