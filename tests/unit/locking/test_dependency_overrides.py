import msgspec
import pytest

from envbuild.compatibility.overrides import apply_overrides
from envbuild.compatibility.resolver import list_request_warnings
from envbuild.matrix.tables import load_matrix
from envbuild.model.lock import read_lock
from envbuild.model.request import Request
from envbuild.util.errors import BadInputError
from tests.support.offline import versions

NEVER = "sys_platform == 'never'"


@pytest.mark.parametrize("python", ["3.12", "2.7"])
def test_an_override_replaces_the_pins_of_the_request_and_of_packages(shelf, python):
    tag = "py2.py3-none-any"
    shelf.add("pip", "2.0", tag=tag)
    shelf.add("app", "1.0", requires=["lib[fast]==1.0", "gone"], tag=tag)
    shelf.add("lib", "2.0", requires=["turbo; extra == 'fast'"], tag=tag)
    shelf.add("turbo", "1.0", tag=tag)
    lock = shelf.lock(
        *("app", "lib==0.5"),
        constraints=["lib<1"],
        hashes=[("lib", "0" * 64)],
        overrides=["lib==2.0", f"gone; {NEVER}", "typo==1"],
        python=python,
    )
    assert versions(lock) == {"app": "1.0", "lib": "2.0", "turbo": "1.0", "pip": "2.0"}
    assert lock.notes == ("Nothing requires typo, so its override has no effect.",)


@pytest.mark.parametrize("named", [(), ("torch==1.4.0", "torchvision==0.5.0")])
def test_companions_move_with_an_overridden_framework_whoever_pins_them(shelf, named):
    for torch, vision in (("2.7.1", "0.22.1"), ("2.8.0", "0.23.0")):
        shelf.add("torch", torch)
        shelf.add("torchvision", vision, requires=[f"torch=={torch}"])
    shelf.add("app", "1.0", requires=["torch==1.4.0", "torchvision==0.5.0"])
    lock = shelf.lock("app", *named, overrides=["torch==2.7.1"], gpu="RTX 4090", python="3.12")
    assert lock.stack.frameworks == {"torch": "2.7.1"}
    assert versions(lock)["torchvision"] == "0.22.1"


def test_an_unpinned_package_goes_back_to_a_release_that_allows_the_override(shelf):
    shelf.add("torch", "2.6.0")
    shelf.add("app", "1.0", requires=["torch>=2"])
    shelf.add("app", "2.0", requires=["torch>=2.8"])
    lock = shelf.lock("app", "torch==1.4.0", overrides=["torch==2.6.0"])
    assert versions(lock)["app"] == "1.0"


def test_a_freeze_loses_the_libraries_of_the_framework_that_is_overridden():
    frozen = ["torch==2.0.1", "torchaudio==2.0.2", "triton==2.0.0", "nvidia-cublas-cu11==11.10.3"]
    request = Request.parse([*frozen, "nvidia-ml-py==12.0"], overrides=["pytorch==2.7.1"])
    assert apply_overrides(request, load_matrix()).requirements == (
        "pytorch==2.7.1",
        "torchaudio",
        "nvidia-ml-py==12.0",
    )
    assert apply_overrides(
        apply_overrides(request, load_matrix()), load_matrix()
    ) == apply_overrides(request, load_matrix())
    moved, dropped = list_request_warnings(request, load_matrix())
    assert moved.endswith(": torchaudio.")
    assert dropped.endswith(": nvidia-cublas-cu11, triton.")


def test_the_flag_adds_to_the_project_file_and_wins_over_it(cli, shelf, tmp_path):
    for name in ("app", "lib"):
        shelf.add(name, "2.0")
    project = tmp_path / "envbuild.toml"
    project.write_text('requires = ["app==1", "lib==1"]\noverride = ["app==2", "lib==3"]')
    reply = cli("render", "--project", project, "--override", "lib==2", "-o", tmp_path / "out")
    assert reply.code == 0, reply.err
    found = versions(read_lock(tmp_path / "out/envbuild.lock"))
    assert (found["app"], found["lib"]) == ("2.0", "2.0")


def test_python_has_a_flag_of_its_own():
    with pytest.raises(BadInputError, match="not a package"):
        Request.parse(overrides=["python==3.10"])


def test_a_request_without_overrides_hashes_as_it_did_before_there_were_any():
    assert msgspec.json.encode(Request.parse(["torch"]).cache_key_fields()) == (
        b'{"requirements":["torch"],"constraints":[],"hashes":[],"python":null,"cuda":null,'
        b'"cudnn":null,"apt":[],"base":null,"as_of":null,"cuda_compat":false}'
    )
    assert "overrides" in Request.parse(["torch"], overrides=["numpy"]).cache_key_fields()
