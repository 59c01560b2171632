"""Listing the packages of an environment that has no lock."""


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
