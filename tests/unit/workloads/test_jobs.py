"""The shared workloads, on CuPy's adapter with NumPy standing in for CuPy."""

import json
import subprocess
import sys
import types

import numpy
import pytest

from envbuild.workloads import (
    cuda,
    jobs,
    real_world_problems,
    reference,
    tolerances,
    workload_report,
)
from envbuild.workloads.adapter import Adapter
from envbuild.workloads.frameworks import cupy_smoke
from envbuild.workloads.isolation import Skip


@pytest.fixture
def double(monkeypatch):
    module = types.SimpleNamespace(**vars(numpy), asnumpy=numpy.asarray)
    # CuPy's reductions give arrays, where NumPy's give scalars.
    module.ndarray = (numpy.ndarray, numpy.generic)
    monkeypatch.setitem(sys.modules, "cupy", module)
    gpu = {"name": "double", "capability": "8.0"}
    monkeypatch.setattr(cuda, "query_devices", lambda: {"devices": [gpu]})
    return module


@pytest.mark.parametrize("job", cupy_smoke.QUICK, ids=lambda job: job.__name__)
def test_right_numbers_pass_and_wrong_ones_fail(double, job):
    assert job("gpu")["gpu"] == "double"
    double.asnumpy = lambda array: array * 1.02
    with pytest.raises(tolerances.WrongResult):
        job("gpu")


@pytest.mark.parametrize(
    ("job", "function", "named"),
    [
        (jobs.matmul, "dot", "cupy.dot"),
        (jobs.elementwise, "maximum", "relu"),
        (jobs.elementwise, "exp", "exp"),
        (jobs.elementwise, "mean", "mean"),
    ],
)
def test_one_wrong_function_is_noticed_and_named(double, job, function, named):
    setattr(double, function, lambda *arguments: getattr(numpy, function)(*arguments) * 1.02)
    with pytest.raises(tolerances.WrongResult, match=f"^{named} is off"):
        job(lambda: cupy_smoke.CupyAdapter("gpu"), "gpu")


def test_peak_gpu_memory_is_reported_only_where_the_framework_tells(double):
    assert "peak_gpu_memory" not in cupy_smoke.train("gpu")
    double.get_default_memory_pool = lambda: types.SimpleNamespace(total_bytes=lambda: 4096)
    assert cupy_smoke.train("gpu")["peak_gpu_memory"] == 4096


def test_batch_norm_checks_every_image(double):
    def start():
        return cupy_smoke.CupyAdapter("gpu")

    assert jobs._check_batch_norm(start, 2)["summary"].startswith("a batch of 2 on the double")
    double.asnumpy = lambda array: array[[0, 0]]
    with pytest.raises(tolerances.WrongResult):
        jobs._check_batch_norm(start, 2)


def test_float16_work_must_give_float16(double):
    double.asnumpy = lambda array: array.astype("float32")
    with pytest.raises(tolerances.WrongResult, match="float32, not float16"):
        jobs.half(lambda: cupy_smoke.CupyAdapter("gpu"), "gpu")


@pytest.mark.parametrize(
    ("device", "on_gpu", "complaint"),
    [
        ("gpu", [True, False], "fell back to the CPU"),
        ("gpu", [], "did not show"),
        ("cpu", [], "did not show"),
        ("cpu", [True], "ran on a GPU"),
    ],
)
def test_all_of_the_work_must_be_seen_on_the_device(device, on_gpu, complaint):
    adapter = Adapter(device)
    for place in on_gpu:
        adapter.record_device(place)
    with pytest.raises(workload_report.WrongDevice, match=complaint):
        workload_report.report_success(adapter, "it", 0)


def test_a_framework_module_may_record_a_device_with_saw():
    adapter = Adapter("cpu")
    adapter.record_device(False)
    assert workload_report.report_success(adapter, "it", 0)["summary"].startswith("it on the CPU")


@pytest.mark.parametrize(
    ("job", "device", "message", "raised"),
    [
        (jobs.half, "cpu", "no kernel", Skip),
        (jobs.half, "gpu", "no kernel", ValueError),
        (jobs.half, "cpu", "boom", ValueError),
        (jobs.matmul, "cpu", "no kernel", ValueError),
    ],
)
def test_only_a_lack_of_float16_on_the_cpu_is_skipped(job, device, message, raised):
    class Lacking(Adapter):
        no_float16_error = "no kernel"

        def forward(self, network, arrays):
            raise ValueError(message)

    with pytest.raises(raised):
        job(lambda: Lacking(device), device)


@pytest.mark.parametrize("layer", range(4))
def test_lenets_gradients_are_the_slopes_of_its_loss(layer):
    batches, weights = real_world_problems.lenet_problem()
    images, labels = (array[:3] for array in batches[0])
    weights = [array.astype("float64") for array in weights]
    direction = reference.random_array(0, *weights[layer].shape).astype("float64") * 1e-8
    layers = real_world_problems.lenet_layers(images, weights)
    gradient = real_world_problems._lenet_gradients(layers, weights, labels)[layer]
    weights[layer] = weights[layer] + direction
    change = (real_world_problems.lenet_layers(images, weights)[-1] - layers[-1]) * labels
    assert change.sum() == pytest.approx((gradient * direction).sum(), rel=1e-4)


# In a process of its own, since it forks.
HALVING = """
import json, os
from envbuild.workloads import isolation, jobs
def attempt(batch):
    if batch > {fits}:
        {failure}
    return {{"summary": "a batch of %d" % batch}}
print(json.dumps(isolation.run_isolated(lambda: jobs._halve_until_it_fits(attempt, 128), 60)))
"""


def halved(fits, failure):
    script = HALVING.format(fits=fits, failure=failure)
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


@pytest.mark.parametrize(
    "failure",
    [
        "bytearray(2**60)",
        "raise RuntimeError('CUDA out of memory')",
        "raise RuntimeError('RESOURCE_EXHAUSTED: while trying')",
        "os.kill(os.getpid(), 9)",
        "os.write(2, b'what(): std::bad_alloc'); os._exit(134)",
    ],
)
def test_the_batch_is_halved_until_it_fits(failure):
    summary = "a batch of 16; memory ran out at 32"
    assert halved(20, failure)["facts"] == {"batch": 16, "summary": summary}


def test_a_batch_that_fits_at_once_is_not_called_the_limit():
    assert halved(128, "pass")["facts"] == {"batch": 128, "summary": "a batch of 128"}


@pytest.mark.parametrize(
    ("fits", "failure", "status", "detail"),
    [
        (0, "raise MemoryError", "failed", "not even one image fits"),
        (64, "os.write(2, b'out of memory'); raise ValueError('boom')", "failed", "boom"),
        (64, "raise isolation.Skip('not here')", "skipped", "not here"),
    ],
)
def test_halving_hides_no_other_ending(fits, failure, status, detail):
    found = halved(fits, failure)
    assert found["status"] == status
    assert detail in found["detail"]
