"""What a new lock contains, and the errors when there can be none."""

import hashlib

import pytest

from envbuild.compatibility.resolver import IncompatibleError
from envbuild.util.errors import BadInputError, UnavailableError
from tests.support.daemons import free_port
from tests.support.offline import versions
from tests.support.wheels import Index

NATIVE = "py3-none-manylinux2014_x86_64"


def test_every_file_is_pinned_by_hash_and_none_by_place(shelf):
    wheel = shelf.add("app", "1.0", requires=["helper>=2"])
    shelf.add("helper", "2.1")
    lock = shelf.lock("App")
    assert versions(lock) == {"app": "1.0", "helper": "2.1", "pip": "1.0"}
    assert lock.wheels[0].sha256 == hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert [package.name for package in lock.conda] == ["python", "python_abi"]
    assert lock.requested == ("app",)
    assert b"shelf" not in lock.dumps()


def test_python_is_the_newest_that_the_packages_newest_release_has_wheels_for(shelf):
    shelf.add("app", "0.1")
    shelf.add("app", "2.0", tag="cp312-cp312-manylinux2014_x86_64")
    lock = shelf.lock("app")
    assert (lock.stack.python, versions(lock)["app"]) == ("3.12", "2.0")


def test_torchvision_follows_the_torch_that_the_gpu_allows(shelf):
    for torch, vision in (("2.7.1", "0.22.1"), ("2.8.0", "0.23.0")):
        shelf.add("torch", torch)
        shelf.add("torchvision", vision)
    found = versions(shelf.lock("torch", "torchvision", gpu="GTX 1080 Ti"))
    assert (found["torch"], found["torchvision"]) == ("2.7.1", "0.22.1")


def test_a_cpu_build_in_a_wheel_folder_is_passed_over(shelf):
    shelf.add("torch", "2.7.1")
    shelf.add("torch", "2.7.1+cpu")
    assert versions(shelf.lock("torch==2.7.1"))["torch"] == "2.7.1"


def test_a_framework_that_comes_as_a_dependency_is_fitted_to_the_gpu(shelf):
    shelf.add("torch", "2.7.1")
    shelf.add("torch", "2.8.0")
    shelf.add("app", "1.0", requires=["torch"])
    assert shelf.lock("app", gpu="GTX 1080 Ti").stack.frameworks == {"torch": "2.7.1"}


def test_a_package_that_needs_a_framework_too_new_for_the_gpu_is_refused(shelf):
    shelf.add("torch", "2.7.1")
    shelf.add("torch", "2.8.0")
    shelf.add("app", "1.0", requires=["torch>=2.8"])
    with pytest.raises(IncompatibleError, match=r"other packages need torch 2\.8\.0.*sm_61"):
        shelf.lock("torch", "app", gpu="GTX 1080 Ti")


def test_wheels_go_to_the_layer_that_changes_least(shelf):
    needs = ["nvidia-cublas-cu12", "nvidia-nccl-cu12", "sympy"]
    shelf.add("torch", "2.7.1", requires=needs, tag=NATIVE)
    for name in (*needs, "app"):
        shelf.add(name, "1.0", tag=NATIVE if "nvidia" in name else "py3-none-any")
    layers = {
        wheel.name: wheel.layer for wheel in shelf.lock("torch==2.7.1", "app", python="3.12").wheels
    }
    assert [layers[name] for name in (*needs, "torch", "app")] == [
        *("cuda", "collectives", "dependencies", "framework", "packages")
    ]


def test_a_conflict_is_one_sentence_that_names_both_sides(shelf):
    shelf.add("left", "1.0", requires=["shared<2"])
    shelf.add("right", "1.0", requires=["shared>=2"])
    with pytest.raises(BadInputError, match=r"shared<2.*shared>=2|shared>=2.*shared<2") as caught:
        shelf.lock("left", "right", python="3.12")
    assert "\n" not in caught.value.message


def test_a_conflict_with_the_matrix_says_whose_cap_it_is(shelf):
    shelf.add("torch", "2.2.2")
    shelf.add("numpy", "2.0")
    shelf.add("app", "1.0", requires=["numpy>=2"])
    with pytest.raises(BadInputError, match=r"numpy<2.*torch 2\.2\.2"):
        shelf.lock("torch==2.2.2", "app", python="3.11")


def test_a_hash_from_the_requirements_must_match(shelf):
    shelf.add("app", "1.0")
    with pytest.raises(BadInputError, match="not among the hashes"):
        shelf.lock("app", hashes=[("app", "0" * 64)], python="3.12")


def test_a_wheels_url_stays_without_its_login(shelf, tmp_path):
    with Index(tmp_path, password="open-sesame") as index:
        url = f"{index.url}/app/{index.add('app', '1.0').name}"
        sources = shelf.sources(wheel_urls=(url,))
        lock = shelf.lock(url, python="3.12", sources=sources)
    assert lock.wheels[0].url == url.replace("user:open-sesame@", "")


def test_a_wrong_password_is_called_that_and_not_shown(shelf, tmp_path):
    with Index(tmp_path, password="open-sesame") as index:
        url = index.url.replace("open-sesame", "wrong-guess")
        with pytest.raises(UnavailableError, match="401") as caught:
            shelf.lock("app", python="3.12", sources=shelf.sources(index_url=url, no_index=False))
    assert "wrong-guess" not in caught.value.message


def test_no_network_is_not_taken_for_a_conflict(shelf, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    sources = shelf.sources(index_url=f"http://127.0.0.1:{free_port()}", no_index=False)
    with pytest.raises(UnavailableError, match="Cannot get packages"):
        shelf.lock("app", python="3.12", sources=sources)


@pytest.mark.parametrize(("up", "torch"), [(True, "2.8.0+cu126"), (False, "2.7.1")])
def test_a_vendors_build_is_taken_if_its_index_answers(shelf, tmp_path, monkeypatch, up, torch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    shelf.add("torch", "2.7.1")
    with Index(tmp_path) as index:
        index.add("torch", "2.8.0+cu126", under="whl/cu126")
        mirror = f"{index.url}/whl" if up else f"http://127.0.0.1:{free_port()}"
        sources = shelf.sources(index_url=index.url, no_index=False, torch_index=mirror)
        lock = shelf.lock("torch<2.9", gpu="GTX 1080 Ti", python="3.12", sources=sources)
    assert versions(lock)["torch"] == torch
    assert (lock.vendor_variant, bool(lock.notes)) == (("cu126", False) if up else (None, True))
