import datetime
import random

import pytest

from envbuild.matrix.tables import Matrix
from tests.unit.refresh.vendors import TORCH_ROW, add_torch, add_vision, native


def versions(report):
    return [row["version"] for row in report["builds"]]


def test_new_rows_go_in_order_and_no_other_line_changes(refresh, index, folder):
    path = folder / "frameworks/torch.toml"
    before = path.read_text()
    for torch, vision in (("2.2.0", "0.3.0"), ("2.0.1", "0.2.1")):
        add_torch(index, torch)
        add_vision(index, vision, f"=={torch}")
    assert refresh("torch")["notes"] == []
    top = TORCH_ROW.format(version="2.2.0", released="2099-01-02", vision='["0.3.0"]')
    mend = TORCH_ROW.format(version="2.0.1", released="2099-01-02", vision='["0.2.1"]')
    expected = before.replace("[[builds]]", f"{top}\n[[builds]]", 1)
    expected = expected.replace("# The first", f"{mend}\n# The first")
    assert path.read_text() == expected
    assert refresh("torch")["builds"] == []
    assert path.read_text() == expected


def test_only_a_small_part_of_the_wheel_is_fetched(refresh, index):
    add_torch(index, "2.2.0", members={"torch/lib/big.so": random.Random(0).randbytes(8_000_000)})
    report = refresh("torch")
    assert versions(report) == ["2.2.0"]
    assert 0 < report["downloaded_bytes"] < 0.02 * report["wheel_bytes"]


def test_an_index_without_range_requests_gives_the_same_row(refresh, index):
    index.ranges = False
    add_torch(index, "2.2.0")
    assert refresh("torch")["builds"][0]["kernels"] == "sm_75 sm_90 compute_90"


def test_what_an_image_would_not_install_is_passed_over(refresh, index):
    add_torch(index, "2.2.0")
    add_torch(index, "2.3.0rc1")
    add_torch(index, "2.3.0", yanked="broken")
    add_torch(index, "2.4.0+cpu")
    add_torch(index, "2.5.0", tags=["cp312-cp312-win_amd64", "cp312-cp312-manylinux_2_28_aarch64"])
    add_torch(index, "2.6.0", tags=["cp313-cp313t-manylinux_2_28_x86_64"])
    add_torch(index, "1.9.0", day="2021-06-15")
    assert versions(refresh("torch")) == ["2.2.0"]


@pytest.mark.parametrize(
    ("details", "reason"),
    [
        ({"cuda": "14.0"}, "CUDA 14.0, which the matrix does not know"),
        ({"cuda": None}, "names no CUDA"),
        ({"tags": native(30)}, "only for 3.30"),
        ({"requires": []}, "which cuDNN"),
        ({"requires": ["not a requirement!"]}, "cannot be read"),
        ({"requires": ["nvidia-cudnn-cu12==9.1.0rc1"]}, "fits no row"),
    ],
)
def test_a_release_with_no_true_row_gets_a_note_and_stops_no_other(refresh, index, details, reason):
    add_torch(index, "2.2.0", **details)
    add_torch(index, "2.3.0")
    report = refresh("torch")
    assert versions(report) == ["2.3.0"]
    assert report["notes"][0].startswith("torch 2.2.0 is left out: ")
    assert reason in report["notes"][0]


def test_an_unknown_python_is_left_out_of_the_row_with_a_note(refresh, index):
    add_torch(index, "2.2.0", tags=native(12, 13, 30))
    report = refresh("torch")
    assert report["builds"][0]["python"] == ["3.12", "3.13"]
    assert "also has wheels for Python 3.30" in report["notes"][0]


def test_a_wheel_for_the_stable_abi_serves_later_pythons_too(refresh, index):
    add_torch(index, "2.2.0", tags=["cp311-abi3-manylinux_2_28_x86_64"], requires_python=">=3.12")
    assert refresh("torch")["builds"][0]["python"] == ["3.12", "3.13"]


def test_what_the_wheel_and_index_do_not_state_is_called_unverified(cli, index, folder):
    add_torch(index, "2.2.0", day=None, members={"torch/include/ATen/cuda/CUDAConfig.h": ""})
    first_day = datetime.date.today()
    reply = cli("refresh", "torch", "--matrix", folder)
    build = Matrix(folder).frameworks["torch"].builds[0]
    assert build.source == "wheel; unverified (kernels, released)"
    assert build.kernels == "sm_75 sm_90 compute_90"
    assert first_day <= build.released <= datetime.date.today()
    assert build.source in reply.out


def test_companions_suit_by_their_requirement_and_their_cuda(refresh, index):
    add_torch(index, "2.2.0")
    add_vision(index, "0.2.0", ">=2.1")
    add_vision(index, "0.3.0", "==2.2.0")
    add_vision(index, "0.4.0", ">=2.2", variant="cu130")
    add_vision(index, "0.5.0", ">=2.3")
    add_vision(index, "0.6.0", "")
    report = refresh("torch")
    assert report["builds"][0]["companions"] == {"torchvision": ["0.3.0", "0.2.0"]}
    assert report["notes"] == [
        "torchvision 0.6.0 is left out: its METADATA does not say which torch it needs."
    ]


def test_a_companion_that_comes_out_later_joins_the_row(refresh, index, folder):
    add_torch(index, "2.2.0")
    assert refresh("torch")["notes"] == ["No release of torchvision goes with torch 2.2.0 yet."]
    add_vision(index, "0.3.0", ">=2.1")
    assert [pair["version"] for pair in refresh("torch")["companions"]] == ["2.2.0", "2.1.0"]
    listed = [
        build.companions["torchvision"] for build in Matrix(folder).frameworks["torch"].builds
    ]
    assert listed == [("0.3.0",), ("0.3.0", "0.2.0"), ("0.1.0",)]


def test_a_companion_that_checks_the_cuda_minor_on_import_needs_the_same_minor(refresh, index):
    strict = 'raise RuntimeError("They were compiled with different CUDA versions.")'
    lenient = 'raise RuntimeError("They were compiled with different CUDA major versions.")'
    add_torch(index, "2.2.0")
    add_vision(index, "0.3.0", ">=2.2", variant="cu128", extension=strict)
    add_vision(index, "0.4.0", ">=2.2", variant="cu126", extension=strict)
    add_vision(index, "0.5.0", ">=2.2", variant="cu126", extension=lenient)
    assert refresh("torch")["builds"][0]["companions"] == {"torchvision": ["0.5.0", "0.3.0"]}
