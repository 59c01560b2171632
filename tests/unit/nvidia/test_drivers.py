import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.nvidia.drivers import cuda_support_level, find_driver_branch, parse_driver
from envbuild.util.errors import BadInputError

MATRIX = load_shipped_matrix()


@pytest.mark.parametrize(
    ("typed", "driver"),
    [
        (" R535 ", "535"),
        ("535.xx", "535"),
        ("535.104.05", "535.104.05"),
        ("nvidia-driver-535-server", "535"),
        ("535.104.05-0ubuntu0.22.04.1", "535.104.05"),
        ("31.0.15.3625", "536.25"),
        ("32.0.15.603", "506.03"),
    ],
)
def test_spellings(typed, driver):
    assert parse_driver(typed, MATRIX) == driver


@pytest.mark.parametrize("typed", ["", "latest", "53", "5350", "535-550", "535.1.2.3", "535\n550"])
def test_what_is_no_driver(typed):
    with pytest.raises(BadInputError, match="not a driver version"):
        parse_driver(typed, MATRIX)


def test_a_cuda_version_gets_the_driver_that_reports_it():
    with pytest.raises(BadInputError) as caught:
        parse_driver("12.2", MATRIX)
    assert "535" in caught.value.hint


@pytest.mark.parametrize(("driver", "branch"), [("536.25", 535), ("474.82", 470), ("581.57", 580)])
def test_a_windows_number_belongs_to_the_branch_below(driver, branch):
    assert find_driver_branch(driver, MATRIX).branch == branch


@pytest.mark.parametrize(
    ("driver", "cuda", "level"),
    [
        ("440.33", "10.2", "full"),
        ("418.87.01", "10.2", "none"),
        ("450.51.06", "11.8", "none"),
        ("450.80.02", "11.8", "minor"),
        ("520", "12.0", "none"),
        ("525", "12.0", "full"),
        ("525.60.11", "12.1", "none"),
        ("525.60", "12.1", "minor"),
        ("526.98", "12.1", "none"),
        ("527.41", "12.1", "minor"),
        ("536.25", "12.2", "full"),
        ("560.28", "12.6", "full"),
        ("566.36", "12.8", "minor"),
        ("576.80", "13.0", "none"),
        ("580.65", "13.0", "full"),
        ("581.57", "13.2", "minor"),
        ("621.10", "11.8", "full"),
    ],
)
def test_how_well_a_driver_runs_a_cuda(driver, cuda, level):
    assert cuda_support_level(driver, cuda, MATRIX) == level
