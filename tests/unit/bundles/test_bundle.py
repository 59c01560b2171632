import gzip
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from envbuild.bundles import archive
from envbuild.bundles.bundle import read_bundle
from envbuild.bundles.bundled_image import check_image_variables
from envbuild.util.errors import BadInputError
from tests.support.bundles import SAMPLE, edited, header, members_of, pack, resealed, tar_of

LOCK = "context/envbuild.lock"


@pytest.fixture
def refusal(cli, blank_machine):
    """The message for a bundle. Both commands must refuse it, and write nothing."""

    def ask(path):
        before = sorted(blank_machine.rglob("*"))
        replay = cli("replay", path, "--json")
        bisect = cli("bisect", path, "--package", "numpy", "--good", "1", "--bad", "2")
        assert (replay.code, bisect.code) == (2, 2)
        assert sorted(blank_machine.rglob("*")) == before
        return replay.json["error"]["message"]

    return ask


def test_the_first_format_opens_whole():
    bundle = read_bundle(SAMPLE)
    record = bundle.record
    assert record.call.command == ("python", "bug.py")
    assert record.call.variables == {"CUDA_LAUNCH_BLOCKING": "1"}
    assert record.result.exit_code == 1
    assert record.result.error == "AttributeError: module 'numpy' has no attribute 'float'."
    assert record.setting.engine.startswith("docker")
    assert "g++" in record.setting.system
    assert b"np.float" in bundle.files["bug.py"]
    assert "Traceback" in bundle.output
    assert {wheel.name: wheel.version for wheel in bundle.lock.wheels}["numpy"] == "1.26.4"


@pytest.mark.parametrize("name", ["again.zip", "again.tar"])
@pytest.mark.parametrize("top", ["", "./", "renamed/"])
def test_it_may_be_unpacked_and_packed_again(name, top):
    litter = {"._bundle.json": b"x", ".DS_Store": b"x", "files/Thumbs.db": b"x"}
    again = read_bundle(pack(Path(name), dict(sorted((litter | members_of()).items())), top=top))
    assert (again.record, again.files) == (read_bundle(SAMPLE).record, read_bundle(SAMPLE).files)


@pytest.mark.parametrize("name", ["a.zip", "A.ZIP", "a.tar", "a.tgz", "a.envbuild"])
def test_what_is_written_is_an_ordinary_archive_that_names_no_owner(name):
    path = Path(name)
    with path.open("wb") as file:
        archive.write_archive(file, path.suffix, {f"a/{k}": v for k, v in members_of().items()}, ())
    assert read_bundle(path).record == read_bundle(SAMPLE).record
    if path.suffix.lower() == ".zip":
        assert zipfile.ZipFile(path).testzip() is None
    else:
        with tarfile.open(path, "r:" if name == "a.tar" else "r:gz") as opened:
            assert {(member.uid, member.uname) for member in opened} == {(0, "")}


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99, -1, -8])
@pytest.mark.parametrize("name", ["cut.tar.gz", "cut.zip"])
def test_a_cut_bundle(refusal, name, kept):
    path = Path(name)
    whole = (pack(path, members_of()) if name.endswith("zip") else SAMPLE).read_bytes()
    path.write_bytes(whole[: int(len(whole) * kept) if kept > 0 else kept])
    assert "cut short" in refusal(path)


@pytest.mark.parametrize("name", ["files/bug.py", LOCK, "context/Dockerfile", "output.txt"])
def test_an_altered_member(refusal, name):
    members = members_of()
    path = pack(Path("b.tar"), members | {name: members[name] + b"\n"})
    assert f"altered: '{name}' does not match" in refusal(path)


def test_an_altered_record(refusal):
    members = edited(members_of(), "bundle.json", lambda d: d["result"].update(exit_code=7))
    assert "altered: 'bundle.json'" in refusal(pack(Path("b.tar"), members))


def test_a_member_more_or_less(refusal):
    members = members_of()
    more = pack(Path("more.tar"), members | {"files/sitecustomize.py": b""})
    assert "no hash for 'files/sitecustomize.py'" in refusal(more)
    for name in ("files/bug.py", "SHA256SUMS", LOCK):
        less = pack(Path("less.tar"), {k: v for k, v in members.items() if k != name})
        assert f"'{name}' is missing" in refusal(less)


