import io

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.nvidia.fatbin import read_first_fatbin_targets
from envbuild.refresh.wheel_readers import WHEEL_READERS
from tests.unit.refresh.vendors import library, native, nvidia

BUILD_INFO = "tensorflow/python/platform/build_info.py"
CUDA_CONFIG = "tensorflow/include/third_party/gpus/cuda/cuda_config.h"


def facts(row, *names):
    return [row.get(name) for name in names]


def test_refusals_suggest_refresh_for_just_the_frameworks_that_it_reads():
    frameworks = load_shipped_matrix().frameworks.values()
    assert set(WHEEL_READERS) == {
        framework.name for framework in frameworks if framework.refreshable
    }


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({}, [["12.5", "12.9"], None, None, ">=9.3.0.75,<10"]),
        (
            {"runtime": ">=12.5.82,<12.9", "cudnn": ">=9.3,<9.8"},
            [["12.5", "12.8"], None, None, ">=9.3,<10,<9.8"],
        ),
        (
            {"runtime": "==12.5.82", "cudnn": "==9.3.0.75"},
            [["12.5", "12.5"], True, "9.3.0.75", None],
        ),
    ],
)
def test_tensorflow(refresh, index, pins, expected):
    about = "[('cuda_compute_capabilities', ['sm_80', 'compute_90']), ('cuda_version', '12.5.1')]"
    requires = nvidia("and-cuda", **pins)
    index.add("tensorflow", "2.0", tags=native(12), requires=requires, members={BUILD_INFO: about})
    (row,) = refresh("tensorflow")["builds"]
    assert facts(row, "cuda", "pins_cuda", "cudnn", "cudnn_range") == expected
    assert facts(row, "kernels", "extra", "source") == [
        "sm_80 sm_90 compute_90",
        "and-cuda",
        "wheel",
    ]


def test_tensorflows_kernels_are_carried_over_only_where_its_header_agrees(refresh, index):
    for version, listed in (("2.0", "70, 90"), ("3.0", "80, 90")):
        members = {CUDA_CONFIG: f"#define TF_CUDA_COMPUTE_CAPABILITIES {listed}\n"}
        index.add("tensorflow", version, requires=nvidia("and-cuda"), members=members)
    report = refresh("tensorflow")
    (row,) = report["builds"]
    assert facts(row, "version", "kernels") == ["2.0", "sm_70 compute_90"]
    assert row["source"] == "wheel; unverified (kernels)"
    assert "(80, 90) differ from those of 2.0" in report["notes"][0]


def test_jax_has_a_row_for_each_plugin_that_can_be_read(refresh, index):
    plugins = [f'jax-cuda{n}-plugin[with-cuda]==2.0; extra == "cuda{n}"' for n in (12, 13)]
    index.add("jax", "2.0", requires=["jaxlib>=2.0,<=2.0", *plugins])
    for version in ("2.0", "2.1"):
        index.add("jaxlib", version, tags=native(11, 12))
    members = {"jax_cuda12_plugin/_prng.so": library("compute_120", "sm_100f", "sm_50", "sm_90a")}
    requires = nvidia("with-cuda", runtime=">=12.8.57")
    index.add("jax-cuda12-plugin", "2.0", tags=native(12, 13), requires=requires, members=members)
    report = refresh("jax")
    (row,) = report["builds"]
    assert facts(row, "extra", "cuda", "python") == ["cuda12", ["12.8", "12.9"], ["3.12", "3.12"]]
    assert row["kernels"] == "sm_50 sm_90a sm_100f compute_120"
    assert row["companions"] == {"jaxlib": ["2.0"]}
    assert facts(row, "min_capability", "source") == ["5.2", "wheel; unverified (min_capability)"]
    assert report["notes"] == [
        "jax[cuda13] 2.0 is left out: the index has no jax-cuda13-plugin==2.0."
    ]


def test_onnxruntime_inherits_kernels_only_within_a_major_cuda(refresh, index):
    for version, cuda in (("2.0", "12.8"), ("3.0", "13.0")):
        requires = [
            f'nvidia-cuda-runtime~={cuda[:2]}.0; extra == "cuda"',
            f'nvidia-cudnn-cu{cuda[:2]}~=9.0; extra == "cudnn"',
        ]
        members = {"onnxruntime/capi/build_and_package_info.py": f"cuda_version = '{cuda}'\n"}
        index.add("onnxruntime-gpu", version, requires=requires, members=members)
    report = refresh("onnxruntime-gpu")
    (row,) = report["builds"]
    assert facts(row, "version", "cuda", "cudnn_range") == ["2.0", ["12.8", "12.9"], ">=9,<10"]
    assert row["source"] == "wheel; unverified (kernels)"
    assert "no earlier row has CUDA 13.0" in report["notes"][0]


def test_cupy(refresh, index):
    members = {"cupy/.data/_wheel.json": '{"cuda": "12.x"}'}
    index.add("cupy-cuda12x", "2.0", tags=native(12, 13), members=members)
    (row,) = refresh("cupy")["builds"]
    assert facts(row, "cuda", "python") == [["12.5", "12.8"], ["3.12", "3.13"]]
    assert row["source"] == "wheel; unverified (cuda, kernels)"


def test_cudnn_gets_its_oldest_gpu_from_its_kernels_or_the_release_before(refresh, index, folder):
    members = {"nvidia/cudnn/lib/libcudnn_cnn.so.9": library("sm_80", "sm_75")}
    index.add("nvidia-cudnn-cu12", "9.21.0.5", members=members)
    index.add("nvidia-cudnn-cu12", "9.10.3.1")
    refresh("cupy")
    assert (folder / "cudnn.csv").read_text().splitlines()[1:] == [
        "9.10.2.21,12,5.0,2025-01-01,false,x",
        "9.10.3.1,12,5.0,2099-01-02,false,wheel; unverified (min_capability)",
        "9.20.0.1,12,7.0,2025-06-01,false,x",
        "9.21.0.5,12,7.5,2099-01-02,false,wheel",
    ]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"", id="empty"),
        pytest.param(library("sm_80")[:-1], id="cut short"),
        pytest.param(library("sm_80")[:-72] + bytes(72), id="blank entry"),
        pytest.param(bytes(2**22) + library("sm_80"), id="too deep"),
    ],
)
def test_a_library_with_no_whole_fat_binary_near_its_start_has_no_targets(content):
    assert read_first_fatbin_targets(io.BytesIO(content)) == []
