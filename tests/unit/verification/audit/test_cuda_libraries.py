"""The audit of stacks whose CUDA comes from conda, a framework's wheel or the user's base."""

import pytest
from msgspec import structs

from envbuild.matrix.tables import load_matrix
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import LockedFile
from envbuild.model.stack import Stack
from envbuild.verification.audit.cuda_libraries import list_base_sonames
from envbuild.verification.framework_info import framework_info_from_lock
from tests.unit.verification.observed import TORCH, Seen, library, lock_of

TOOLKIT = tuple(
    CondaPackage(name, version, "linux-64", f"{name}.conda", letter * 64, 1)
    for name, version, letter in (("cudatoolkit", "10.0.130", "b"), ("cudnn", "7.6.5.32", "c"))
)
CUDART = library("cudart", "/kit/libcudart.so.10.0.130", package="cudatoolkit", bundled=True)
CUDART["version"] = None
CUDNN = library("cudnn", package="cudnn", version="7.6.5")


def old(name, version, cuda="10.0", cudnn="7.6.5", libraries=(CUDART, CUDNN), **changes):
    lock = lock_of(Stack({name: version}, "3.12", cuda, cudnn), {"six": "1", name: version})
    seen = Seen(structs.replace(lock, **({"toolkit": TOOLKIT} | changes)))
    return seen.set(f"{name} import", libraries=list(libraries))


def verdict(seen, name, *gpus, **options):
    check = seen.check(name, *gpus, **options)
    return check.status, check.cause


def test_a_toolkit_from_conda_passes():
    assert old("tensorflow", "1.15.5").certificate().level == "cpu"


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"toolkit": ["b" * 64]}, "library-missing"),
        ({"toolkit": ["b" * 64, "c" * 64, "d" * 64]}, "library-conflict"),
        ({"missing": [["cudatoolkit", "/kit/libnppc.so.10.0"]]}, "library-missing"),
        ({"changed": [["cudnn", "/kit/libcudnn.so.7.6.5"]]}, "cudnn-mismatch"),
    ],
)
def test_a_toolkit_that_is_not_the_locked_one_fails(facts, cause):
    assert verdict(old("tensorflow", "1.15.5").set("packages", **facts), "lock") == (
        "failed",
        cause,
    )


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"libraries": [CUDART]}, "library-missing"),
        ({"libraries": [CUDART, CUDNN | {"version": "7.4.2"}]}, "cudnn-mismatch"),
        (
            {"libraries": [library("cudart", "/libcudart.so.11.0", version=None)]},
            "library-conflict",
        ),
        ({"unmet": ["libcusolver.so.10: cannot open shared object file"]}, "library-missing"),
        ({"cudnn": "8.0.5"}, "cudnn-mismatch"),
    ],
)
def test_a_library_that_is_gone_or_wrong_fails(facts, cause):
    seen = old("tensorflow", "1.15.5").set("tensorflow import", **facts)
    assert verdict(seen, "CUDA libraries") == ("failed", cause)


def test_sdists_are_locked_and_condas_own_records_are_not():
    sdist = LockedFile("theano", "1.0.5", "Theano-1.0.5.tar.gz", "d" * 64, 1, "source")
    seen = Seen(structs.replace(TORCH, sdists=(sdist,)))
    wheels = seen.results["packages"].facts["wheels"]
    wheels.append({"name": "mako", "version": "1", "conda": True})
    assert seen.check("lock").status == "passed"
    wheels.remove({"name": "theano", "version": "1.0.5"})
    assert seen.check("lock").detail == "theano 1.0.5 is absent"


def test_what_a_wheel_carries_is_judged_by_the_frameworks_word():
    seen = old("torch", "1.12.1", "10.2", libraries=(), toolkit=())
    said = seen.set("torch import", cuda="10.2").check("CUDA libraries").detail
    assert said == "torch reports its own CUDA 10.2; torch's own cuDNN gave no version"
    seen.set("torch import", cudnn="8.0.5")
    assert verdict(seen, "CUDA libraries") == ("failed", "cudnn-mismatch")


@pytest.mark.parametrize(
    ("name", "version", "cuda", "cudnn", "first", "last"),
    [
        ("theano", "0.9.0", "8.0", "5.1", "libcudart.so.8.0", "libcudnn.so.5"),
        ("mxnet", "0.11.0", "8.0", "6.0", "libcudart.so.8.0", "libcurand.so.8.0"),
        ("onnxruntime", "1.11.1", "11.4", "8", "libcudart.so.11.0", "libcudnn.so.8"),
    ],
)
def test_the_libraries_asked_of_a_base(name, version, cuda, cudnn, first, last):
    lock = old(name, version, cuda, cudnn, cuda_from_base=True).lock
    names = list_base_sonames(
        lock, [framework_info_from_lock(lock, load_matrix().frameworks[name], load_matrix())]
    )
    assert (names[0], names[-1]) == (first, last)


@pytest.mark.parametrize(
    ("cudnn", "status"), [("7.6.0", "passed"), ("7.1.4", "failed"), ("8.0.5", "failed")]
)
def test_a_base_may_bring_any_release_of_the_major_that_is_new_enough(cudnn, status):
    base = {"package": "the base", "own": None, "bundled": True}
    found = (CUDART | base, CUDNN | base | {"version": cudnn})
    seen = old("tensorflow", "1.15.5", cudnn="7", libraries=found, cuda_from_base=True)
    assert seen.check("CUDA libraries").status == status


@pytest.mark.parametrize(("built_for", "status"), [("12.5", "passed"), ("12.3", "failed")])
def test_a_build_may_stand_on_a_later_cuda(built_for, status):
    seen = old("tensorflow", "2.21.0", "12.9").set("tensorflow import", cuda=built_for)
    assert seen.check("import tensorflow").status == status


def test_a_framework_with_no_kernels_is_audited_by_its_compiler():
    seen = old("theano", "1.0.5").set("theano kernels", binaries=[])
    assert (seen.certificate().level, seen.certificate().serves) == ("built", None)
    found = seen.set("theano compile 7.5").certificate()
    assert (found.level, found.serves.compute_capabilities[-1]) == ("cpu", "7.5")


def test_a_known_fault_fails_kernels_that_the_rules_allow():
    binaries = [{"file": "a.so", "kernels": ["compute_70"]}]
    seen = old("tensorflow", "1.15.5").set("tensorflow kernels", binaries=binaries)
    assert seen.check("tensorflow kernels", "A100").status == "warning"
    assert seen.check("known faults", "A100").status == "failed"
    assert "8.0" not in seen.certificate().serves.compute_capabilities


@pytest.mark.parametrize(("gpu", "status"), [("T4", "warning"), ("RTX 2080", "failed")])
def test_a_compatibility_driver_serves_data_centre_gpus_only(gpu, status):
    seen = Seen(structs.replace(TORCH, cuda_compat="12.6"))
    assert seen.check("driver", gpu, driver="470").status == status


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_each_of_several_frameworks_is_checked(name):
    stack = structs.replace(TORCH.stack, frameworks={"torch": "2.7.1", "jax": "0.5.0"})
    seen = Seen(structs.replace(TORCH, stack=stack)).set("jax compile 7.5")
    assert seen.certificate().level == "cpu"
    assert seen.end(f"{name} conv", "failed").certificate().level == "audited"
    assert seen.set(f"{name} import", libraries=[]).certificate().level == "built"
