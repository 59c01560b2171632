import json

import msgspec

from envbuild.image.inventory import ImageRecord


def test_a_record_in_format_1_opens_whole(request):
    stored = (request.config.rootpath / "tests/samples/image-record-1.json").read_bytes()
    again = msgspec.json.encode(msgspec.json.decode(stored, type=ImageRecord))
    assert json.loads(stored).items() <= json.loads(again).items()
