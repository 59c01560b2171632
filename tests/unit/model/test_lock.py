import json

import pytest

from envbuild.model.lock import parse_lock, read_lock
from envbuild.util.errors import BadInputError


def test_format_1_opens_whole(sample_lock, request):
    assert (
        sample_lock.dumps() == (request.config.rootpath / "tests/samples/lock-1.json").read_bytes()
    )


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
        "apt.0",
        "base",
        "vendor_variant",
    ],
)
def test_no_value_that_reaches_a_build_can_carry_more(sample_lock, place, tail):
    document = json.loads(sample_lock.dumps())
    document |= {"apt": ["git"], "base": "debian:12", "vendor_variant": "cu126"}
    parse_lock(json.dumps(document), "it")
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    holder = document
    for key in path:
        holder = holder[key]
    holder[last] += tail
    with pytest.raises(BadInputError):
        parse_lock(json.dumps(document), "it")
