"""Real frameworks, from their real wheels."""

import json

import pytest
from packaging.version import Version

from tests.support.marks import large
from tests.support.plain import append
from tests.support.user import causes, check, failures, statuses

T4 = ("--gpu", "T4", "--driver", "580")
# The README's first command. It takes the matrix's newest release, and downloads 3 GB.
NEWEST_TORCH = ("torch",)
# The last wheel that carries all of its CUDA, in 0.8 GB.
SMALL_TORCH = ("torch==1.12.1", "numpy<2")

small_and_newest = pytest.mark.parametrize(
    "torch_request",
    [pytest.param(SMALL_TORCH, id="small"), pytest.param(NEWEST_TORCH, id="newest", marks=large)],
)


@pytest.fixture(scope="module")
def make_torch(docker):
    """Return the certificate of an image for a T4. Each image is made once."""
    certificates = {}

    def make(requirements):
        if requirements not in certificates:
            certificates[requirements] = docker.json("make", *requirements, *T4)
        return certificates[requirements]

    yield make
    for certificate in certificates.values():
        docker("prune", certificate["image"]["ref"])


@pytest.fixture
def torch_request():
    return NEWEST_TORCH


@pytest.fixture
def torch(make_torch, torch_request):
    return make_torch(torch_request)


@small_and_newest
def test_torch_reaches_cpu_and_says_that_no_gpu_ran(no_gpu, torch):
    assert (torch["status"], torch["level"], torch["host"]["gpu"]) == ("passed", "cpu", None)
    assert {"torch kernels", "torch conv", "torch train"} <= set(statuses(torch))
    assert any("GPU" in line for line in torch["not_tested"])


@small_and_newest
def test_torch_reports_the_cuda_on_its_certificate(docker, torch):
    found = docker.python(torch["image"]["ref"], "import torch; print(torch.version.cuda)")
    assert found == torch["stack"]["cuda"]


@small_and_newest
def test_requiring_a_gpu_where_there_is_none_fails(no_gpu, docker, torch_request, torch):
    certificate = docker.json("make", *torch_request, *T4, "--require", "gpu", code=1)
    assert (certificate["level"], causes(certificate)) == ("cpu", ["driver-unavailable"])


def test_the_binaries_show_that_an_old_torch_has_no_kernels_for_ampere(docker, make_torch):
    image = make_torch(SMALL_TORCH)["image"]["ref"]
    certificate = docker.json("verify", image, "--gpu", "RTX 3090", code=1)
    assert certificate["level"] == "built"
    assert failures(certificate)["torch kernels"] == "arch-unsupported"


@large
def test_the_binaries_show_that_torch_has_left_pascal(docker, torch):
    certificate = docker.json("verify", torch["image"]["ref"], "--gpu", "GTX 1080 Ti", code=1)
    assert certificate["level"] == "built"
    assert failures(certificate) == dict.fromkeys(
        ["torch kernels", "library kernels"], "arch-unsupported"
    )


@pytest.mark.parametrize(
    ("torch_request", "old_driver"),
    [
        pytest.param(SMALL_TORCH, "418", id="small"),
        pytest.param(NEWEST_TORCH, "550", id="newest", marks=large),
    ],
)
def test_without_its_lock_an_old_driver_fails_and_each_spoilt_workload_fails_alone(
    no_gpu, docker, plain, torch, old_driver
):
    spoilt = append(
        f"/opt/env/lib/python{torch['stack']['python']}/site-packages/torch/__init__.py",
        "import ctypes as _c, os as _o, time as _t",
        "bmm = lambda a, b, f=bmm: f(a, b) * 1.02",
        "nn.functional.elu = lambda *_: _t.sleep(3600)",
        "nn.functional.conv3d = lambda *_, **k: _c.string_at(0)",
        "nn.functional.max_pool2d = lambda *_: _o.kill(_o.getpid(), 9)",
    )
    image = plain.build(torch["image"]["ref"], "RUN rm -r /opt/envbuild", spoilt)
    flags = ("--gpu", "T4", "--driver", old_driver, "--time-limit", "20")
    certificate = docker.json("verify", image, *flags, code=1)
    assert certificate["stack"] == torch["stack"]
    assert failures(certificate) == {
        "driver": "driver-too-old",
        "torch matmul": "wrong-result",
        "torch unet": "unknown",
        "torch conv3d": "unknown",
        "torch lenet": "out-of-memory",
    }
    assert "no end after 20 s" in check(certificate, "torch unet")["detail"]
    assert "SIGSEGV" in check(certificate, "torch conv3d")["detail"]
    assert check(certificate, "torch train")["peak_memory"] > 1e7


