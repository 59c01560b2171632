import hashlib
import json

import pytest
from msgspec import structs

from envbuild.model.lock import parse_lock, read_lock
from envbuild.util.errors import BadInputError

TREE = {
    "name": "tree",
    "version": "2.1.0-1",
    "file": "tree_2.1.0-1_amd64.deb",
    "sha256": "a" * 64,
    "size": 52000,
    "layer": "requested",
    "folder": "pool/main/t/tree",
    "snapshot": "20260101T000000Z",
}


@pytest.fixture
def document(sample_lock):
    """The JSON of a lock in format 2."""
    added = {"schema": 2, "apt_requested": ["tree"], "apt": [dict(TREE)]}
    return json.loads(sample_lock.dumps()) | added


def test_format_1_opens_whole(sample_lock, request):
    assert (
        sample_lock.dumps() == (request.config.rootpath / "tests/samples/lock-1.json").read_bytes()
    )


def test_format_2_opens_whole(request):
    path = request.config.rootpath / "tests/samples/lock-2.json"
    lock = read_lock(path)
    assert lock.dumps() == path.read_bytes()
    assert {package.layer for package in lock.apt} == {"base", "compiler", "requested"}


def test_format_1_keeps_its_debian_packages_and_its_digest(request):
    text = (request.config.rootpath / "tests/samples/lock-1-apt.json").read_bytes()
    lock = parse_lock(text, "it")
    assert (lock.apt_requested, lock.apt) == (("git", "tree=2.1.0-1"), ())
    assert lock.digest == hashlib.sha256(text).hexdigest()


def test_a_lock_with_debian_files_is_written_in_format_2(sample_lock, document):
    lock = parse_lock(json.dumps(document), "it")
    assert json.loads(lock.dumps()) == document
    extended = structs.replace(sample_lock, apt_requested=("tree",), apt=lock.apt)
    assert parse_lock(extended.dumps(), "it") == lock


@pytest.mark.parametrize("key", ["wheels", "conda", "apt"])
def test_a_package_that_a_merge_left_twice_is_named(document, key):
    first = document[key][0]
    document[key].append(first | {"version": "99"})
    with pytest.raises(BadInputError, match=f"^my.lock .* the package {first['name']} twice"):
        parse_lock(json.dumps(document), "my.lock")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ('<<<<<<< HEAD\n"size": 1,\n=======\n"size": 2,\n>>>>>>> b\n', "merge conflict on line {}"),
        ('"size": 1,\n"size": 2,\n', "key .size. is given twice in the entry of .tree."),
        ('"size": 1\n', "not valid JSON on line"),
        ('"size": ' + "[" * 30 + "]" * 30 + ",", "the limit is 20 levels"),
        ('"size": [' + "[]," * 500_000 + "0],", "limit of 500,000"),
        ('"size": ' + "9" * 5000 + ",", "not a valid lock"),
        ('"size": "\\ud800",', "not a valid lock: (?!Expected)"),
    ],
    ids=["conflict", "key", "comma", "deep", "many", "digits", "surrogate"],
)
def test_a_damaged_lock_gets_its_cause(document, tmp_path, edit, cause):
    before, _, after = json.dumps(document, indent=0).partition('"size": 52000,\n')
    (tmp_path / "my.lock").write_text(before + edit + after)
    with pytest.raises(BadInputError, match="my.lock.*" + cause.format(before.count("\n") + 1)):
        read_lock(tmp_path / "my.lock")


def test_a_lock_may_have_32_mib(sample_lock, tmp_path):
    (tmp_path / "lock").write_bytes(sample_lock.dumps().ljust(32 * 2**20))
    assert read_lock(tmp_path / "lock") == sample_lock
    (tmp_path / "lock").write_bytes(sample_lock.dumps().ljust(32 * 2**20 + 1))
    with pytest.raises(BadInputError, match="limit of 32 MiB"):
        read_lock(tmp_path / "lock")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_lock_saved_on_windows_is_the_same_lock(sample_lock, tmp_path, encoding):
    text = sample_lock.dumps().decode().replace("\n", "\r\n")
    (tmp_path / "lock").write_bytes(text.encode(encoding))
    assert read_lock(tmp_path / "lock").digest == sample_lock.digest


@pytest.mark.parametrize("text", ["", "[]", "{", '{"schema": 1}', "[" * 100_000])
def test_what_is_no_lock_is_refused(text):
    with pytest.raises(BadInputError, match="not a valid lock"):
        parse_lock(text, "it")


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(BadInputError, match="lock format 99"):
        parse_lock('{"schema": 99}', "it")


@pytest.mark.parametrize("tail", ["\nRUN id", " --index-url x", "$(id)", ";id", "'", "\n"])
@pytest.mark.parametrize(
    "place",
    [
        "wheels.0.name",
        "wheels.0.version",
        "wheels.0.file",
        "wheels.0.sha256",
        "conda.0.name",
        "conda.0.file",
        "conda.0.sha256",
        "stack.python",
        "stack.cuda",
        "stack.frameworks.torch",
        "requested.0",
        "apt_requested.0",
        "apt.0.name",
        "apt.0.version",
        "apt.0.file",
        "apt.0.sha256",
        "apt.0.folder",
        "apt.0.snapshot",
        "base",
        "vendor_variant",
    ],
)
def test_no_value_that_reaches_a_build_can_carry_more(document, place, tail):
    document |= {"base": "debian:12", "vendor_variant": "cu126"}
    parse_lock(json.dumps(document), "it")
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    holder = document
    for key in path:
        holder = holder[key]
    holder[last] += tail
    with pytest.raises(BadInputError):
        parse_lock(json.dumps(document), "it")
