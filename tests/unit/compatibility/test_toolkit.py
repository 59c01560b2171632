"""What ``resolve`` says about CUDA without a framework."""

import pytest

from envbuild.compatibility.resolver import resolve
from envbuild.model.request import Request
from envbuild.model.target import Target


@pytest.mark.parametrize(
    ("options", "gpu", "driver", "cuda"),
    [
        ({"cuda": "12.6", "devel": True}, None, None, "12.6"),
        ({"devel": True}, "V100", None, "12.9"),
        ({"devel": True}, "A100", "535.104.05", "12.2"),
        ({"devel": True, "as_of": "2024-09-01"}, "A100", None, "12.6"),
        ({"cuda": "12"}, "RTX 5090", "570.86", "12.8"),
        ({"cudnn": "8"}, "T4", "470", "11.8"),
    ],
)
def test_the_newest_series_that_the_target_runs_in_full_is_chosen(options, gpu, driver, cuda):
    answer = resolve(Request.parse(**options), Target.parse([gpu] if gpu else [], driver))
    assert (answer.stack.cuda, answer.stack.frameworks, answer.needs_base) == (cuda, {}, False)


@pytest.mark.parametrize(
    ("cuda", "gpu", "driver", "cause", "instead"),
    [
        ("13.0", "V100", None, "arch-unsupported", "12.9"),
        ("12.6", "RTX 5090", None, "arch-unsupported", "12.8"),
        ("13.0", "A100", "550", "driver-too-old", "12.9"),
    ],
)
def test_a_series_that_the_target_cannot_run_is_refused(cuda, gpu, driver, cause, instead):
    answer = resolve(Request.parse(cuda=cuda, devel=True), Target.parse([gpu], driver))
    assert [problem.cause for problem in answer.problems] == [cause]
    assert answer.alternatives[0].cuda == instead


def test_an_nvcc_that_conda_forge_lacks_needs_a_base_image():
    assert resolve(Request.parse(cuda="11.8", devel=True), Target()).needs_base
    assert not resolve(Request.parse(cuda="11.8"), Target()).needs_base
