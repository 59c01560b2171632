import io
from itertools import product
from pathlib import Path

import pytest

from envbuild.util.errors import BadInputError
from envbuild.util.textfile import CHUNK_BYTES, MAX_TEXT_BYTES, read_text, stream_text

TEXT = "torch # café\nnumpy\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline):
    Path("f").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(Path("f")) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["", "a", "six\n", "a ~{b~} +AB-", "./données\n", "# é\nsix"])
def test_a_short_file(encoding, text):
    Path("f").write_bytes(text.encode(encoding))
    assert read_text(Path("f")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file(encoding):
    text = "six\n" * 100_000 + "./café"
    Path("f").write_bytes(text.encode(encoding))
    assert read_text(Path("f")) == text


@pytest.mark.parametrize("encoding", ["cp1251", "cp932", "gbk"])
def test_a_comment_in_any_code_page_costs_no_line(encoding):
    Path("f").write_bytes("six  # Ђ зависимости\ntorch".encode(encoding, "ignore"))
    lines = read_text(Path("f")).split("\n")
    assert [line.partition(" ")[0] for line in lines] == ["six", "torch"]


def test_utf_16_that_starts_with_no_latin_letter():
    text = "环境\nnumpy\ntorch==2.7.1\n"
    Path("f").write_bytes(text.encode("utf-16-le"))
    assert read_text(Path("f")) == text


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        *product(["step 1\n", "步骤 1 ok\n"], ["utf-8", "utf-16", "utf-16-le", "utf-16-be"]),
        *product(["\x1b[32mstep\x1b[0m 1/9\b\b\b\n"], ["utf-8", "utf-16"]),
    ],
)
def test_a_long_log_keeps_the_characters_that_come_late(encoding, line):
    text = line * (CHUNK_BYTES // 3) + "显存 out of memory"
    assert "".join(stream_text(io.BytesIO(text.encode(encoding)), "log")) == text


def test_invisible_characters_from_pasting_are_dropped():
    Path("f").write_text("tor\u200bch\u00a0>=2\x1a", "utf-8")
    assert read_text(Path("f")) == "torch >=2"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        pytest.param(b"PK\x03\x04\x00", "not a text file", id="binary"),
        pytest.param(b"torch\n" + bytes(50), "not a text file", id="cut short by a crash"),
        pytest.param(b" " * (MAX_TEXT_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_what_is_not_text(content, said):
    Path("f").write_bytes(content)
    with pytest.raises(BadInputError, match=said):
        read_text(Path("f"))


@pytest.mark.parametrize("name", ["missing", "."])
def test_what_is_not_a_file(name):
    with pytest.raises(BadInputError, match="Cannot read"):
        read_text(Path(name))
