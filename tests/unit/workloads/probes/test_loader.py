"""The probes for environments with no lock, on small libraries that the loader really loads."""

import ctypes
import struct

import pytest

from envbuild.workloads.probes import driver_stub, elf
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
    start, _ = elf.Elf(bytes(data)).section(b".dynamic")
    struct.pack_into("<Q", data, start, 21)  # DT_DEBUG in place of the first DT_NEEDED
    plugin.write_bytes(data)
    assert used.name not in elf.dynamic(plugin)["needed"]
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


@pytest.mark.parametrize(
    ("folder", "code", "is_stub"), [("lib", 34, True), ("stubs", -1, True), ("lib", 100, False)]
)
def test_a_stub_of_the_driver_is_told_from_a_driver(site, tmp_path, folder, code, is_stub):
    path = compile_library(tmp_path / folder / "libcuda.so.1", f"int cuInit() {{ return {code}; }}")
    answer = site.answers({"driver files": True}, LD_LIBRARY_PATH=path.parent)["driver files"]
    assert answer["facts"]["libraries"][0] == {
        "name": path.name,
        "path": str(path),
        "stub": is_stub,
    }


def test_a_framework_that_links_to_the_driver_gets_a_stub_that_nothing_else_sees(site, tmp_path):
    try:
        ctypes.CDLL(driver_stub.SONAME)
    except OSError:
        pass
    else:
        pytest.skip("this machine has a driver")
    driver = compile_library(tmp_path / "libcuda.so.1", "void cuInit() {} void cuCtxCreate_v2() {}")
    source = "int cuInit(), cuCtxCreate_v2(); int start() { return cuInit() + cuCtxCreate_v2(); }"
    linked = compile_library(site.folder / "toy/libtoy.so", source, [driver], ["-z,now"])
    work = "import toy; return {'code': toy.library.start()}"
    site.add_framework(module=f"import ctypes; library = ctypes.CDLL('{linked}')", work=work)
    (tmp_path / "scratch").mkdir()
    answers = site.answers(TOY | {"driver files": True}, TMPDIR=tmp_path / "scratch")
    assert answers["toy import"]["facts"]["stubbed"]
    assert answers["toy first"]["facts"] == {"code": 68}
    assert answers["driver files"]["facts"]["libraries"] == []
    assert not list((tmp_path / "scratch").iterdir())


def test_an_extension_that_calls_what_the_framework_lacks(site, tmp_path):
    core = compile_library(tmp_path / "libtoy.so", "void toy_new() {}")
    site.add_framework(module=f"import ctypes; ctypes.CDLL('{site.folder}/toy/libtoy.so')")
    with (site.workloads / "frameworks/toy_smoke.py").open("a") as module:
        module.write("EXTENSIONS_LINK, EXTENSIONS_CALL = 'libtoy', 'toy_'\n")
    site.install("toy-libs", "1", {"toy/libtoy.so": core.read_bytes()})
    files = {
        f"extra/{name}.so": compile_library(
            tmp_path / f"{name}.so", f"void {name}(); void use() {{ {name}(); }}", [core]
        ).read_bytes()
        for name in ("sibling", "toy_new", "toy_old")
    }
    site.install("extra", "1", files)
    (site.folder / "extra-1.dist-info/METADATA").write_text("Requires-Dist: toy==0.9\n")
    [found] = site.answers(TOY | {"extensions": True})["toy extensions"]["facts"]["packages"]
    assert (found["name"], found["wants"]) == ("extra", ["toy==0.9"])
    assert [(file["loads"], file["lacks"]) for file in found["files"]] == [
        (False, None),
        (True, None),
        (False, "toy_old"),
    ]


def test_named_packages_are_those_asked_of_pip_and_those_that_nothing_needs(site):
    for name, installer in (("app", "uv"), ("asked", "pip"), ("needed", "uv"), ("optional", "uv")):
        site.install(name, "1", {})
        (site.folder / f"{name}-1.dist-info/INSTALLER").write_text(f"{installer}\n")
        (site.folder / f"{name}-1.dist-info/REQUESTED").touch()
    (site.folder / "app-1.dist-info/METADATA").write_bytes(
        b"Requires-Dist: Asked>=1\r\nRequires-Dist: needed\r\n"
        b"Requires-Dist: optional; extra == 'more'\r\n"
    )
    assert site.answers({"census": True})["census"]["facts"]["named"] == [
        "app",
        "asked",
        "optional",
    ]


def test_an_empty_file_in_the_drivers_place_is_no_missing_library(site, tmp_path):
    driver = compile_library(tmp_path / "libcuda.so.1", "")
    compile_library(site.folder / "plugin.so", "", needs=[driver])
    driver.write_bytes(b"")
    site.add_framework(plugins=["plugin.so"], sonames=[str(site.folder / "plugin.so")])
    assert described(site, LD_LIBRARY_PATH=tmp_path)["unmet"] == []


def test_damaged_packages_and_those_of_setup_py_count_as_compiled(site):
    site.install("cut", "1", {"cut/_C.so": b"\x7fELF"})
    (site.folder / "cut-1.dist-info/RECORD").write_bytes(b"a\0.so,,\ncut/_C.so,,\n")
    for path, text in (("old_ext-1-py3.egg-info/top_level.txt", "old"), ("old/_C.so", "")):
        (site.folder / path).parent.mkdir()
        (site.folder / path).write_text(text)
    answers = site.answers({"census": True, "imports": ["old-ext"]})
    facts = answers["census"]["facts"]
    assert facts["compiled"] == facts["named"] == ["cut", "old-ext"]
    assert answers["import old-ext"]["facts"] == {"modules": ["old"]}
