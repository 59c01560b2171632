import pytest
from msgspec import structs

from envbuild.model.debian_file import DebianFile
from tests.unit.verification.observed import TORCH, Seen


def wheels(changes):
    versions = {wheel.name: wheel.version for wheel in TORCH.wheels} | changes
    return {"wheels": [{"name": name, "version": v} for name, v in versions.items() if v]}


def test_versions_are_compared_as_versions():
    check = Seen().set("packages", **wheels({"six": "1.17"})).check("lock")
    assert (check.status, check.detail) == ("passed", "4 wheels and 1 conda packages, as locked")


@pytest.mark.parametrize(
    ("facts", "cause", "detail"),
    [
        (wheels({"six": "2.0"}), "unknown", "six 2.0 is there, and the lock has 1.17.0"),
        (wheels({"six": None}), "unknown", "six 1.17.0 is absent"),
        (wheels({"extra": "1"}), "unknown", "extra 1 is not locked"),
        (wheels({"nvidia-ml-py": "1"}), "unknown", "nvidia-ml-py 1 is not locked"),
        (wheels({"torch": "2.7.1+cpu"}), "unknown", "torch 2.7.1+cpu is there"),
        (wheels({"nvidia-cudnn": "9.29"}), "cudnn-mismatch", "9.29 is there"),
        (wheels({"nvidia-cuda-runtime": "12.9"}), "library-conflict", "12.9 is there"),
        (wheels({"six": "2", "nvidia-cudnn": None}), "library-missing", "9.5.1.17 is absent"),
        ({"missing": [["nvidia-cudnn", "/a.so"]]}, "library-missing", "nvidia-cudnn lacks /a.so"),
        ({"broken": [["nvidia-cudnn", "/ops.so.9"]]}, "library-missing", "/ops.so.9 is cut short"),
        ({"broken": [["torch", "/a.so"]]}, "unknown", "/a.so is cut short"),
        ({"changed": [["nvidia-cudnn", "/ops.so.9"]]}, "cudnn-mismatch", "is not the file"),
        ({"missing": [["six", "/a"]] * 60}, "unknown", "; and 57 more"),
        ({"conda": []}, "unknown", "conda packages are not the locked ones"),
        ({"python": "3.11"}, "unknown", "Python is 3.11, not 3.12"),
    ],
)
def test_any_difference_from_the_lock_fails(facts, cause, detail):
    check = Seen().set("packages", **facts).check("lock")
    assert (check.status, check.cause) == ("failed", cause)
    assert detail in check.detail


def test_a_wrong_size_elsewhere_is_a_warning():
    changed = [["torch", "/METADATA"], ["nvidia-cudnn", "/cudnn.h"]]
    check = Seen().set("packages", changed=changed).check("lock")
    assert check.status == "warning"
    assert check.detail == "/METADATA is not the size that torch records, nor are 1 more"


def test_locked_debian_packages_must_have_their_versions():
    git = DebianFile(
        "git", "1:2.39", "git.deb", "a" * 64, 1, "requested", "pool/g", "20260101T000000Z"
    )
    seen = Seen(structs.replace(TORCH, apt=(git,)))
    assert seen.check("lock").detail == "Debian's git is absent"
    seen.set("packages", debian_versions={"git": "1:2.40"})
    assert seen.check("lock").detail == "Debian's git is 1:2.40, not 1:2.39"
    assert seen.set("packages", debian_versions={"git": "1:2.39"}).check("lock").status == "passed"


def test_debian_packages_are_checked():
    check = Seen(structs.replace(TORCH, apt_requested=("git=1:2.39", "ffmpeg"))).check("lock")
    assert (check.status, check.detail) == ("failed", "Debian's ffmpeg is absent")
