"""The parts of the adapters that need no framework."""

import sys
import types

import pytest

from envbuild.workloads.frameworks import onnx_model, onnxruntime_smoke, tensorflow_smoke
from envbuild.workloads.isolation import Skip


@pytest.mark.parametrize(
    ("number", "value", "encoded"),
    [(1, 150, "089601"), (2, "hi", "12026869"), (2, 1.0, "150000803f"), (20, 0, "a00100")],
)
def test_protobufs_wire_format(number, value, encoded):
    assert onnx_model.encode_field(number, value).hex() == encoded


def profiled(monkeypatch, device, *nodes):
    monkeypatch.setitem(sys.modules, "onnxruntime", types.SimpleNamespace())
    adapter = onnxruntime_smoke.OnnxRuntimeAdapter(device)
    events = [{"args": {"op_name": op, "provider": f"{by}ExecutionProvider"}} for op, by in nodes]
    adapter.record_devices_from_profile([{"name": "model_run", "args": {}}, *events])
    return adapter.devices_used


def test_one_node_that_onnx_runtime_left_on_the_cpu_is_seen(monkeypatch):
    assert profiled(monkeypatch, "gpu", ("Conv", "CUDA")) == {"gpu"}
    assert profiled(monkeypatch, "gpu", ("Conv", "CUDA"), ("Elu", "CPU")) == {"gpu", "cpu"}


def test_float16_that_onnx_runtime_widens_does_not_count(monkeypatch):
    with pytest.raises(Skip):
        profiled(monkeypatch, "cpu", ("Cast", "CPU"), ("MatMul", "CPU"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"CUDA": "10.1", "CUDA_LIB": "10", "CUDNN": "7"}, "10.1 10 10 10 10 7"),
        ({"CUDA": "11.2", "CUDART": "11.0", "CUSOLVER": "11", "CUDNN": "8"}, "11.0 11 8"),
        ({}, ""),
    ],
)
def test_the_libraries_that_tensorflow_opens(config, expected):
    numbers = [name.partition(".so.")[2] for name in tensorflow_smoke.list_opened_sonames(config)]
    assert numbers == expected.split()


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ("cuda_version_number = '10.0'\ncudnn_version_number = '7'", "10.0 10.0 7"),
        ("{'cuda_version': '10.1', 'cudnn_version': '7'}", "10.1 10 7"),
        ("[('cuda_version', '11.2'), ('cudnn_version', '8')]", "11.0 11 8"),
        ("nvidia-cublas-cu12<13.0,>=12.5\nnvidia-cudnn-cu12<10.0,>=9.3.0.75", "12 12 9"),
        ("('is_cuda_build', True)", ""),
    ],
)
def test_the_libraries_of_a_tensorflow_with_no_headers(notes, expected):
    names = tensorflow_smoke.list_opened_sonames(tensorflow_smoke.parse_library_versions(notes))
    assert [name.partition(".so.")[2] for name in names] == expected.split()
