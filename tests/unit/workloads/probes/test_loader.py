"""The probes for environments with no lock, on small libraries that the loader really loads."""

import struct

import pytest

from envbuild.workloads.probes import elf
from tests.support.gpu import compile_library

TOY = {"frameworks": {"toy": []}}


def cudnn(folder, number):
    source = f"long cudnnGetVersion() {{ return {number}; }}"
    source += "int cudnnGetCudartVersion() { return 12060; }"
    return compile_library(folder / "libcudnn.so.9", source, linker=["-rpath=$ORIGIN"])


def described(site, **env):
    return site.answers(TOY, "--workloads=none", **env)["toy import"]["facts"]


@pytest.mark.parametrize(
    ("tag", "version"), [("--disable-new-dtags", "9.5.1"), ("--enable-new-dtags", "9.1.0")]
)
def test_rpath_comes_before_the_variable_and_runpath_after(site, tmp_path, tag, version):
    cudnn(site.folder / "wheel", 90501)
    other = cudnn(tmp_path / "system", 90100).parent
    compile_library(site.folder / "opener.so", "", linker=[tag, "-rpath=$ORIGIN/wheel"])
    site.add_framework(sonames=["libcudnn.so.9"], openers=["opener.so"])
    assert described(site)["libraries"][0]["version"] == "9.5.1"
    [found] = described(site, LD_LIBRARY_PATH=other)["libraries"]
    assert (found["version"], found["cuda"]) == (version, "12")


def test_a_plugin_may_rest_on_what_the_framework_preloads(site, tmp_path):
    needed = cudnn(tmp_path / "wheel", 90501)
    compile_library(site.folder / "plugin.so", "", needs=[needed])
    site.add_framework(plugins=["plugin.so"], module=f"import ctypes; ctypes.CDLL('{needed}')")
    assert described(site)["unmet"] == []


@pytest.mark.parametrize("is_preloaded", [True, False])
def test_a_plugin_may_use_a_library_that_was_struck_from_its_list(site, tmp_path, is_preloaded):
    used = compile_library(tmp_path / "libused.so.1", "void f() {}", linker=["--default-symver"])
    plugin = compile_library(site.folder / "plugin.so", "void f(); void g() { f(); }", [used])
    data = bytearray(plugin.read_bytes())
    start, _ = elf.ElfFile(bytes(data)).section_range(b".dynamic")
    struct.pack_into("<Q", data, start, 21)  # DT_DEBUG in place of the first DT_NEEDED
    plugin.write_bytes(data)
    assert used.name not in elf.read_dynamic_entries(plugin)["needed"]
    module = f"import ctypes; ctypes.CDLL('{used}')" * is_preloaded
    site.add_framework(plugins=["plugin.so"], module=module)
    assert bool(described(site)["unmet"]) is not is_preloaded


def test_cudnns_parts_are_traced(site, tmp_path):
    folder = cudnn(tmp_path / "wheel", 90501).parent
    gone = compile_library(tmp_path / "libgone.so.1", "")
    compile_library(folder / "libcudnn_graph.so.9", "")
    compile_library(folder / "libcudnn_cnn.so.9", "", needs=[gone])
    compile_library(folder / "libcudnn_ops.so.9", "")
    compile_library(tmp_path / "system/libcudnn_ops.so.9", "char big[9999] = {1};")
    site.add_framework(module=f"import ctypes; ctypes.CDLL('{folder}/libcudnn.so.9')")
    parts = described(site, LD_LIBRARY_PATH=tmp_path / "system")["cudnn_parts"]
    found = {p["soname"][9:-5]: (bool(p["path"]), p["unmet"], p["stray"]) for p in parts}
    assert found["graph"] == (True, [], False)
    assert found["cnn"] == (True, ["libgone.so.1 => not found"], False)
    assert found["ops"] == (True, [], True)
    assert found["heuristic"] == (False, [], False)


def test_an_empty_file_in_the_drivers_place_is_no_missing_library(site, tmp_path):
    driver = compile_library(tmp_path / "libcuda.so.1", "")
    compile_library(site.folder / "plugin.so", "", needs=[driver])
    driver.write_bytes(b"")
    site.add_framework(plugins=["plugin.so"], sonames=[str(site.folder / "plugin.so")])
    assert described(site, LD_LIBRARY_PATH=tmp_path)["unmet"] == []
