"""Loading the compiled extensions of a framework."""

from tests.support.gpu import compile_library

TOY = {"frameworks": {"toy": []}}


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
