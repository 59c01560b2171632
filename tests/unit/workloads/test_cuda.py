"""Listing the GPUs, against a small library that acts as the driver."""

import pytest

from tests.support.gpu import fake_driver

T4 = ("Tesla T4", "7.5")


def test_devices_and_the_driver_are_read_from_the_drivers_libraries(site, tmp_path):
    driver = fake_driver(tmp_path, [T4, ("NVIDIA B200", "10.0")], "570.86.10")
    assert site.answers({"devices": True}, LD_LIBRARY_PATH=driver)["devices"]["facts"] == {
        "devices": [
            {"name": "Tesla T4", "capability": "7.5"},
            {"name": "NVIDIA B200", "capability": "10.0"},
        ],
        "driver": "570.86.10",
    }


@pytest.mark.parametrize(
    ("gpus", "status", "detail"), [([T4], 803, "CUDA error 803"), ([], 0, "shows no GPU")]
)
def test_run_by_hand_it_says_why_no_gpu_is_tested(site, tmp_path, gpus, status, detail):
    site.add_framework()
    said = site.run(LD_LIBRARY_PATH=fake_driver(tmp_path, gpus, status=status)).stdout
    assert said.startswith("No GPU will be tested")
    assert detail in said
    assert "on the cpu" in said


def test_run_by_hand_it_asks_for_the_gpu_where_there_is_one(site, tmp_path):
    site.add_framework()
    assert "on the gpu" in site.run(LD_LIBRARY_PATH=fake_driver(tmp_path, [T4])).stdout
