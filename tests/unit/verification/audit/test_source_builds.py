"""The audit of what was built from source."""

import pytest
from msgspec import structs

from envbuild.model.lock import BuildRecipe, LockedFile
from tests.unit.verification.observed import TORCH, Seen, binary


def built(requires=(), **recipe):
    """A dependency, which the user did not name."""
    file = LockedFile(
        "fast", "0", "fast-0.tar", "a" * 64, 1, "built", None, BuildRecipe("local", **recipe)
    )
    wheels = [{"name": wheel.name, "version": wheel.version} for wheel in TORCH.wheels]
    wheels.append({"name": "fast", "version": "1.2+cu126", "requires": list(requires)})
    seen = Seen(structs.replace(TORCH, sdists=(file,)))
    return seen.set("packages", wheels=wheels).set("import fast", modules=["fast"])


@pytest.mark.parametrize(("cuda", "status"), [("required", "failed"), ("optional", "warning")])
def test_an_extension_that_came_out_without_kernels(cuda, status):
    check = built(cuda=cuda).check("fast kernels")
    assert (check.status, check.cause) == (status, "cpu-only-build")


@pytest.mark.parametrize(("kernels", "cause"), [("sm_75", None), ("sm_89", "arch-unsupported")])
def test_an_extension_is_judged_for_the_target_though_nobody_named_it(kernels, cause):
    seen = built(cuda="required").set(
        "binaries", binaries=[binary("_C.so", kernels, package="fast")]
    )
    assert seen.check("fast kernels", "T4").cause == cause


@pytest.mark.parametrize(
    ("requires", "status", "said"),
    [
        (["six", "pytorch", "colorama; os_name == 'nt'"], "passed", "1 built from source"),
        (["Rich>=13"], "failed", "add 'rich>=13' to the request"),
        (["six<1"], "warning", "fast asks for six<1, and the image has 1.17.0"),
    ],
)
def test_what_only_the_built_wheel_says_it_needs(requires, status, said):
    check = built(requires).check("lock")
    assert (check.status, said in check.detail) == (status, True)


def test_a_build_with_the_network_is_not_vouched_for():
    check = built(network=True).check("lock")
    assert (check.status, "lock does not cover" in check.detail) == ("warning", True)


@pytest.mark.parametrize(
    ("installed", "status"),
    [("1.2", "passed"), ("1.2.0.dev20260101+cu126", "passed"), ("1.1", "failed")],
)
def test_an_sdist_from_an_index_must_be_there_in_the_locked_release(installed, status):
    file = LockedFile(
        "pure", "1.2", "pure-1.2.tar.gz", "a" * 64, 1, "built", None, BuildRecipe("index")
    )
    wheels = [{"name": wheel.name, "version": wheel.version} for wheel in TORCH.wheels]
    seen = Seen(structs.replace(TORCH, sdists=(file,)))
    seen.set("packages", wheels=[*wheels, {"name": "pure", "version": installed}])
    assert seen.check("lock").status == status


def test_a_remark_on_a_build_does_not_hide_a_changed_file():
    seen = built(network=True).set("packages", changed=[["six", "/site/six.py"]])
    assert "/site/six.py is not the size that six records" in seen.check("lock").detail
