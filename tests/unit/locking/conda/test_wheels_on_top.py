from envbuild.locking.create_lock import lock as create_lock
from envbuild.model.request import Request
from envbuild.model.target import Target
from tests.support.conda_channels import conda_package, conda_versions, has_note
from tests.support.offline import versions


def test_what_conda_installs_is_not_installed_again_as_a_wheel(shelf, forge, lock):
    forge.add("libblas", "3.9")
    forge.add_python("their-arrays", "1.5", "libblas", provides="arrays")
    shelf.add("arrays", "2.0")
    shelf.add("app", "1.0", requires=["arrays>=1"])
    found = lock("their-arrays", pip=["app"], variables=[("SEED", "1")])
    assert versions(found) == {"app": "1.0", "pip": "1.0"}
    package = conda_package(found, "their-arrays")
    assert (package.provides, package.requested) == ({"arrays": "1.5"}, True)
    assert (package.layer, conda_package(found, "python").layer) == ("packages", "python")
    assert not conda_package(found, "libblas").requested
    assert (found.requested, found.environment) == (("app",), {"SEED": "1"})


def test_a_pinned_conda_package_decides_the_wheels_release(shelf, forge, lock):
    for version in ("1.0", "2.0"):
        forge.add_python("arrays", version)
        shelf.add("arrays", version)
        shelf.add("app", version, requires=[f"arrays=={version}"])
    found = lock("arrays=1.0", pip=["app"])
    assert (conda_versions(found)["arrays"], versions(found)["app"]) == ("1.0", "1.0")


def test_an_unpinned_conda_package_does_not_push_a_wheel_back(shelf, forge, lock):
    for version in ("1.0", "2.0"):
        forge.add_python("arrays", version)
        shelf.add("arrays", version)
    shelf.add("app", "0.1", requires=["arrays"])
    shelf.add("app", "5.0", requires=["arrays<2"])
    found = lock("arrays", pip=["app"])
    assert (conda_versions(found)["arrays"], versions(found)["app"]) == ("1.0", "5.0")


def test_pips_pin_replaces_a_conda_dependency_within_its_range(shelf, forge, lock):
    forge.add_python("tables", "2.0")
    forge.add_python("chem", "1.0", "tables >=1")
    shelf.add("tables", "1.4")
    found = lock("chem", pip=["tables==1.4"])
    assert ("tables" in conda_versions(found), versions(found)["tables"]) == (False, "1.4")
    assert has_note(found, "pip needs other versions", "tables")


def test_an_extra_of_a_conda_package_brings_its_wheels(shelf, forge, lock):
    forge.add_python("files", "1.0", requires=["web; extra == 'http'", "other; extra == 'ftp'"])
    shelf.add("web", "3.0")
    shelf.add("app", "1.0", requires=["files[http]"])
    found = lock("files", pip=["app"])
    assert (set(versions(found)), found.requested) == ({"app", "web", "pip"}, ("app",))


def test_the_python_has_both_the_newest_conda_release_and_the_wheels(shelf, forge, lock):
    forge.add_python("chem", "1.0", build="old")
    forge.add_python("chem", "2.0", "python >=3.10,<3.13", build="new")
    shelf.add("app", "1.0", tag="cp311-cp311-manylinux2014_x86_64")
    found = lock("chem", pip=["app"], python=None)
    assert (found.stack.python, conda_versions(found)["chem"]) == ("3.11", "2.0")


def test_locking_again_keeps_the_previous_conda_packages(shelf, forge, lock):
    forge.add("ffmpeg", "6.0")
    previous = lock("ffmpeg")
    forge.add("ffmpeg", "7.0")
    forge.add("sox", "14.4")
    request = Request.parse(conda=["ffmpeg", "sox"])
    found = create_lock(request, Target(), shelf.sources(), previous=previous)
    assert conda_versions(found) == conda_versions(previous) | {"sox": "14.4"}
