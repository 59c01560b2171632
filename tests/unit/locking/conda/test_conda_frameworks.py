import pytest

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.util.errors import BadInputError
from tests.support.conda_channels import conda_package, conda_versions, has_note
from tests.support.offline import versions

A100 = {"gpu": "A100", "driver": "535"}


@pytest.fixture
def forge(forge):
    forge.add_cuda("11.2", "11.8", "12.0", "12.2", "12.9", "13.0")
    forge.add_pytorch("1.10.0", "11.2", year=2021)
    forge.add("pytorch-gpu", "1.10.0", "pytorch 1.10.0 cuda112_0", year=2021)
    forge.add_pytorch("2.5.1", "11.8", "protobuf 5.*")
    forge.add_pytorch("2.7.1", "12.9", "protobuf 6.*")
    forge.add_pytorch("2.9.0", "13.0", "protobuf 6.*")
    forge.add_pytorch("2.10.0", None)
    for version in ("3.0", "5.0", "6.0"):
        forge.add("protobuf", version)
    return forge


@pytest.mark.parametrize(
    ("spec", "gpu", "driver", "expected"),
    [
        ("pytorch", "A100", "580", ("2.9.0", "13.0")),
        ("pytorch-gpu", "A100", "535", ("2.7.1", "12.9")),
        ("pytorch=*=*cpu*", "A100", "470", ("2.5.1", "11.8")),
        ("pytorch", "V100", "580", ("2.7.1", "12.9")),
    ],
)
def test_it_is_the_newest_cuda_build_that_fits(forge, lock, spec, gpu, driver, expected):
    found = lock(spec, gpu=gpu, driver=driver)
    assert (found.stack.frameworks["torch"], found.stack.cuda) == expected
    assert conda_package(found, "pytorch").layer == "framework"
    assert conda_package(found, "cuda-version").layer == "cuda"
    assert "torch" not in versions(found)


def test_a_conflict_gives_the_wheel_and_not_an_ancient_build(shelf, forge, lock):
    forge.add("video", "1.0", "protobuf 3.*")
    shelf.add("torch", "2.7.1")
    found = lock("pytorch-gpu", "video", pip=["pip"], constraints=["torch<2.8"], **A100)
    assert (versions(found)["torch"], "pytorch" in conda_versions(found)) == ("2.7.1", False)
    assert has_note(found, "come from wheels", "pytorch")


def test_a_framework_that_is_only_a_dependency_is_fitted_too(shelf, forge, lock):
    forge.add_python("metrics", "1.0", "pytorch")
    shelf.add("app", "1.0", requires=["torch>=2"])
    found = lock("metrics", pip=["app"], **A100)
    assert conda_package(found, "pytorch").build == "cuda129_0"
    assert (found.stack.frameworks, set(versions(found))) == ({"torch": "2.7.1"}, {"app", "pip"})


def test_pips_framework_serves_condas_pure_packages_but_not_its_compiled_ones(shelf, forge, lock):
    forge.add_python("metrics", "1.0", "pytorch >=2")
    forge.add_python("metrics", "2.0", "pytorch >=2.9")
    forge.add_python("xformers", "0.0.30", "pytorch >=2", build="py312_0")
    shelf.add("xformers", "0.0.30")
    shelf.add("torch", "2.7.1")
    found = lock("metrics", "xformers", pip=["torch==2.7.1"], channels=["defaults"], **A100)
    assert {"torch", "xformers"} <= set(versions(found))
    assert conda_versions(found) == {"metrics": "1.0", "python": "3.12.1", "python_abi": "3.12"}


def test_a_cuda_pin_is_kept_or_named(forge, lock):
    forge.add("cudatoolkit", "11.8.0", "cuda-version 11.8.*")
    forge.add("cudatoolkit", "10.2.89")
    kept = lock("pytorch", "cudatoolkit=11.8", **A100)
    assert (kept.stack.cuda, has_note(kept, "cannot be kept")) == ("11.8", False)
    replaced = lock("pytorch=2.5", "cudatoolkit=10.2", **A100)
    assert conda_versions(replaced)["cudatoolkit"] == "11.8.0"
    assert has_note(replaced, "cudatoolkit 10.2", "cannot be kept", "does not run on the target")


def test_code_that_is_compiled_at_run_time_gets_the_drivers_own_cuda(forge, lock):
    forge.add("openmm", "8.2", "cuda-version >=12.0,<13")
    forge.add("openmm", "8.6", "cuda-version >=13")
    found = lock("openmm", **A100)
    assert (conda_versions(found)["cuda-version"], found.stack.frameworks) == ("12.2", {})
    assert has_note(found, "openmm 8.2 (not 8.6)")


def test_a_locks_cpu_build_is_refitted_and_its_other_pins_hold(forge, lock):
    forge.add_pytorch("2.5.1", None)
    old = forge.add("sox", "1.0")
    forge.add("sox", "2.0")
    pins = ["pytorch ==2.5.1 cpu_0", f"conda-forge::sox ==1.0 0[sha256={old['sha256']}]"]
    found = lock("pytorch", "sox", conda_pins=[*pins, "protobuf ==5.0 0"], **A100)
    assert conda_package(found, "pytorch").file == "pytorch-2.5.1-cuda118_0.tar.bz2"
    assert conda_package(found, "sox").sha256 == old["sha256"]
    assert has_note(found, "another build", "pytorch")


def test_a_release_with_no_build_for_the_gpu_is_refused(forge, lock):
    with pytest.raises(IncompatibleError, match=r"torch 1\.10\.0") as caught:
        lock("pytorch=1.10.0", python="3.9", gpu="H100", driver="580")
    assert caught.value.resolution.alternatives


def test_resolve_answers_for_condas_framework(cli):
    target = ("--gpu", "GTX 1080 Ti", "--driver", "535", "--json")
    reply = cli("resolve", "--conda", "pytorch=2.1", "--conda", "python=3.10", *target)
    assert (reply.json["stack"]["frameworks"], reply.json["stack"]["python"]) == (
        {"torch": "2.1.2"},
        "3.10",
    )
    assert any("conda" in warning for warning in reply.json["warnings"])
    assert cli("resolve", "--conda", "pytorch=1.4", "--gpu", "H100").code == 1


@pytest.mark.parametrize("pin", ["pytorch ==2.5.1 cuda118_0", "cuda-version ==11.8 0"])
def test_a_pinned_gpu_build_with_another_hash_is_refused(forge, lock, pin):
    with pytest.raises(BadInputError, match=f"{pin.split()[0]}.* does not have the hash"):
        lock("pytorch", conda_pins=[f"conda-forge::{pin}[sha256={'a' * 64}]"], **A100)