@large
def test_without_its_lock_a_deleted_cudnn_is_found(docker, plain, torch):
    image = plain.build(torch["image"]["ref"], "RUN rm /opt/cuda/nvidia/cudnn/lib/libcudnn*")
    certificate = docker.json("verify", image, "--ignore-lock", "--gpu", "T4", code=1)
    assert set(causes(certificate)) == {"library-missing"}


@large
def test_the_workloads_and_torch_compile_run_without_envbuild_as_any_user(docker, torch):
    workloads = ("python", "/opt/envbuild/workloads", "--workloads=full")
    output = docker.engine(
        "run", "--rm", "--network=none", "--user=4321", torch["image"]["ref"], *workloads
    )
    assert ["passed", "torch", "compile"] in [line.split()[:3] for line in output.splitlines()]


@large
def test_cupy_compiles_for_the_target_and_stops_at_audited(no_gpu, embedded, tmp_path):
    stack = ("cupy==13.6.0", "--python", "3.12", "--cuda", "12.6", "--gpu", "V100")
    embedded("render", *stack, "-o", tmp_path)
    # CuPy loads the mathematical libraries only on use, and they are nine tenths of the image.
    lock = json.loads((tmp_path / "envbuild.lock").read_text())
    heavy = ("nvidia-cublas", "nvidia-cufft", "nvidia-curand", "nvidia-cus")
    lock["wheels"] = [wheel for wheel in lock["wheels"] if not wheel["name"].startswith(heavy)]
    (tmp_path / "small.lock").write_text(json.dumps(lock))
    certificate = embedded.json("make", "--lock", tmp_path / "small.lock", "--gpu", "V100")
    assert (certificate["status"], certificate["level"]) == ("passed", "audited")
    assert statuses(certificate)["cupy compiler"] == "passed"
    image = certificate["image"]["ref"]
    assert embedded.json("verify", image, "--require", "cpu", code=1)["level"] == "audited"


@large
def test_a_stack_of_2017_runs_on_python_2_with_condas_cuda(no_gpu, docker, plain):
    certificate = docker.json("make", "theano", "keras", "--python", "2.7", "--gpu", "K40c")
    assert (certificate["level"], certificate["stack"]["cuda"]) == ("cpu", "10.2")
    found = statuses(certificate)
    assert {found[f"theano {name}"] for name in ("compiler", "unet", "lenet", "keras")} == {
        "passed"
    }
    headless = plain.build(certificate["image"]["ref"], "RUN rm -r /opt/cuda/nvidia/*/include")
    # The workloads have had their turn.
    flags = ("--ignore-lock", "--gpu", "K40c", "--time-limit", "0.01")
    assert (
        failures(docker.json("verify", headless, *flags, code=1))["theano compiler"] == "toolchain"
    )
    plain.clear()
    docker("prune", certificate["image"]["ref"])


@large
def test_keras_is_run_where_only_tensorflow_has_its_public_names(no_gpu, docker):
    certificate = docker.json("make", "tensorflow", "--as-of", "2021-06-01", "--gpu", "V100")
    assert certificate["stack"]["frameworks"] == {"tensorflow": "2.5.0"}
    assert (certificate["level"], statuses(certificate)["tensorflow keras"]) == ("cpu", "passed")
    docker("prune", certificate["image"]["ref"])


@large
def test_tensorflow_for_pascal_is_locked_with_a_cudnn_that_has_its_kernels(docker, tmp_path):
    docker("render", "tensorflow", "--gpu", "GTX 1080 Ti", "--driver", "535", "-o", tmp_path)
    wheels = json.loads((tmp_path / "envbuild.lock").read_text())["wheels"]
    [cudnn] = (wheel["version"] for wheel in wheels if wheel["name"].startswith("nvidia-cudnn"))
    assert Version(cudnn) < Version("9.11")


@large
def test_as_of_holds_every_package_at_its_day(docker, tmp_path):
    docker("render", "torch", "requests", "--as-of", "2021-06-01", "-o", tmp_path)
    wheels = json.loads((tmp_path / "envbuild.lock").read_text())["wheels"]
    found = {wheel["name"]: wheel["version"] for wheel in wheels}
    assert (found["torch"], found["numpy"], found["requests"]) == ("1.8.1", "1.20.3", "2.25.1")


@large
def test_a_vendors_build_comes_from_its_mirror_and_a_name_alone_earns_no_level(docker, index):
    index.add("torch", "2.8.0+cu126", under="whl/cu126")
    stack = ("torch==2.8.0", "--cuda", "12.6", "--python", "3.12")
    certificate = docker.json("make", *stack, "--torch-index", f"{index.url}/whl", code=1)
    assert (certificate["level"], statuses(certificate)["lock"]) == ("built", "passed")
    source = "import torch; print(torch.__version__)"
    assert docker.python(certificate["image"]["ref"], source) == "2.8.0+cu126"
