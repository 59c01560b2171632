"""A certificate that is attached in a registry holds no private details."""

from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate, Check
from envbuild.publishing.public_certificate import redact_certificate

SAMPLES = sorted((Path(__file__).parents[2] / "samples").glob("certificate-1*.json"))


def read_sample(path=SAMPLES[0]):
    return structs.replace(msgspec.json.decode(path.read_bytes(), type=Certificate), reused=None)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_an_ordinary_certificate_loses_nothing(path):
    assert redact_certificate(read_sample(path), Sources()) == read_sample(path)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('mounting "/srv/ada/libcuda.so" fails', 'mounting "(a path)" fails'),
        ("source=/mnt/ada: denied, as in ~/x.", "source=(a path): denied, as in (a path)."),
        ("in {work}/secret plan", "in (a path) plan"),
        ("from https://ada:hunter22@index.example/simple.", "from (a URL)."),
        ("with hunter22", "with ****"),
        ("/opt/env/lib/libz.so, not /opt/env-ada/x", "/opt/env/lib/libz.so, not (a path)"),
        ("Driver/library mismatch on linux/amd64, 1 / 2", None),
    ],
)
def test_paths_and_credentials_are_taken_out(text, shown, tmp_path, monkeypatch):
    (work := tmp_path / "Ada Lovelace").mkdir()
    monkeypatch.chdir(work)
    text = text.format(work=work)
    check = Check("own", "passed", None, text, output="printed", command="typed")
    given = structs.replace(read_sample(), checks=(check,), warnings=(text,), not_tested=(text,))
    redacted = redact_certificate(
        given, Sources(index_url="https://ada:hunter22@index.example/simple")
    )
    assert {redacted.checks[0].detail, *redacted.warnings, *redacted.not_tested} == {shown or text}
    assert (redacted.checks[0].output, redacted.checks[0].command) == (None, "(withheld)")
