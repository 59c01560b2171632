"""Recognising a stub of the driver, and generating one."""

import ctypes

import pytest

from envbuild.workloads.probes import driver_stub
from tests.support.gpu import compile_library

TOY = {"frameworks": {"toy": []}}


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
        ctypes.CDLL(driver_stub.DRIVER_SONAME)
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
