import json
from pathlib import Path

import jsonschema
import msgspec
import pytest

from envbuild.model.certificate import Certificate
from envbuild.model.target import Machine
from scripts import certificate_schema
from tests.unit.verification.observed import Found, Seen

SAMPLES = sorted((Path(__file__).parents[2] / "samples").glob("certificate-1*.json"))
SCHEMA = json.loads(certificate_schema.PATH.read_text())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_format_1_is_read_whole(sample):
    found = msgspec.json.decode(sample.read_bytes(), type=Certificate)
    stored = json.loads(sample.read_bytes())
    stored["stack"].setdefault("packages", {})
    assert json.loads(msgspec.json.encode(found)) == stored
    assert (found.schema, found.level, found.host.gpu) == (1, "cpu", None)
    jsonschema.validate(json.loads(sample.read_bytes()), SCHEMA)


def test_the_published_schema_is_current():
    assert certificate_schema.PATH.read_text() == certificate_schema.render_schema(), (
        "run python scripts/certificate_schema.py"
    )


@pytest.mark.parametrize(
    "seen", [Seen(gpu=Machine("L4", "8.9", "580")), Found().end("torch import", "failed")]
)
def test_the_schema_takes_what_is_written_and_no_unknown_level(seen):
    document = json.loads(msgspec.json.encode(seen.certificate()))
    jsonschema.validate(document, SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"level": "tpu"}, SCHEMA)
