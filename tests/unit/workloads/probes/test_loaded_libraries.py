"""The probes of CUDA libraries, against small libraries that the loader really loads."""

import pytest

from tests.support.gpu import compile_library

RUNTIME = "nvidia/lib/libcudart.so.12"


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    source = "int cudaRuntimeGetVersion(int *version) { *version = 12060; return 0; }"
    return compile_library(tmp_path_factory.mktemp("runtime") / "lib.so", source).read_bytes()


def described(site, folder="nvidia/lib", **plan):
    plan = {"frameworks": {"toy": []}, "locked": True} | plan
    return site.answers(plan, LD_LIBRARY_PATH=site.folder / folder)["toy import"]["facts"]


def libraries(site, *folder, **plan):
    return described(site, *folder, **plan)["libraries"]


def loads(path):
    return f"import ctypes; ctypes.CDLL({str(path)!r})"


def test_a_library_gives_its_version_and_its_file(site, runtime):
    site.add_framework()
    site.install("nvidia-cuda-runtime", "12.6.77", {RUNTIME: runtime})
    [found] = libraries(site)
    assert (found["name"], found["version"]) == ("cudart", "12.6")
    assert found["loaded"] == [found["own"]] == [str(site.folder / RUNTIME)]


def test_a_second_copy_is_seen_and_another_major_release_is_not(site, runtime):
    copy, newer = "other/libcudart.so.12.1.105", "other/libcudart.so.13"
    site.add_framework(module=f"{loads(site.folder / copy)}\n{loads(site.folder / newer)}")
    site.install("nvidia-cuda-runtime", "12.6.77", {RUNTIME: runtime})
    site.install("other", "1", {copy: runtime, newer: runtime})
    [found] = libraries(site)
    assert found["loaded"] == [str(site.folder / RUNTIME), str(site.folder / copy)]


def test_a_library_inside_the_frameworks_wheel_is_found(site, runtime):
    inside, unused = "toy/lib/libcudart-d0da41ae.so.11.0", "toy/lib/libcufft.so.10"
    site.add_framework(module=loads(site.folder / inside))
    site.install("toy-libs", "1.0", {inside: runtime, unused: runtime})
    [found] = libraries(site)
    assert (found["name"], found["version"], found["bundled"]) == ("cudart", "12.6", True)


def test_a_frameworks_own_copy_may_answer_in_place_of_nvidias_wheel(site, tmp_path):
    inside = "toy/lib/libcudart-e409450e.so.12"
    source = "int cudaRuntimeGetVersion(int *version) { *version = 12010; return 0; }"
    content = compile_library(tmp_path / "libcudart.so.12", source).read_bytes()
    site.add_framework(module=loads(site.folder / inside))
    site.install("nvidia-cuda-runtime", "12.6.77", {RUNTIME: content})
    site.install("toy-libs", "1.0", {inside: content})
    [found] = libraries(site)
    assert (found["package"], found["loaded"]) == ("toy-libs", [str(site.folder / inside)])


def test_a_library_that_does_not_load_gives_the_loaders_words(site):
    site.add_framework()
    site.install("nvidia-cuda-runtime", "12.6.77", {RUNTIME: b"junk"})
    assert "file too short" in libraries(site)[0]["error"]


def test_a_toolkits_library_is_loaded_once_by_its_soname(site, runtime):
    site.add_framework()
    name = "libcudart.so.12.6.77"
    kit = site.install_conda("cudatoolkit", {f"lib/{name}": runtime, "lib/libcudart.so.12": name})
    [found] = libraries(site, kit / "lib", toolkit=str(kit))
    assert (found["package"], found["loaded"]) == ("cudatoolkit", [str(kit / "lib" / name)])
    (kit / "lib/libcudart.so.12").unlink()
    assert "cannot open" in libraries(site, kit / "lib", toolkit=str(kit))[0]["error"]


@pytest.mark.parametrize(("number", "version"), [(5110, "5.1.10"), (91002, "9.10.2")])
def test_a_bases_libraries_are_loaded_by_name(site, tmp_path, number, version):
    site.add_framework()
    compile_library(tmp_path / "libcudnn.so.5", f"long cudnnGetVersion() {{ return {number}; }}")
    there, gone = libraries(site, tmp_path, sonames=["libcudnn.so.5", "libcudart.so.8.0"])
    assert (there["version"], there["own"]) == (version, None)
    assert "cannot open" in gone["error"]


def test_a_plugin_may_lack_the_driver_and_nothing_else(site, tmp_path):
    names = ("libcuda.so.1", "libneeded.so.1")
    driver, needed = (compile_library(tmp_path / "lib" / name, "") for name in names)
    compile_library(site.folder / "plugin.so", "", needs=[driver, needed])
    site.add_framework(plugins=["plugin.so"], sonames=["libneeded.so.1"])
    driver.unlink()
    assert described(site, needed.parent)["unmet"] == []
    needed.unlink()
    traced, opened = described(site, needed.parent)["unmet"]
    assert traced == "plugin.so: libneeded.so.1 => not found"
    assert opened.startswith("libneeded.so.1: cannot open")
    (site.folder / "plugin.so").unlink()
    assert described(site)["unmet"][0] == "plugin.so is absent"
