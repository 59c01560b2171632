"""Write docs/certificate.schema.json from the certificate's own definition."""

import json
from pathlib import Path

import msgspec

from envbuild.model.certificate import Certificate

PATH = Path(__file__).parents[1] / "docs/certificate.schema.json"


def render_schema() -> str:
    """Return the certificate's JSON Schema as text."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema |= msgspec.json.schema(Certificate)
    # JSON Schema uses JavaScript's regular expressions, where the end of the text is $, not \Z.
    return json.dumps(schema, indent=2).replace(r"\\Z", "$") + "\n"


if __name__ == "__main__":
    PATH.write_text(render_schema())