def test_a_newer_format_is_named_before_its_hashes_are_doubted(refusal):
    members = edited(members_of(), "bundle.json", lambda d: d.update(schema=2))
    assert "bundle format 2, and this envbuild reads up to 1" in refusal(pack(Path("b"), members))
    members = resealed(edited(members_of(), LOCK, lambda d: d.update(schema=3)))
    assert "lock format 3" in refusal(pack(Path("b"), members))


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (header("bug/../../outside"), "leads out"),
        (header("/outside"), "leads out"),
        (header("bug/files/..\\outside"), "not a usable name"),
        (header("bug/files/\x1b[2J"), "not a usable name"),
        (header("bug/files/link", type=tarfile.SYMTYPE, linkname="/outside"), "is a link"),
        (header("bug/files/link", type=tarfile.LNKTYPE, linkname="bug/README.md"), "is a link"),
        (header("bug/files/pipe", type=tarfile.FIFOTYPE), "special file"),
        (header("bug/files/" + "é" * 128), "not a usable name"),
        (header("bug/files/./bug.py"), "twice"),
    ],
)
def test_entries_that_could_leave_their_folder(refusal, extra, cause):
    assert cause in refusal(pack(Path("b.tar"), members_of(), extra))


def test_the_same_in_a_zip(refusal):
    assert "leads out" in refusal(pack(Path("b.zip"), members_of() | {"../../outside": b""}))
    with zipfile.ZipFile(pack(Path("b.zip"), members_of()), "a") as zipped:
        link = zipfile.ZipInfo("bug/files/link")
        link.external_attr = 0o120777 << 16
        zipped.writestr(link, "/outside")
    assert "is a link" in refusal(Path("b.zip"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("files/data", "included files past the limit of 256 MB"),
        ("context/layers/packages/a.whl", "enclosed packages past the limit"),
        ("output.txt", "records past the limit"),
        ("image.tar", "20 times its own size"),
    ],
)
def test_a_size_past_the_limit_is_refused_from_its_header_alone(refusal, name, cause):
    Path("b").write_bytes(gzip.compress(header(f"bug/{name}", size=2**30).tobuf() + bytes(9999)))
    assert cause in refusal(Path("b"))


def test_too_many_entries_and_endless_headers(refusal):
    many = {f"files/{number}": b"" for number in range(10_001)}
    assert "more entries than the limit, 10,000" in refusal(pack(Path("b.zip"), many))
    long_name = header("x", type=tarfile.GNUTYPE_LONGNAME, size=2**32).tobuf()
    for start in (long_name, tar_of(members_of())):
        Path("b").write_bytes(gzip.compress(start + bytes(30_000_000), 1))
        assert "more headers than" in refusal(Path("b"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["call"].update(command=[]), "$.call.command"),
        (lambda d: d["call"].update(command=["a\0b"]), "$.call.command"),
        (lambda d: d["call"].update(variables={"-S": "x"}), "$.call.variables"),
        (lambda d: d["call"].update(time_limit=1e99), "$.call.time_limit"),
        (lambda d: d["setting"].update(gpus=[{"compute_capability": "x"}]), "compute_capability"),
        (lambda d: d.pop("result"), "result"),
    ],
)
def test_a_record_with_matching_hashes_is_still_checked(refusal, change, cause):
    members = resealed(edited(members_of(), "bundle.json", change))
    assert cause in refusal(pack(Path("b"), members))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base": "registry.example/theirs:1"}, "would run that image's programs"),
        ({"apt": ["x; id"]}, "not a valid lock"),
    ],
)
def test_a_lock_that_asks_for_trust(cli, change, cause):
    members = resealed(edited(members_of(), LOCK, lambda d: d.update(change)))
    reply = cli("replay", pack(Path("b"), members))
    assert reply.code == 2
    assert cause in reply.err


@pytest.mark.parametrize(
    "variable",
    ["HF_TOKEN", "LD_AUDIT=x", "LD_LIBRARY_PATH=.", "LD_LIBRARY_PATH=/usr/../proc/self/cwd"],
)
def test_an_image_cannot_set_what_the_host_would_read(variable):
    check_image_variables(
        ["LD_LIBRARY_PATH=/usr/local/nvidia/lib:/opt/a.b", "NVIDIA_REQUIRE_CUDA=x"], ""
    )
    with pytest.raises(BadInputError, match="could act on this machine"):
        check_image_variables([variable], "It")


def test_other_things_are_no_bundles(refusal):
    Path("empty").touch()
    Path("page").write_text("<html>Not found</html>")
    assert "it is empty" in refusal("empty")
    assert "neither a tar nor a zip" in refusal("page")
    assert "has no bundle.json" in refusal(pack(Path("other.tar"), {"a": b"b"}))
    assert "is a folder" in refusal(".")
    assert "No such file" in refusal("absent")


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["b.zip", "b.tar"]), st.floats(0, 1), st.binary(min_size=1, max_size=4))
def test_damage_anywhere_is_refused_or_changes_nothing(name, where, noise):
    needed = ("bundle.json", LOCK, "output.txt", "files/bug.py")
    path = pack(Path(name), resealed({k: v for k, v in members_of().items() if k in needed}))
    whole, content = read_bundle(path), path.read_bytes()
    position = int(where * (len(content) - 1))
    path.write_bytes(content[:position] + noise + content[position + len(noise) :])
    try:
        damaged = read_bundle(path)
    except BadInputError:
        return
    assert damaged == whole
