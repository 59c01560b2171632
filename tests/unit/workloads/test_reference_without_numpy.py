"""The reference for images without NumPy, checked against NumPy's."""

import sys

import numpy
import pytest

from envbuild.workloads import reference, reference_without_numpy
from envbuild.workloads.frameworks import torch_smoke
from envbuild.workloads.isolation import Skip
from envbuild.workloads.tolerances import WrongResult


def test_the_product_is_numpys_and_float16_holds_its_inputs():
    left, right, answer = reference_without_numpy.matmul_problem()
    narrowed = [numpy.array(matrix, "float16").astype("float64") for matrix in (left, right)]
    assert reference.check_close("it", answer, numpy.dot(*narrowed), 1) < 1e-12


def test_the_convolution_is_numpys(monkeypatch):
    monkeypatch.setattr(
        reference, "conv_problem", lambda: map(numpy.array, reference_without_numpy.conv_problem())
    )
    assert reference.check_conv(reference_without_numpy.conv_answers(), 1) < 1e-12


def test_the_training_is_numpys_and_its_loss_falls(monkeypatch):
    problem = [numpy.array(matrix) for matrix in reference_without_numpy.training_problem()]
    monkeypatch.setattr(reference, "training_problem", lambda: problem)
    monkeypatch.setattr(reference, "LEARNING_RATE", reference_without_numpy.LEARNING_RATE)
    assert reference.check_training(reference_without_numpy.training_losses(), 1)[1] < 1e-12


@pytest.mark.parametrize("got", [[[1, 102]], [[1, numpy.nan]], [[numpy.inf, 100]], [1, 100], [[1]]])
def test_wrong_numbers_and_shapes_fail(got):
    with pytest.raises(WrongResult):
        reference_without_numpy.check_close("it", got, [[1, 100]], 0.01)


@pytest.mark.parametrize(
    ("complaint", "raised"),
    [
        ("No module named 'numpy'", Skip),
        ("No module named numpy", Skip),
        ("No module named 'numpy.core._multiarray_umath'", ImportError),
    ],
)
def test_an_absent_numpy_skips_and_a_broken_one_fails(monkeypatch, tmp_path, complaint, raised):
    (tmp_path / "numpy.py").write_text(f"raise ImportError({complaint!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numpy")
    with pytest.raises(raised):
        torch_smoke.FULL[-1]("cpu")
