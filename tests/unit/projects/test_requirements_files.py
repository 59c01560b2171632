from pathlib import Path

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.projects.requirements_files import MAX_FILES, read_requirements_files
from envbuild.projects.requirements_syntax import with_absolute_path
from envbuild.projects.vendor_pages import apply_vendor_page_rules
from envbuild.util.errors import BadInputError


def read(text):
    Path("requirements.txt").write_text(text)
    return read_requirements_files([Path("requirements.txt")], matrix=load_shipped_matrix())


def test_comments_continuations_markers_and_hashes():
    found = read(
        "# compiled\n\n  Torch == 2.7.1\t# pinned\n"
        f"numpy==2.0.0 \\\n    --hash=sha256:{'a' * 64} \\\n    --hash sha256:{'B' * 64}\n"
        "    # via torch\npywin32 ; sys_platform == 'win32' \\"
    )
    assert found.requirements == [
        "torch==2.7.1",
        "numpy==2.0.0",
        'pywin32; sys_platform == "win32"',
    ]
    assert found.hashes == [("numpy", "a" * 64), ("numpy", "b" * 64)]


def test_source_options(monkeypatch):
    monkeypatch.setenv("TOKEN", "t0ken")
    found = read(
        "-i https://${TOKEN}@a.example/simple\n--extra-index-url=https://b.example\n"
        "-fhttps://c.example --trusted-host c.example\n--no-index\n--prefer-binary\n--pre\n"
    )
    assert found.index_url == "https://t0ken@a.example/simple"
    assert (found.extra_index_urls, found.find_links) == (
        ["https://b.example"],
        ["https://c.example"],
    )
    assert (found.trusted_hosts, found.no_index) == (["c.example"], True)
    assert found.notes == ["requirements.txt: --pre has no effect in envbuild."]


def test_includes_start_at_the_file_that_names_them_and_may_loop():
    Path("more/wheels").mkdir(parents=True)
    Path("more/base.txt").write_text("rich\n-c limits.txt\n-f wheels\n-r ../requirements.txt\n")
    Path("more/limits.txt").write_text("numpy<2\n")
    found = read("-r more\\base.txt\ntorch\n")
    assert (found.requirements, found.constraints) == (["rich", "torch"], ["numpy<2"])
    assert found.find_links == ["more/wheels"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("numpy=1.26.4", "not a requirement"),
        ("numpy 1.26.4", "not a requirement"),
        ("--extra-index https://a.example", "Unknown option '--extra-index'"),
        ("--index-url", "needs a value"),
        ("-r missing.txt", "Cannot read missing.txt"),
        ("-r https://a.example/r.txt", "not a URL"),
        ("-f 'open", "quotation"),
        ("numpy --hash=md5:00", "cannot follow"),
        pytest.param("-f " + "a" * 10_000, "longer than the limit", id="long"),
    ],
)
def test_a_bad_line_is_named(line, said):
    with pytest.raises(BadInputError, match=f"requirements.txt, line 3: .*{said}"):
        read(f"torch\n\n{line}\n")


def test_includes_are_limited():
    for number in range(MAX_FILES):
        Path(f"{number}.txt").write_text("")
    with pytest.raises(BadInputError, match=f"More than {MAX_FILES}"):
        read("".join(f"-r {number}.txt\n" for number in range(MAX_FILES)))


def test_a_freeze_loses_what_belongs_to_its_machine_and_says_so():
    found = read(
        "certifi @ file:///croot/certifi_1671487769961/work/certifi\n"
        "six @ file:///C:/ci/six_1605187303045/work\n"
        "mkl-fft @ file:///tmp/build/80754af9/mkl_fft_1/work\n"
        "idna @ file:///opt/conda/conda-bld/idna_1/work/dist/idna-3.4-py3-none-any.whl\n"
        "pkg_resources==0.0.0\npywin32==305\nsklearn==0.0\npython==3.6.12\ncudatoolkit==10.1.243\n"
        "torch==2.0.1+cu118 -f https://a.example/torch.html\n"
    )
    assert found.requirements == [
        *("certifi", "six", "idna==3.4", "scikit-learn", "torch==2.0.1+cu118")
    ]
    assert (found.requires_python, found.cuda) == (["==3.6.*"], "10.1")
    assert [note.rpartition(": ")[2] for note in found.notes] == [
        "certifi, six.",
        "mkl-fft, pkg-resources, pywin32.",
        "sklearn is a stub, so the image has scikit-learn in its place.",
        "--find-links.",
    ]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (".", "/repo"),
        (".[train]", "/repo[train]"),
        ("third\\ops", "/repo/third/ops"),
        ("file:../ops", "/ops"),
        ("ops[a] @ ./ops ; os_name == 'posix'", "/repo/ops[a] ; os_name == 'posix'"),
        ("ops-1.0.tar.gz", "/repo/ops-1.0.tar.gz"),
        ("ops @ git+https://g.example/ops", "ops @ git+https://g.example/ops"),
        ("ops>=1 ; platform_version == 'a/b'", "ops>=1 ; platform_version == 'a/b'"),
    ],
)
def test_a_relative_path_is_made_absolute(written, meant):
    assert with_absolute_path(written, Path("/repo")) == meant


def test_vendors_pages_are_never_the_only_index_and_closed_networks_leave_them_out():
    theirs, own = "https://download.pytorch.org/whl/cu118", "https://a.example/x.pytorch.org/"
    files = read(f"-i {theirs}\n-f https://data.pyg.org/whl/torch-2.0.0.html\n-f {own}")
    found, notes = apply_vendor_page_rules(files, mirrors_only=False, matrix=load_shipped_matrix())
    assert (found.index_url, found.extra_index_urls, notes) == (None, [theirs], [])
    found, notes = apply_vendor_page_rules(files, mirrors_only=True, matrix=load_shipped_matrix())
    assert (found.index_url, found.extra_index_urls, found.find_links) == (None, [], [own])
    assert theirs in notes[0]
